"""Attention in which each token has lists of its own keys. All heads share a key, which is also their value.

A list holds slots of a cache's pages. In a pass with no cache, it holds places in the sequence's own entries.

Axes: h head, s key, d column.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.attention import KeyList, Softmax, attention_to_lists, list_bytes, supports_lists
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.pages import PAGE_TOKENS, Directory, PageFormat, PageTable, read_rows, slots_at
from jax_moe_offload.ops.sequences import by_sequence
from jax_moe_offload.ops.turns import turn_last

TOKENS_AT_ONCE = 16  # that a reference takes
_KEYS = 128  # that it gathers for each of them at a time
_GPU_SIZE = 512
_HIDDEN = -1e30

Read = Callable[[jax.Array], jax.Array]  # from slots `[n]` to float32 `[n, columns]`, with zeros for a slot of -1


@dataclasses.dataclass(frozen=True)
class Groups:
    """A sequence's tokens in groups of `size`. Each whole group has one row, in the page of its last token."""

    size: int

    @property
    def in_page(self) -> int:
        """The most groups that can end in one page."""
        return -(-PAGE_TOKENS // self.size)

    def pages(self, count: int, columns: int, dtype: np.dtype) -> Directory:
        return Directory.shape(count, PageFormat(1, columns, dtype, self.in_page))

    def most(self, where: PageTable) -> int:
        """The most groups that a sequence can have."""
        tokens = where.positions.shape[1] if where.table is None else where.table.shape[1] * PAGE_TOKENS
        return max(1, tokens // self.size)

    def whole(self, where: PageTable) -> jax.Array:
        """How many whole groups each token can see."""
        return jnp.where(where.mask, (where.positions + 1) // self.size, 0)

    def firsts(self, where: PageTable) -> jax.Array:
        """With no cache: the place of the first group of each token's document."""
        seen = where.positions + 1
        return jnp.cumsum(seen % self.size == 0, axis=1, dtype=jnp.int32) - seen // self.size

    def slots_ending_at(self, last_slots: jax.Array) -> jax.Array:
        """The slots of groups' rows, given the slots of their last tokens."""
        return last_slots // PAGE_TOKENS * self.in_page + last_slots % PAGE_TOKENS // self.size

    def slots_of(self, table: Any, first: jax.Array, numbers: jax.Array) -> jax.Array:
        """The slots of one token's groups, given their numbers. `first`, from `firsts`, matters only with no cache."""
        if table is None:
            return first + numbers
        return self.slots_ending_at(slots_at(table, (numbers + 1) * self.size - 1))

    def slots(self, where: PageTable, numbers: jax.Array) -> jax.Array:
        """The same for `[batch, tokens, n]`."""
        return jax.vmap(jax.vmap(self.slots_of, (None, 0, 0)))(where.table, self.firsts(where), numbers)

    def every(self, pages: Any, where: PageTable) -> KeyList:
        """Lists all the whole groups that each token can see."""
        numbers = jax.lax.broadcasted_iota(jnp.int32, (*where.positions.shape, self.most(where)), 2)
        return KeyList(pages, self.slots(where, numbers), self.whole(where))


def latest(pages: Any, where: PageTable, window: int) -> KeyList:
    """Each token's window, its own key included."""
    lengths = jnp.minimum(where.positions + 1, window)
    positions = (where.positions + 1 - lengths)[..., None] + jnp.arange(window, dtype=jnp.int32)[None, None]
    return KeyList(pages, Groups(1).slots(where, positions), jnp.where(where.mask, lengths, 0))


def with_readers(
    function: Callable[..., jax.Array], sources: Sequence[Any], where: PageTable, runtime: Runtime, *by_token: Any
) -> jax.Array:
    """Calls `function(table, reads, *own)` for each sequence or segment, with a `Read` for each source's pages."""

    def uncached(entries: Sequence[jax.Array], *own: Any) -> jax.Array:
        return function(None, [functools.partial(_take, array) for array in entries], *own)

    def cached(table: jax.Array, _end: jax.Array, *own: Any) -> jax.Array:
        return function(table, [lambda at, pages=pages: read_rows(pages, at, runtime)[:, 0] for pages in sources], *own)

    return jax.vmap(uncached)(sources, *by_token) if where.table is None else by_sequence(cached, where, *by_token)


def turns_for(table: Any, lengths: jax.Array, most: int, at_once: int) -> Any:
    """How many iterations of `at_once` entries cover one sequence's lists.

    With no cache the number is fixed, so that the loop can be differentiated.
    """
    return -(-(most if table is None else lengths.max()) // at_once)


def scratch_bytes(tokens: int, heads: int, size: int) -> int:
    """Without the lists themselves."""
    in_reference = min(tokens, TOKENS_AT_ONCE) * (3 * _KEYS * (size + heads) + 3 * heads * size)
    return max(4 * in_reference, list_bytes(tokens, heads, size)) + 2 * 4 * tokens * heads * size


def reference(
    scale: float, queries: jax.Array, lists: Sequence[KeyList], where: PageTable, sinks: Any, runtime: Runtime
) -> jax.Array:
    """An online softmax over each list in turn."""
    einsum = functools.partial(jnp.einsum, precision=precision_for(queries.dtype))

    def add_keys(read: Read, query: jax.Array, slots: jax.Array, length: jax.Array, turn: Any, carry: Any) -> Any:
        (peak, total, sums), places = carry, turn * _KEYS + jnp.arange(_KEYS)
        keys = read(jnp.where(places < length, slots.at[places].get(mode="clip"), -1))
        scores = jnp.where((places < length)[None], einsum("hd,sd->hs", query, keys) * scale, -jnp.inf)
        new_peak = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(axis=1, keepdims=True)))
        weights, kept = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        sums = sums * kept + einsum("hs,sd->hd", weights, keys)
        return new_peak, total * kept + weights.sum(axis=1, keepdims=True), sums

    def attend_sequence(table: Any, reads: list[Read], queries: jax.Array, listed: Any) -> jax.Array:
        turns = [turns_for(table, lengths, slots.shape[1], _KEYS) for slots, lengths in listed]

        @jax.checkpoint
        def attend(token: Any) -> jax.Array:
            query = token[0].astype(jnp.float32)
            # A sink is a key whose value is zero.
            peak = jnp.full((len(query), 1), _HIDDEN, jnp.float32) if sinks is None else sinks[:, None]
            carry = peak, jnp.full_like(peak, sinks is not None), jnp.zeros_like(query)
            for read, own, count in zip(reads, token[1], turns, strict=True):
                carry = jax.lax.fori_loop(0, count, functools.partial(add_keys, read, query, *own), carry)
            return carry[2] / jnp.where(carry[1] == 0, 1, carry[1])

        return jax.lax.map(attend, (queries, listed), batch_size=min(TOKENS_AT_ONCE, len(queries)))

    listed = [(own.slots, own.lengths) for own in lists]
    return with_readers(attend_sequence, [own.pages for own in lists], where, runtime, queries, listed)


def supports(runtime: Runtime, size: int, dtype: np.dtype) -> bool:
    return size == _GPU_SIZE and supports_lists(runtime, size, dtype)


def attend_to_lists(
    scale: float,
    queries: jax.Array,
    lists: Sequence[KeyList],
    where: PageTable,
    sinks: jax.Array | None = None,
    turns: jax.Array | None = None,
    *,
    dtype: np.dtype,
    runtime: Runtime,
) -> jax.Array:
    """From queries `[batch, tokens, heads, size]` to that shape in `dtype`, under one softmax over one list or two.

    Values carry their keys' RoPE. Each token's `turns`, from `turns_at`, are undone on its result.
    """
    size = queries.shape[3]
    if supports(runtime, size, queries.dtype):
        softmax, in_step = Softmax(1, size, scale), queries.shape[1] == 1
        options: dict[str, Any] = {"sinks": sinks, "turns": turns if in_step else None, "dtype": dtype}
        attended = attention_to_lists(softmax, queries, *lists[0], None, runtime, *lists[1:], **options)
        if in_step:
            return attended
    else:
        report_fallback(runtime, f"attention in {queries.dtype} to lists of keys of {size} columns")
        attended = reference(scale, queries, lists, where, sinks, runtime)
    return (attended if turns is None else turn_last(attended, turns, back=True)).astype(dtype)


def _take(entries: jax.Array, places: jax.Array) -> jax.Array:
    rows = entries.reshape(len(entries), -1).at[places].get(mode="clip")
    return jnp.where(places[:, None] >= 0, rows.astype(jnp.float32), 0)
