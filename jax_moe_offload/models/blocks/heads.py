"""The heads of grouped-query attention: everything between its input and output projections."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.cache import read_cache, write_cache
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.rope import Rope
from jax_moe_offload.models.blocks.softmax import CausalSoftmax
from jax_moe_offload.models.weights import Tree, Weight


@dataclasses.dataclass(frozen=True)
class Heads:
    """A cache entry is `[2 * kv_heads, size]`, the keys and then the values, so that both take one write."""

    count: int
    kv_heads: int
    size: int
    rope: Rope
    softmax: CausalSoftmax
    query_norm: RmsNorm | None = None  # over each head, or over all of them: its size tells
    key_norm: RmsNorm | None = None
    clip: float | None = None  # bounds queries, keys and values, after the norms
    gated: bool = False  # each head's query is followed by as many logits, whose sigmoids multiply its output
    sinks: Weight | None = None

    def __post_init__(self) -> None:
        if self.count % self.kv_heads or self.size % 2:
            raise CheckpointError(
                f"the config gives {self.count} heads of size {self.size} and {self.kv_heads} key-value heads;"
                " the size must be even, and num_key_value_heads must divide num_attention_heads"
            )

    @property
    def widths(self) -> tuple[int, int, int]:
        """The projection's columns for queries (with their gates), keys and values."""
        return (1 + self.gated) * self.count * self.size, self.kv_heads * self.size, self.kv_heads * self.size

    def weights(self) -> Tree:
        norms = {"query_norm": self.query_norm, "key_norm": self.key_norm}
        return {name: norm and norm.weights() for name, norm in norms.items()} | {"sinks": self.sinks}

    def __call__(
        self, weights: Tree, projected: jax.Array, cache: jax.Array, dtype: np.dtype, current: Pass
    ) -> tuple[jax.Array, jax.Array]:
        """From float32 `[batch, tokens, sum(widths)]` to `[batch, tokens, count * size]` in `dtype`, and the cache."""
        batch, tokens, _ = projected.shape
        rows = projected.reshape(batch, tokens, -1, self.size)
        queries, entries = rows[:, :, : -2 * self.kv_heads], rows[:, :, -2 * self.kv_heads :]
        keys, values = jnp.split(entries, 2, axis=2)
        if self.gated:
            queries, gates = queries[:, :, 0::2], queries[:, :, 1::2]
        queries = _normalize(self.query_norm, weights["query_norm"], queries)
        keys = _normalize(self.key_norm, weights["key_norm"], keys)
        if self.clip is not None:
            queries, keys, values = (jnp.clip(a, -self.clip, self.clip) for a in (queries, keys, values))
        queries, keys = self.rope(queries, current.positions), self.rope(keys, current.positions)

        cache = write_cache(cache, jnp.concatenate([keys, values], axis=2).astype(dtype), current)
        keys, values = jnp.split(read_cache(cache, dtype, current), 2, axis=2)
        mixed = self.softmax(queries.astype(dtype), keys, values, current.positions, weights["sinks"])
        if self.gated:
            mixed *= jax.nn.sigmoid(gates)
        return mixed.reshape(batch, tokens, -1).astype(dtype), cache


def _normalize(norm: RmsNorm | None, scale: jax.Array, x: jax.Array) -> jax.Array:
    return x if norm is None else norm.in_float32(scale, x.reshape(*x.shape[:2], -1, norm.size)).reshape(x.shape)
