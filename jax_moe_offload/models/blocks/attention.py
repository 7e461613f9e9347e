"""Causal grouped-query attention over a KV cache."""

import dataclasses

import jax
import numpy as np

from jax_moe_offload.models.blocks.cache import cache_shape
from jax_moe_offload.models.blocks.heads import Heads
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree


@dataclasses.dataclass(frozen=True)
class Attention:
    """A `Mixer`: `Heads` between two projections."""

    name: str
    hidden: int
    heads: Heads
    qkv_bias: bool = False
    out_bias: bool = False

    def weights(self) -> Tree:
        return {"qkv": self._qkv.weights(), "heads": self.heads.weights(), "out": self._out.weights()}

    def state(self, batch: int, max_context: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return cache_shape(batch, max_context, 2 * self.heads.kv_heads, self.heads.size, dtype)

    def scratch_bytes(self, batch: int, tokens: int, context: int) -> int:
        projected = batch * tokens * self._qkv.width
        cached = batch * context * 2 * self.heads.kv_heads * self.heads.size
        scores = self.heads.softmax.scratch_bytes(batch, tokens, self.heads.count, context)
        return 4 * (3 * projected + 2 * cached) + scores

    def __call__(self, weights: Tree, x: jax.Array, state: jax.Array, current: Pass) -> tuple[jax.Array, jax.Array]:
        projected = self._qkv(weights["qkv"], x, current.pool)
        mixed, state = self.heads(weights["heads"], projected, state, x.dtype, current)
        return self._out(weights["out"], mixed, current.pool), state

    @property
    def _qkv(self) -> Projection:
        outputs = {f"{self.name}.{part}_proj": width for part, width in zip("qkv", self.heads.widths, strict=True)}
        return Projection(self.hidden, outputs, self.qkv_bias)

    @property
    def _out(self) -> Projection:
        return Projection(self.heads.count * self.heads.size, {f"{self.name}.o_proj": self.hidden}, self.out_bias)
