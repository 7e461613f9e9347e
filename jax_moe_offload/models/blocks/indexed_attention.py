"""Sparse attention. An indexer scores groups of earlier tokens, and a query attends to the best and to the latest.

Axes: h head of the indexer or KV head, g query of a KV head, n group, s chosen token, d column.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.pages import PAGE_TOKENS, write_entries
from jax_moe_offload.ops.sequences import for_each_sequence, for_every_row

_QUERIES = 16  # that gather their keys and values at a time


@dataclasses.dataclass(frozen=True)
class IndexedAttention:
    """A `Mixer`. The cache has each token's own key for the indexer, so that a sequence can be cut anywhere."""

    attention: Attention
    heads: int  # of the indexer's queries, which share one key
    size: int
    group: int  # tokens whose mean key is scored
    top_groups: int

    def weights(self) -> Tree:
        return self.attention.weights() | {
            "index": self._index.weights(),
            "index_q_norm": Weight.named(f"{self._name}.q_layernorm.weight", self.size),
            "index_k_norm": Weight.named(f"{self._name}.k_layernorm.weight", self.size),
        }

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        pages = self.attention.cache(size, dtype).paged
        # With an axis for their one plane, XLA would copy the indexer's pages into another layout at every step.
        return LayerCache((pages, jax.ShapeDtypeStruct((size.pages, PAGE_TOKENS, self.size), pages.dtype)))

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        heads, context = self.attention.heads, max_context + PAGE_TOKENS + self.group
        chosen = min(context, (self.top_groups + 1) * self.group) * (6 * heads.kv_heads * heads.size + 3 * heads.count)
        scoring = 3 * context * self.size + _QUERIES * (self.heads + 4) * context // self.group
        own = 4 * (scoring + _QUERIES * chosen + 3 * tokens * self._index.width)
        return own + self.attention.scratch_bytes(tokens, max_context)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        pages, index_pages = cache.paged or (None, None)
        pages, where, queries, gates = self.attention.project(weights, x, LayerCache(pages), current)
        index = jax.lax.stop_gradient(self._index(weights["index"], x, current.runtime))
        index_queries, key = jnp.split(index.reshape(*x.shape[:2], -1, self.size), [self.heads], axis=2)
        index_pages = write_entries(index_pages, key.astype(x.dtype), where)
        if step_on_gpu := current.decode and current.runtime.gpu:
            # Or XLA would read the pages from before the new entry, and copy them all to do so.
            pages, index_pages = jax.lax.optimization_barrier((pages, index_pages))
        by_token = where.positions, index_queries, queries, gates

        def whole(entries: jax.Array, keys: jax.Array, *own: jax.Array) -> jax.Array:
            return self._attend(weights, lambda at: entries.at[at].get(mode="clip"), keys[:, 0], *own)

        def cached(table: jax.Array, *own: jax.Array) -> jax.Array:
            def entries_at(at: jax.Array) -> jax.Array:
                return jax.lax.bitcast_convert_type(pages[table[at // PAGE_TOKENS], :, at % PAGE_TOKENS], x.dtype)

            keys = jax.lax.bitcast_convert_type(index_pages[table], x.dtype).reshape(-1, self.size)
            return self._attend(weights, entries_at, keys, *own)

        def decode(_: None, row: jax.Array, *own: jax.Array) -> tuple[jax.Array, None]:
            return cached(*own), None

        if where.table is None:
            attended = jax.vmap(whole)(pages, index_pages, *by_token)
        elif step_on_gpu:
            attended = for_every_row(cached, current.rows, where.table, *by_token)
        elif current.decode:
            attended, _ = for_each_sequence(decode, current.rows, None, where.table, *by_token)
        else:
            attended = cached(where.table[0], *(array[0] for array in by_token))[None]
        return self.attention.output(weights, attended, current), LayerCache((pages, index_pages))

    def _attend(
        self, weights: Tree, entries_at: Callable[[jax.Array], jax.Array], keys: jax.Array, *by_token: jax.Array
    ) -> jax.Array:
        """For one sequence, whose indexer has `keys` `[context, size]`."""
        heads, einsum = self.attention.heads, functools.partial(jnp.einsum, precision=precision_for(keys.dtype))

        def norm_and_rope(x: jax.Array, part: str, positions: jax.Array) -> jax.Array:
            return heads.rope(norm.reference(x, weights[f"index_{part}_norm"], heads.norm_epsilon, 1), positions)

        groups = jnp.pad(keys, ((0, -len(keys) % self.group), (0, 0))).reshape(-1, self.group, self.size)
        means = groups.mean(axis=1, keepdims=True, dtype=jnp.float32)
        group_keys = norm_and_rope(means, "k", jnp.arange(len(groups)) * self.group)[:, 0]

        @jax.checkpoint
        def attend(position: jax.Array, index_query: jax.Array, query: jax.Array, gate: jax.Array) -> jax.Array:
            index_query = norm_and_rope(index_query, "q", position)
            scores = jax.nn.relu(einsum("hd,nd->hn", index_query, group_keys)).sum(axis=0)
            chosen, visible = self._choose(jax.lax.stop_gradient(scores), position)
            # A reused page may hold NaN beyond the sequence's end, which no weight of zero would hide.
            entries = jnp.where(visible[:, None, None], entries_at(chosen).astype(jnp.float32), 0)
            query = query.astype(jnp.float32).reshape(heads.kv_heads, -1, heads.size)
            logits = einsum("hgd,shd->hgs", query, entries[:, : heads.kv_heads]) * self.attention.softmax.scale
            probabilities = jax.nn.softmax(jnp.where(visible[None, None], logits, -jnp.inf))
            attended = einsum("hgs,shd->hgd", probabilities, entries[:, heads.kv_heads :])
            return attended.reshape(gate.shape) * jax.nn.sigmoid(gate)

        return jax.lax.map(lambda token: attend(*token), by_token, batch_size=_QUERIES).astype(keys.dtype)

    def _choose(self, scores: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The positions of the best complete groups and of the incomplete one, and which of them the query sees."""
        complete, offsets = (position + 1) // self.group, jnp.arange(self.group)
        ranked = jnp.where(jnp.arange(len(scores)) < complete, scores, -jnp.inf)
        best = jax.lax.top_k(ranked, min(self.top_groups, len(scores)))[1]
        latest = complete * self.group + offsets[:-1]
        chosen = jnp.concatenate([(best[:, None] * self.group + offsets[None]).ravel(), latest])
        visible = jnp.concatenate([(best < complete).repeat(self.group), latest <= position])
        return jnp.minimum(chosen, position), visible

    @property
    def _name(self) -> str:
        return f"{self.attention.name}.indexer"

    @property
    def _index(self) -> Projection:
        name = f"{self._name}.index_qk_proj"
        return Projection(self.attention.hidden, {name: (self.heads + 1) * self.size}, sensitive=(name,))
