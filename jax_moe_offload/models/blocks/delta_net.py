"""The gated delta net: linear attention, whose state has one size whatever the context."""

import dataclasses

import jax
import numpy as np

from jax_moe_offload.models.blocks.delta_chunk import chunk_scratch_bytes, delta_chunk
from jax_moe_offload.models.blocks.delta_heads import DeltaHeads, DeltaState
from jax_moe_offload.models.blocks.delta_step import delta_step
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """A `Mixer`: `DeltaHeads` between two projections. Unlike a KV cache, its state cannot be rewound."""

    hidden: int
    heads: DeltaHeads

    def weights(self) -> Tree:
        return {"in": self._in.weights(), "heads": self.heads.weights(), "out": self._out.weights()}

    def state(self, batch: int, max_context: int, dtype: np.dtype) -> Tree:
        heads = self.heads
        shapes = (batch, heads.taps - 1, heads.channels), (batch, heads.value_heads, heads.key_size, heads.value_size)
        return DeltaState._make(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)

    def scratch_bytes(self, batch: int, tokens: int, context: int) -> int:
        return 2 * 4 * batch * tokens * self._in.width + chunk_scratch_bytes(self.heads, batch, tokens)

    def __call__(self, weights: Tree, x: jax.Array, state: DeltaState, current: Pass) -> tuple[jax.Array, DeltaState]:
        projected = self._in(weights["in"], x, current.pool)
        if x.shape[1] == 1:
            mixed, state = delta_step(self.heads, weights["heads"], projected, state, current)
        else:
            mixed, state = delta_chunk(self.heads, weights["heads"], projected, state, current.mask)
        return self._out(weights["out"], mixed, current.pool), state

    @property
    def _in(self) -> Projection:
        names = (f"{self.heads.name}.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
        return Projection(self.hidden, dict(zip(names, self.heads.widths, strict=True)))

    @property
    def _out(self) -> Projection:
        return Projection(self.heads.value_heads * self.heads.value_size, {f"{self.heads.name}.out_proj": self.hidden})
