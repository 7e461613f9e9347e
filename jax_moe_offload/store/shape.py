"""What all experts of a pool have in common."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.native import core
from jax_moe_offload.store.packed import check_packing

FLOAT_DTYPES = frozenset(map(jnp.dtype, ("float32", "bfloat16", "float16")))
MOST_EXPERTS = 65_534  # The routing log has 16 bits for an id, and as many for a layer.


@dataclasses.dataclass(frozen=True)
class Activation:
    """`gate * sigmoid(slope * (gate + cubic * gate**3)) * (up + offset)`, with `gate` and `abs(up)` capped at `limit`.

    The names "silu" (the defaults), "gelu" (its tanh form) and "clamped_silu" (gpt-oss) stand for the usual settings.
    """

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = math.inf

    def __post_init__(self) -> None:
        if not (all(map(math.isfinite, (self.slope, self.cubic, self.offset))) and self.limit > 0):
            raise ValueError(f"{self} needs a finite slope, cubic and offset, and a limit above 0")

    @staticmethod
    def named(activation: "str | Activation") -> "Activation":
        if isinstance(activation, Activation):
            return activation
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise ValueError(f"activation={activation!r} is unknown; use one of {list(_ACTIVATIONS)} or an Activation")
        return _ACTIVATIONS[activation]

    def __call__(self, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        gate, up = np.minimum(gate, self.limit), np.clip(up, -self.limit, self.limit)
        with np.errstate(over="ignore"):
            return gate / (1 + np.exp(-self.slope * (gate + self.cubic * gate * gate * gate))) * (up + self.offset)


_ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715),
    "clamped_silu": Activation(slope=1.702, offset=1.0, limit=7.0),
}


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """Checks that the kernels have this dtype."""
    try:
        found: Any = jnp.dtype(dtype)
    except TypeError:
        found = repr(dtype)
    if found not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {found}; convert it to float32, bfloat16 or float16")
    return found


@dataclasses.dataclass(frozen=True, init=False)
class ExpertShape:
    """`experts` to a layer, each mapping `hidden` values through `width` and back.

    `packing` is that of `Packed`, or None. Packed weights decode to float32, which is then the `dtype`.
    """

    experts: int
    hidden: int
    width: int
    dtype: np.dtype
    biases: bool
    activation: Activation
    packing: str | None

    def __init__(
        self,
        experts: int,
        hidden: int,
        width: int,
        dtype: DTypeLike,
        biases: bool = False,
        activation: str | Activation = "silu",
        packing: str | None = None,
    ) -> None:
        if not (0 < experts <= MOST_EXPERTS and hidden > 0 and width > 0):
            raise ValueError(
                f"a layer of {experts} experts of {hidden} x {width} cannot run; "
                f"it needs 1 to {MOST_EXPERTS} experts and sizes above 0"
            )
        if packing is not None:
            check_packing(packing)
        dtype = float_dtype("an expert", np.float32 if packing else dtype)
        values = experts, hidden, width, dtype, biases, Activation.named(activation), packing
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    def __str__(self) -> str:
        biases = "with" if self.biases else "without"
        return (
            f"{self.experts} {self.format} experts of {self.hidden} x {self.width} {biases} biases, {self.activation}"
        )

    @property
    def format(self) -> str:
        return self.packing or self.dtype.name

    @functools.cached_property
    def native(self) -> core.Shape:
        activation = core.Activation(*dataclasses.astuple(self.activation))
        return core.Shape(self.experts, self.hidden, self.width, core.Format[self.format], self.biases, activation)

    @property
    def record_bytes(self) -> int:
        return self.native.record_bytes()

    def scratch_bytes(self, tokens: int, top_k: int, backward: bool = False) -> int:
        """What one call takes from XLA on a GPU."""
        return self.native.scratch_bytes(tokens, top_k, backward)
