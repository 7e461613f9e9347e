"""Sparse attention. An indexer scores groups of earlier tokens, and a query attends to the best and to the latest.

Axes: h head of the indexer or KV head, g query of a KV head, n group, s chosen token, d column.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.attention import Softmax, attention_to_lists, supports_lists
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.norm import Norm
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable, write_entries
from jax_moe_offload.ops.rope import Rope
from jax_moe_offload.ops.sequences import for_each_sequence

_QUERIES = 16  # for which the reference gathers keys and values at a time
_SCORED_AT_ONCE = 256  # tokens whose scores the kernels hold
_MOST_TOP_GROUPS = 2048


class IndexPages(NamedTuple):
    """The indexer's cache. Neither array has an axis for its one plane, or XLA would copy it into another layout."""

    keys: Any  # [pages, PAGE_TOKENS, size]: each token's own, so that a sequence can be cut anywhere
    pooled: Any  # [pages, groups that can end in one, size]: each whole group's, in the page of its last token


class IndexNorms(NamedTuple):
    query: Norm
    key: Norm


@dataclasses.dataclass(frozen=True)
class Indexer:
    heads: int  # of its queries, which share one key
    size: int
    group: int  # tokens whose mean key is scored
    top_groups: int
    rope: Rope

    @property
    def most_chosen(self) -> int:
        """The tokens of the best groups, and of an unfinished one."""
        return (self.top_groups + 1) * self.group - 1

    def pages(self, count: int, dtype: np.dtype) -> IndexPages:
        rows, bits = (PAGE_TOKENS, -(-PAGE_TOKENS // self.group)), f"uint{8 * dtype.itemsize}"
        return IndexPages._make(jax.ShapeDtypeStruct((count, own, self.size), bits) for own in rows)

    def scratch_bytes(self, tokens: int, max_context: int, gathered_columns: int) -> int:
        """For one sequence, in the reference or the kernels. The reference holds those columns of each chosen token."""
        groups = (max_context + PAGE_TOKENS) // self.group + 1
        gathered = min(self.most_chosen, (groups + 1) * self.group) * gathered_columns
        in_reference = groups * 3 * self.size + _QUERIES * ((self.heads + 4) * groups + gathered)
        in_kernels = min(tokens, _SCORED_AT_ONCE) * groups + tokens * self.most_chosen
        return 4 * (max(in_reference, in_kernels) + 3 * tokens * (self.heads + 1 + self.group) * self.size)

    def turn(self, own: Norm, x: jax.Array, positions: jax.Array) -> jax.Array:
        """The norm and RoPE of queries or pooled keys `[..., heads, size]`, in the model's dtype."""
        return self.rope(norm.reference(x, own.scale, own.epsilon, own.offset), positions).astype(own.scale.dtype)

    def pool(self, own: Norm, keys: jax.Array, firsts: jax.Array) -> jax.Array:
        """From groups' keys `[n, group, size]` and first positions `[n]` to `[n, size]`."""
        means = keys.mean(axis=1, keepdims=True, dtype=jnp.float32)
        return self.turn(own, means, firsts)[:, 0]

    def pooled_rows(self, last_slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The page and the row of a group's pooled key, from its last token's slot."""
        return last_slots // PAGE_TOKENS, last_slots % PAGE_TOKENS // self.group

    def choose(self, scores: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The positions of the best whole groups and of the unfinished one, and which of them the query sees."""
        whole, offsets = (position + 1) // self.group, jnp.arange(self.group)
        ranked = jnp.where(jnp.arange(len(scores)) < whole, scores, -jnp.inf)
        best = jax.lax.top_k(ranked, min(self.top_groups, len(scores)))[1]
        latest = whole * self.group + offsets[:-1]
        chosen = jnp.concatenate([(best[:, None] * self.group + offsets[None]).ravel(), latest])
        visible = jnp.concatenate([(best < whole).repeat(self.group), latest <= position])
        return jnp.minimum(chosen, position), visible


def reference(
    indexer: Indexer,
    softmax: Softmax,
    norms: IndexNorms,
    projected: jax.Array,
    index_pages: Any,
    queries: jax.Array,
    gates: jax.Array,
    pages: jax.Array,
    where: PageTable,
) -> tuple[jax.Array, Any]:
    dtype, attend = queries.dtype, functools.partial(_attend, indexer, softmax, norms.query)
    rows = jax.lax.stop_gradient(projected).reshape(*projected.shape[:2], -1, indexer.size)
    keys, by_token = rows[:, :, -1].astype(dtype), (where.positions, rows[:, :, :-1], queries, gates)

    def whole(entries: jax.Array, keys: jax.Array, *own: jax.Array) -> jax.Array:
        groups = jnp.pad(keys, ((0, -len(keys) % indexer.group), (0, 0))).reshape(-1, indexer.group, indexer.size)
        pooled = indexer.pool(norms.key, groups, jnp.arange(len(groups)) * indexer.group)
        return attend(lambda at: entries.at[at].get(mode="clip"), pooled, *own)

    def cached(table: jax.Array, *own: jax.Array) -> jax.Array:
        def entries_at(at: jax.Array) -> jax.Array:
            return jax.lax.bitcast_convert_type(pages[table[at // PAGE_TOKENS], :, at % PAGE_TOKENS], dtype)

        lasts = jnp.arange(indexer.group - 1, max(len(table) * PAGE_TOKENS, indexer.group), indexer.group)
        slots = table.at[lasts // PAGE_TOKENS].get(mode="clip") * PAGE_TOKENS + lasts % PAGE_TOKENS
        pooled = jax.lax.bitcast_convert_type(index_pages.pooled[indexer.pooled_rows(slots)], dtype)
        return attend(entries_at, pooled, *own)

    if where.table is None:
        return jax.vmap(whole)(pages, keys, *by_token), None
    index_pages = _cache_keys(indexer, norms.key, keys, index_pages, where)
    return _by_sequence(cached, where, *by_token), index_pages


def supports(runtime: Runtime, indexer: Indexer, size: int, dtype: np.dtype) -> bool:
    takes_keys = indexer.size % 32 == 0 and indexer.size <= 256 and indexer.top_groups <= _MOST_TOP_GROUPS
    return takes_keys and supports_lists(runtime, size, dtype)


def indexed_attention(
    indexer: Indexer,
    softmax: Softmax,
    norms: IndexNorms,
    projected: jax.Array,
    index_pages: Any,
    queries: jax.Array,
    gates: jax.Array,
    pages: jax.Array,
    where: PageTable,
    runtime: Runtime,
) -> tuple[jax.Array, Any]:
    """As `attention`, for one token of each sequence or for one sequence. It also returns the new `IndexPages`.

    `projected` `[batch, tokens, (heads + 1) * size]` has the indexer's queries, and then its key.
    """
    batch, tokens, _, size = queries.shape
    if not supports(runtime, indexer, size, queries.dtype):
        report_fallback(runtime, f"attention in {queries.dtype} with heads of {size} and an indexer of {indexer.size}")
        return reference(indexer, softmax, norms, projected, index_pages, queries, gates, pages, where)
    groups = max(1, where.table.shape[1] * PAGE_TOKENS // indexer.group)
    found = runtime.call(
        "indexer",
        inputs={"projected": projected},
        early={
            "table": where.table,
            "starts": where.positions[:, 0],
            "counts": where.counts(),
            "frequencies": indexer.rope.as_array(),
        },
        weights={"query_norm": norms.query.scale, "key_norm": norms.key.scale},
        state=index_pages._asdict(),
        results={
            "slots": jax.ShapeDtypeStruct((batch, tokens, indexer.most_chosen), jnp.int32),
            "queries": jax.ShapeDtypeStruct((batch, tokens, indexer.heads, indexer.size), queries.dtype),
            "scores": jax.ShapeDtypeStruct((min(batch * tokens, _SCORED_AT_ONCE), groups), jnp.uint32),
        },
        query_norm=norms.query.numbers(),
        key_norm=norms.key.numbers(),
        group=indexer.group,
        top_groups=indexer.top_groups,
        magnitude=float(indexer.rope.magnitude),
    )
    seen = jnp.where(where.mask, where.positions + 1, 0)
    lengths = seen - jnp.maximum(seen // indexer.group - indexer.top_groups, 0) * indexer.group
    attended = attention_to_lists(softmax, queries, pages, found["slots"], lengths, gates, runtime)
    return attended, IndexPages(found["keys"], found["pooled"])


def _cache_keys(indexer: Indexer, own: Norm, keys: jax.Array, pages: IndexPages, where: PageTable) -> IndexPages:
    """Stores the tokens' keys `[batch, tokens, size]`, and the pooled keys of the groups that they end."""
    stored, firsts = write_entries(pages.keys, keys[:, :, None], where), where.positions + 1 - indexer.group

    def pool(table: jax.Array, firsts: jax.Array) -> jax.Array:
        members = jnp.maximum(firsts[:, None] + jnp.arange(indexer.group)[None], 0)
        bits = stored[table[members // PAGE_TOKENS], members % PAGE_TOKENS]
        return indexer.pool(own, jax.lax.bitcast_convert_type(bits, keys.dtype), firsts)

    pooled = _by_sequence(pool, where, firsts)
    page, row = indexer.pooled_rows(where.slots())
    page = jnp.where(where.mask & (firsts % indexer.group == 0), page, len(pages.pooled))
    bits = jax.lax.bitcast_convert_type(pooled, pages.pooled.dtype)
    return IndexPages(stored, pages.pooled.at[page, row].set(bits, mode="drop"))


def _by_sequence(function: Callable[..., jax.Array], where: PageTable, *by_token: jax.Array) -> jax.Array:
    """Calls `function(table, *own)` for a chunk's one sequence, or for each of a step's."""
    if where.positions.shape[1] > 1:
        return function(where.table[0], *(array[0] for array in by_token))[None]
    rows = where.counts() - 1
    return for_each_sequence(lambda _, row, *own: (function(*own), None), rows, None, where.table, *by_token)[0]


def _attend(
    indexer: Indexer,
    softmax: Softmax,
    query_norm: Norm,
    entries_at: Callable[[jax.Array], jax.Array],
    pooled: jax.Array,
    *by_token: jax.Array,
) -> jax.Array:
    """For one sequence, whose groups have the keys `pooled` `[n, size]`."""
    kv_heads, dtype = softmax.kv_heads, pooled.dtype
    einsum, pooled = functools.partial(jnp.einsum, precision=precision_for(dtype)), pooled.astype(jnp.float32)

    @jax.checkpoint
    def attend(position: jax.Array, index_query: jax.Array, query: jax.Array, gate: jax.Array) -> jax.Array:
        index_query = indexer.turn(query_norm, index_query, position).astype(jnp.float32)
        scores = jax.nn.relu(einsum("hd,nd->hn", index_query, pooled)).sum(axis=0)
        chosen, visible = indexer.choose(jax.lax.stop_gradient(scores), position)
        # A reused page may hold NaN beyond the sequence's end, which no weight of zero would hide.
        entries = jnp.where(visible[:, None, None], entries_at(chosen).astype(jnp.float32), 0)
        query = query.astype(jnp.float32).reshape(kv_heads, -1, query.shape[-1])
        logits = einsum("hgd,shd->hgs", query, entries[:, :kv_heads]) * softmax.scale
        probabilities = jax.nn.softmax(jnp.where(visible[None, None], logits, -jnp.inf))
        attended = einsum("hgs,shd->hgd", probabilities, entries[:, kv_heads:])
        return attended.reshape(gate.shape) * jax.nn.sigmoid(gate)

    return jax.lax.map(lambda token: attend(*token), by_token, batch_size=_QUERIES).astype(dtype)
