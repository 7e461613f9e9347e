"""An MLP on the device: a dense layer, or the expert that every token shares."""

import dataclasses
import math

import jax
import numpy as np

from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.activate import UNGATED, activate


@dataclasses.dataclass(frozen=True)
class DenseMlp:
    name: str = dataclasses.field(compare=False)
    hidden: int
    width: int
    activation: str = "silu"  # see `ops.activate`
    down_name: str = "down_proj"  # under `name`
    limit: float = math.inf  # on its gate, and on the magnitude of up

    @property
    def gate_up(self) -> Projection:
        parts = ("up",) if self.activation == UNGATED else ("gate", "up")
        return Projection(self.hidden, {f"{self.name}.{part}_proj": self.width for part in parts})

    @property
    def down(self) -> Projection:
        return Projection(self.width, {f"{self.name}.{self.down_name}": self.hidden})

    def weights(self) -> Tree:
        return {"gate_up": self.gate_up.weights(), "down": self.down.weights()}

    def scratch_bytes(self, tokens: int, dtype: np.dtype) -> int:
        return 4 * tokens * (3 * self.width + self.hidden)

    def __call__(self, weights: Tree, x: jax.Array, current: Pass) -> tuple[jax.Array, ...]:
        projected = self.gate_up.padded(weights["gate_up"], x, current.runtime)
        return (self.down(weights["down"], self.activate(projected, x.dtype, current.runtime), current.runtime),)

    def activate(
        self, projected: jax.Array, dtype: np.dtype, runtime: Runtime, first: int = 0, scaled: bool = False
    ) -> jax.Array:
        """The input of down, from the columns of `gate_up` at `first`. For `scaled`, see `ops.activate`."""
        return activate(projected, self.activation, first, self.width, scaled, dtype, runtime, self.limit)
