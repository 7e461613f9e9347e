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
from jax_moe_offload.ops.best_groups import SCORED_AT_ONCE, kernels_choose
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.key_lists import Groups
from jax_moe_offload.ops.norm import Norm
from jax_moe_offload.ops.pages import (
    PAGE_TOKENS,
    Directory,
    PageFormat,
    Pages,
    PageTable,
    after_write,
    describe,
    operand,
    read_rows,
    slots_at,
    write_rows,
)
from jax_moe_offload.ops.rope import Rope
from jax_moe_offload.ops.sequences import by_sequence

_QUERIES, _QUERIES_UNCACHED = 4, 16  # for which the reference gathers keys and values at a time
_GROUPS = 512  # that it scores at a time


class IndexPages(NamedTuple):
    """The indexer's cache, of one plane."""

    keys: Pages  # each token's own, so that a sequence can be cut anywhere
    pooled: Pages  # each whole group's, in the page of its last token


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

    @property
    def groups(self) -> Groups:
        return Groups(self.group)

    def pages(self, count: int, dtype: np.dtype) -> IndexPages:
        formats = (PageFormat(1, self.size, dtype, rows) for rows in (PAGE_TOKENS, self.groups.in_page))
        return IndexPages._make(Directory.shape(count, format) for format in formats)

    def scratch_bytes(self, tokens: int, max_context: int, gathered_columns: int) -> int:
        """For a step or a chunk. The reference holds those columns of each chosen token."""
        groups = (max_context + PAGE_TOKENS) // self.group + 1
        gathered = min(self.most_chosen, (groups + 1) * self.group) * gathered_columns
        in_reference = _GROUPS * 3 * self.size + _QUERIES * ((self.heads + 4) * (_GROUPS + self.top_groups) + gathered)
        in_kernels = min(tokens, SCORED_AT_ONCE) * groups + tokens * self.most_chosen
        return 4 * (max(in_reference, in_kernels) + 3 * tokens * (self.heads + 1 + self.group) * self.size)

    def turn(self, own: Norm, x: jax.Array, positions: jax.Array, rope_offsets: Any = None) -> jax.Array:
        """The norm and RoPE of queries or pooled keys `[..., heads, size]`, in the model's dtype."""
        normed = norm.reference(x, own.scale, own.epsilon, own.offset)
        return self.rope(normed, positions, rope_offsets).astype(own.scale.dtype)

    def pool(self, own: Norm, keys: jax.Array, firsts: jax.Array, rope_offsets: Any = None) -> jax.Array:
        """From groups' keys `[n, group, size]` and first positions `[n]` to `[n, size]`."""
        means = keys.mean(axis=1, keepdims=True, dtype=jnp.float32)
        return self.turn(own, means, firsts, rope_offsets)[:, 0]

    def score(self, query: jax.Array, pooled: jax.Array, groups: jax.Array, position: jax.Array) -> jax.Array:
        """For a turned query `[heads, size]`. A group that is not whole at its position scores minus infinity."""
        operands = query.astype(jnp.float32), pooled.astype(jnp.float32)
        scores = jax.nn.relu(jnp.einsum("hd,nd->hn", *operands, precision=precision_for(query.dtype))).sum(axis=0)
        return jnp.where(groups < (position + 1) // self.group, jax.lax.stop_gradient(scores), -jnp.inf)

    def tokens_of(self, best: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The positions of these groups and of the unfinished one, and which of them the query sees."""
        whole, offsets = (position + 1) // self.group, jnp.arange(self.group)
        latest = whole * self.group + offsets[:-1]
        chosen = jnp.concatenate([(best[:, None] * self.group + offsets[None]).ravel(), latest])
        return chosen, jnp.concatenate([(best < whole).repeat(self.group), latest <= position])


def reference(
    indexer: Indexer,
    softmax: Softmax,
    norms: IndexNorms,
    projected: jax.Array,
    index_pages: Any,
    queries: jax.Array,
    gates: jax.Array,
    pages: Any,
    where: PageTable,
    runtime: Runtime,
) -> tuple[jax.Array, Any]:
    dtype, attend = queries.dtype, functools.partial(_attend, indexer, softmax, norms.query)
    rows = jax.lax.stop_gradient(projected).reshape(*projected.shape[:2], -1, indexer.size)
    keys, by_token = (
        rows[:, :, -1].astype(dtype),
        (where.positions, where.rope_offsets, rows[:, :, :-1], queries, gates),
    )

    def whole(entries: jax.Array, keys: jax.Array, *own: jax.Array) -> jax.Array:
        groups = jnp.pad(keys, ((0, -len(keys) % indexer.group), (0, 0))).reshape(-1, indexer.group, indexer.size)
        numbers = jnp.arange(len(groups))
        pooled = indexer.pool(norms.key, groups, numbers * indexer.group)

        def best(query: jax.Array, position: jax.Array) -> jax.Array:
            scores = indexer.score(query, pooled, numbers, position)
            return jax.lax.top_k(scores, min(indexer.top_groups, len(groups)))[1]

        def entries_at(at: jax.Array, visible: jax.Array) -> jax.Array:
            return jnp.where(visible[:, None, None], entries.at[at].get(mode="clip").astype(jnp.float32), 0)

        return attend(best, entries_at, _QUERIES_UNCACHED, *own)

    def cached(table: jax.Array, end: jax.Array, *own: jax.Array) -> jax.Array:
        def entries_at(at: jax.Array, visible: jax.Array) -> jax.Array:
            return read_rows(pages, jnp.where(visible & (at < end), slots_at(table, at), -1), runtime)

        return attend(
            functools.partial(_best_cached, indexer, index_pages.pooled, table, end, runtime),
            entries_at,
            _QUERIES,
            *own,
        )

    if where.table is None:
        return jax.vmap(whole)(pages, keys, *by_token), None
    index_pages = _cache_keys(indexer, norms.key, keys, index_pages, where, runtime)
    return by_sequence(cached, where, *by_token), index_pages


def supports(runtime: Runtime, indexer: Indexer, size: int, dtype: np.dtype) -> bool:
    return kernels_choose(indexer.size, indexer.top_groups) and supports_lists(runtime, size, dtype)


def indexed_attention(
    indexer: Indexer,
    softmax: Softmax,
    norms: IndexNorms,
    projected: jax.Array,
    index_pages: Any,
    queries: jax.Array,
    gates: jax.Array,
    pages: Any,
    where: PageTable,
    runtime: Runtime,
) -> tuple[jax.Array, Any]:
    """As `attention`, for a step or a chunk. It also returns the new `IndexPages`.

    `projected` `[batch, tokens, (heads + 1) * size]` has the indexer's queries, and then its key.
    """
    batch, tokens, _, size = queries.shape
    if not supports(runtime, indexer, size, queries.dtype):
        report_fallback(runtime, f"attention in {queries.dtype} with heads of {size} and an indexer of {indexer.size}")
        return reference(indexer, softmax, norms, projected, index_pages, queries, gates, pages, where, runtime)
    groups = max(1, where.table.shape[1] * PAGE_TOKENS // indexer.group)
    found = runtime.call(
        "indexer",
        inputs={"projected": projected},
        early={
            "table": where.table,
            "starts": where.positions[:, 0],
            "counts": where.counts(),
            "offsets": where.offsets,
            "frequencies": indexer.rope.as_array(),
            "rope_offsets": where.rope_offsets,
        },
        weights={"query_norm": norms.query.scale, "key_norm": norms.key.scale},
        state={name: operand(own) for name, own in index_pages._asdict().items()},
        results={
            "slots": jax.ShapeDtypeStruct((batch, tokens, indexer.most_chosen), jnp.int32),
            "queries": jax.ShapeDtypeStruct((batch, tokens, indexer.heads, indexer.size), queries.dtype),
            "scores": jax.ShapeDtypeStruct((min(batch * tokens, SCORED_AT_ONCE), groups), jnp.uint32),
        },
        keys=describe(index_pages.keys),
        pooled=describe(index_pages.pooled),
        query_norm=norms.query.numbers(),
        key_norm=norms.key.numbers(),
        group=indexer.group,
        top_groups=indexer.top_groups,
        magnitude=float(indexer.rope.magnitude),
    )
    seen = jnp.where(where.mask, where.positions + 1, 0)
    lengths = seen - jnp.maximum(seen // indexer.group - indexer.top_groups, 0) * indexer.group
    attended = attention_to_lists(softmax, queries, pages, found["slots"], lengths, gates, runtime)
    return attended, IndexPages._make(map(after_write, index_pages, (found["keys"], found["pooled"])))


def _cache_keys(
    indexer: Indexer, own: Norm, keys: jax.Array, pages: IndexPages, where: PageTable, runtime: Runtime
) -> IndexPages:
    """Stores the tokens' keys `[batch, tokens, size]`, and the pooled keys of the groups that they end."""
    slots, firsts = where.slots(), where.positions + 1 - indexer.group
    stored = write_rows(pages.keys, slots, keys, runtime)

    def pool(table: jax.Array, end: jax.Array, firsts: jax.Array, rope_offsets: Any) -> jax.Array:
        members = jnp.maximum(firsts[:, None] + jnp.arange(indexer.group)[None], 0)
        rows = read_rows(stored, jnp.where(members < end, slots_at(table, members), -1), runtime)
        return indexer.pool(own, rows[:, :, 0], firsts, rope_offsets)

    ended = jnp.where(where.mask & (firsts % indexer.group == 0), indexer.groups.slots_ending_at(slots), -1)
    # A pooled key gets the RoPE of its group's first token. In a step, that token has the same offset as the last.
    of_firsts = None if where.rope_offsets is None else jnp.roll(where.rope_offsets, indexer.group - 1, axis=1)
    return IndexPages(stored, write_rows(pages.pooled, ended, by_sequence(pool, where, firsts, of_firsts), runtime))


def _best_cached(
    indexer: Indexer,
    pooled: Pages,
    table: jax.Array,
    end: jax.Array,
    runtime: Runtime,
    query: jax.Array,
    position: jax.Array,
) -> jax.Array:
    """Goes through the groups of a sequence's `end` tokens, and no further. Ties go to the earlier group."""
    most, whole = max(1, len(table) * PAGE_TOKENS // indexer.group), end // indexer.group
    count = min(indexer.top_groups, most)

    def add_groups(turn: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        groups = turn * _GROUPS + jnp.arange(_GROUPS)
        slots = indexer.groups.slots_ending_at(slots_at(table, (groups + 1) * indexer.group - 1))
        keys = read_rows(pooled, jnp.where(groups < whole, slots, -1), runtime)[:, 0]
        scores, places = jax.lax.top_k(jnp.concatenate([best[0], indexer.score(query, keys, groups, position)]), count)
        return scores, jnp.concatenate([best[1], groups])[places]

    none = jnp.full(count, -jnp.inf, jnp.float32), jnp.full(count, whole)
    return jax.lax.fori_loop(0, -(-whole // _GROUPS), add_groups, none)[1]


def _attend(
    indexer: Indexer,
    softmax: Softmax,
    query_norm: Norm,
    best_groups: Callable[[jax.Array, jax.Array], jax.Array],
    entries_at: Callable[[jax.Array, jax.Array], jax.Array],
    at_once: int,
    *by_token: Any,
) -> jax.Array:
    """For one sequence. `entries_at` must give zeros where the query cannot see, since zero times NaN is NaN."""
    kv_heads, dtype = softmax.kv_heads, query_norm.scale.dtype
    einsum = functools.partial(jnp.einsum, precision=precision_for(dtype))

    @jax.checkpoint
    def attend(
        position: jax.Array, rope_offsets: Any, index_query: jax.Array, query: jax.Array, gate: jax.Array
    ) -> jax.Array:
        best = best_groups(indexer.turn(query_norm, index_query, position, rope_offsets), position)
        chosen, visible = indexer.tokens_of(best, position)
        entries = entries_at(chosen, visible)
        query = query.astype(jnp.float32).reshape(kv_heads, -1, query.shape[-1])
        logits = einsum("hgd,shd->hgs", query, entries[:, :kv_heads]) * softmax.scale
        probabilities = jax.nn.softmax(jnp.where(visible[None, None], logits, -jnp.inf))
        attended = einsum("hgs,shd->hgd", probabilities, entries[:, kv_heads:])
        return attended.reshape(gate.shape) * jax.nn.sigmoid(gate)

    return jax.lax.map(lambda token: attend(*token), by_token, batch_size=at_once).astype(dtype)
