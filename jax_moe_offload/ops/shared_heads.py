"""From the projections of DeepSeek-V4's attention, whose heads share one key, to queries and cache entries."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import on_tokens
from jax_moe_offload.ops.pages import PageTable, after_write, describe, operand, write_entries
from jax_moe_offload.ops.turns import turn_last

_MOST_GPU_SIZE = 512


@dataclasses.dataclass(frozen=True)
class SharedHeads:
    """Each query has an RMS norm with no scale. An indexer's queries follow them in the projection, and have none."""

    count: int
    size: int
    epsilon: float
    index_count: int = 0
    index_size: int = 0


class Turned(NamedTuple):
    pages: Any
    queries: jax.Array  # [batch, tokens, count, size], in the model's dtype
    index_queries: Any  # the same, or None


def reference(
    heads: SharedHeads,
    key_norm: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    turns: jax.Array,
    pages: Any,
    where: PageTable,
    runtime: Runtime,
) -> Turned:
    def turned(x: jax.Array, size: int, scale: jax.Array | None) -> jax.Array:
        def normalize(rows: jax.Array) -> jax.Array:
            assert scale is not None
            return norm.reference(rows.reshape(len(rows), -1, size), scale, heads.epsilon).reshape(rows.shape)

        normed = x if scale is None else on_tokens(normalize, x)
        return turn_last(normed.reshape(*x.shape[:2], -1, size), turns).astype(key_norm.dtype)

    own, for_index, _ = jnp.split(queries, _ends(heads), axis=2)
    pages = write_entries(pages, turned(keys[..., : heads.size], heads.size, key_norm), where, key_norm.dtype, runtime)
    index_queries = turned(for_index, heads.index_size, None) if heads.index_count else None
    return Turned(pages, turned(own, heads.size, jnp.ones(heads.size)), index_queries)


def supports(runtime: Runtime, heads: SharedHeads, keys: jax.Array, turns: jax.Array) -> bool:
    widths = heads.size, heads.index_size, keys.shape[2], turns.shape[2]
    return runtime.gpu and max(heads.size, heads.index_size) <= _MOST_GPU_SIZE and not any(n % 8 for n in widths)


def heads_to_cache(
    heads: SharedHeads,
    key_norm: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    turns: jax.Array,
    pages: Any,
    where: PageTable,
    runtime: Runtime,
) -> Turned:
    """Both projections are float32 `[batch, tokens, ...]`, and may have further columns. See `turns_at` too."""
    if not supports(runtime, heads, keys, turns):
        return reference(heads, key_norm, queries, keys, turns, pages, where, runtime)
    own, for_index = (
        jax.ShapeDtypeStruct((*keys.shape[:2], *sizes), key_norm.dtype)
        for sizes in ((heads.count, heads.size), (heads.index_count, heads.index_size))
    )
    found = runtime.call(
        "heads_to_cache",
        inputs={"projected": queries, "keys": keys},
        early={"slots": where.slots(), "turns": turns},
        weights={"key_norm": key_norm},
        state={"pages": operand(pages)},
        results={"queries": own, "index_queries": for_index if heads.index_count else None},
        pages=describe(pages),
        epsilon=float(heads.epsilon),
    )
    return Turned(after_write(pages, found["pages"]), found["queries"], found["index_queries"])


def _ends(heads: SharedHeads) -> list[int]:
    own = heads.count * heads.size
    return [own, own + heads.index_count * heads.index_size]
