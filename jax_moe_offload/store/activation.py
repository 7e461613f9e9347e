"""The function between an expert's up and down."""

import dataclasses
import math
import numbers
from typing import SupportsFloat

import numpy as np

from jax_moe_offload.checks import check_choice
from jax_moe_offload.native import core


@dataclasses.dataclass(frozen=True)
class Activation:
    """`f(gate) * (up + offset)`, with `gate` and `abs(up)` capped at `limit`. Without a gate, it is `f(up)` alone.

    The names "silu" (the defaults), "gelu" (its tanh form), "clamped_silu" (gpt-oss), "relu", "relu2" (its square) and
    "gelu_exact" stand for the usual settings.

    Attributes:
        function: f. "sigmoid" is `x * sigmoid(slope * (x + cubic * x**3))`, and the others take no slope or cubic.
        caps: for "soft_capped", which is `sigmoid(gate) * bend(gate, caps[0]) * bend(up, caps[1])`. Here
            `bend(x, cap)` is `cap * tanh(x / cap)`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = math.inf
    function: str = "sigmoid"
    caps: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        finite = self.slope, self.cubic, self.offset
        are_numbers = all(isinstance(value, SupportsFloat) for value in (*finite, self.limit))
        if not (are_numbers and all(map(math.isfinite, finite)) and self.limit > 0):
            raise ValueError(f"{self} needs a finite slope, cubic and offset, and a limit above 0")
        check_choice("function", self.function, list(core.Function.__members__))
        if self.function != "sigmoid" and (self.slope, self.cubic) != (1, 0):
            raise ValueError(f"function={self.function!r} has no slope or cubic; leave them out")
        has_caps = isinstance(self.caps, tuple) and len(self.caps) == 2
        has_caps = has_caps and all(isinstance(cap, numbers.Real) and 0 < cap < math.inf for cap in self.caps or ())
        if not (has_caps if self.function == "soft_capped" else self.caps is None):
            raise ValueError(f'caps={self.caps!r}: give two positive numbers with function="soft_capped", and no other')

    @staticmethod
    def named(activation: "str | Activation") -> "Activation":
        if isinstance(activation, Activation):
            return activation
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise ValueError(f"activation={activation!r} is unknown; use one of {list(_ACTIVATIONS)} or an Activation")
        return _ACTIVATIONS[activation]

    def __call__(self, gate: np.ndarray | None, up: np.ndarray) -> np.ndarray:
        if gate is None:
            return self._of(up)
        up = np.clip(up, -self.limit, self.limit)
        return self._of(gate) * ((_bend(up, self.caps[1]) if self.caps else up) + self.offset)

    def native(self, gated: bool) -> core.Activation:
        function, (gate_cap, up_cap) = core.Function[self.function], self.caps or (0, 0)
        return core.Activation(self.slope, self.cubic, self.offset, self.limit, function, gated, gate_cap, up_cap)

    def _of(self, x: np.ndarray) -> np.ndarray:
        x = np.minimum(x, self.limit)
        if self.function in ("sigmoid", "soft_capped"):
            bent = _bend(x, self.caps[0]) if self.caps else x
            with np.errstate(over="ignore"):
                return bent / (1 + np.exp(-self.slope * (x + self.cubic * x * x * x)))
        if self.function == "gelu_exact":
            return x * _erfc(-x / math.sqrt(2)).astype(x.dtype) / 2
        return np.maximum(x, 0) ** (2 if self.function == "relu2" else 1)


def _bend(x: np.ndarray, cap: float) -> np.ndarray:
    return cap * np.tanh(x / cap)


_erfc = np.vectorize(math.erfc, otypes=[float])
_ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715),
    "clamped_silu": Activation(slope=1.702, offset=1.0, limit=7.0),
    **{function: Activation(function=function) for function in ("relu", "relu2", "gelu_exact")},
}
