"""Causal grouped-query attention."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.kv_cache import KvCache
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.attention import Softmax, attention
from jax_moe_offload.ops.image_attention import attention_ahead
from jax_moe_offload.ops.pages import PageTable
from jax_moe_offload.ops.qkv import Heads, qkv_to_cache


@dataclasses.dataclass(frozen=True)
class Attention:
    """A `Mixer`."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    heads: Heads
    softmax: Softmax
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: str | None = None  # over each "head", or the whole "projection"
    sinks: Weight | None = None

    def __post_init__(self) -> None:
        heads = self.heads
        if heads.count % heads.kv_heads or heads.size % 2:
            raise CheckpointError(
                f"the config gives {heads.count} heads of size {heads.size} and {heads.kv_heads} key-value heads;"
                " the size must be even, and num_key_value_heads must divide num_attention_heads"
            )

    def weights(self) -> Tree:
        norms = self._norm("q_norm", self.heads.count), self._norm("k_norm", self.heads.kv_heads)
        return {"qkv": self._qkv.weights(), "norms": norms, "sinks": self.sinks, "out": self._out.weights()}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        return self._kv.shapes(size, dtype)

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        attending = self.softmax.scratch_bytes(tokens, self.heads.count) + self._kv.scratch_bytes(tokens, max_context)
        return self.projection_bytes(tokens) + attending

    def projection_bytes(self, tokens: int) -> int:
        """The scratch of `project` and `output`."""
        return 3 * 4 * tokens * sum(self.heads.widths)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        pages, where, queries, gates = self.project(weights, x, cache, current)
        if current.ahead is None:
            attended = attention(
                self.softmax, queries, pages, where, weights["sinks"], gates, dtype=x.dtype, runtime=current.runtime
            )
        else:
            attended = attention_ahead(self.softmax, queries, pages, where, current.ahead, current.runtime)
        return self.output(weights, attended, current), self._kv.close(cache, pages)

    def project(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[Any, PageTable, Any, Any]:
        """Returns the pages with x's keys and values in them, their table, the queries and any gates."""
        runtime = current.runtime
        pages, where = self._kv.open(cache, current)
        projected = self._qkv.padded(weights["qkv"], x, runtime)
        pages, queries, gates = qkv_to_cache(self.heads, weights["norms"], projected, pages, where, x.dtype, runtime)
        return self._kv.share(pages, where, current), where, queries, gates

    def output(self, weights: Tree, attended: jax.Array, current: Pass) -> jax.Array:
        return self._out(weights["out"], attended.reshape(*attended.shape[:2], -1), current.runtime)

    def _norm(self, tensor: str, heads: int) -> Weight | None:
        if self.qk_norm is None:
            return None
        return Weight.named(
            f"{self.name}.{tensor}.weight", {"head": 1, "projection": heads}[self.qk_norm] * self.heads.size
        )

    @property
    def _kv(self) -> KvCache:
        return KvCache(2 * self.heads.kv_heads, (self.heads.size,), self.softmax.window)

    @property
    def _qkv(self) -> Projection:
        parts = zip("qkvg", self.heads.widths, strict=False)
        outputs = {f"{self.name}.{part}_proj": width for part, width in parts}
        return Projection(self.hidden, outputs, self.qkv_bias)

    @property
    def _out(self) -> Projection:
        return Projection(self.heads.count * self.heads.value_size, {f"{self.name}.o_proj": self.hidden}, self.out_bias)
