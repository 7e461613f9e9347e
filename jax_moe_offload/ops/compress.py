"""Pools each whole group of tokens into one entry. In each column, a softmax of their gates weighs their values."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import DECODE_ROWS, on_tokens
from jax_moe_offload.ops.key_lists import Groups
from jax_moe_offload.ops.pages import PageTable, after_write, describe, operand, write_rows
from jax_moe_offload.ops.rope import Rope
from jax_moe_offload.ops.sequences import Ring
from jax_moe_offload.ops.turns import turn_last, turns_at

_MOST_GPU_SIZE = 512


class PoolWeights(NamedTuple):
    position_bias: jax.Array  # float32 [group, width]: added to the gates, by a token's place in its group
    norm: jax.Array  # [size]
    norm_bias: jax.Array | None = None


class Pooled(NamedTuple):
    """A compressor's cache. In a pass with none, `pages` are the entries `[batch, groups, size]`."""

    pages: Any
    recent: Any  # a `Ring` of float32 `[rows, capacity, 2 * width]`


@dataclasses.dataclass(frozen=True)
class Pool:
    """How groups of tokens are pooled into entries.

    An entry gets an RMS norm, and then the RoPE of its group's first position. Without `rope` it gets neither, and each
    token's values get a layer norm instead.
    """

    groups: Groups
    size: int
    rope: Rope | None
    epsilon: float
    # An entry also pools the group before. A token has two sets of columns: first for the next group, then for its own.
    overlaps: bool = False

    @property
    def width(self) -> int:
        """The columns of a token's values. Its gates have as many."""
        return self.size << self.overlaps

    @property
    def span(self) -> int:
        """How many tokens an entry pools."""
        return self.groups.size << self.overlaps

    @property
    def capacity(self) -> int:
        """The ring's length. It has room for a whole step, so a draft overwrites nothing that is yet to be pooled."""
        return self.span + DECODE_ROWS

    def scratch_bytes(self, tokens: int) -> int:
        sequences = tokens if tokens <= DECODE_ROWS else tokens // DECODE_ROWS
        return 4 * 2 * self.width * (2 * tokens + 3 * (2 * tokens + sequences * self.span))

    def entries(self, weights: PoolWeights, members: jax.Array, lasts: jax.Array) -> jax.Array:
        """From groups' tokens `[..., span, 2 * width]` and their last positions `[...]` to float32 `[..., size]`."""
        group, size = self.groups.size, self.size

        def pool(members: jax.Array, exists: jax.Array, turns: jax.Array | None = None) -> jax.Array:
            values, gates = jnp.split(members.reshape(len(members), -1, group, 2 * self.width), 2, axis=-1)
            values, gates = (
                jnp.concatenate([own[:, half, :, half * size :][..., :size] for half in range(own.shape[1])], axis=1)
                for own in (values, gates + weights.position_bias[None, None])
            )
            if weights.norm_bias is not None:
                centred = values - values.mean(axis=-1, keepdims=True)
                values = norm.reference(centred, weights.norm, self.epsilon) + weights.norm_bias[None, None]
            exists = exists[..., None] > 0
            pooled = (jnp.where(exists, values, 0) * jax.nn.softmax(jnp.where(exists, gates, -jnp.inf), axis=1)).sum(1)
            if turns is None:
                return pooled
            return turn_last(norm.reference(pooled, weights.norm, self.epsilon)[:, None], turns)[:, 0]

        exists = lasts[..., None] >= jnp.arange(self.span)[None, None, ::-1]
        turns = [turns_at(self.rope, lasts + 1 - group)] if self.rope else []
        return on_tokens(pool, members.reshape(*lasts.shape, -1), exists.astype(jnp.float32), *turns)


def reference(
    pool: Pool,
    weights: PoolWeights,
    projected: jax.Array,
    cache: Pooled,
    where: PageTable,
    rows: Any,
    continues: Any,
    runtime: Runtime,
) -> Pooled:
    (batch, tokens, columns), group = projected.shape, pool.groups.size
    ends = (where.positions + 1) % group == 0
    # Places count from each sequence's first token in this call. Those of earlier tokens are negative.
    lasts = jax.vmap(lambda own: jnp.nonzero(own, size=-(-tokens // group), fill_value=0)[0])(ends)
    places = lasts[..., None] + jnp.arange(1 - pool.span, 1)[None, None]
    positions = jnp.take_along_axis(where.positions, lasts, axis=1)
    if where.table is None:
        members = jax.vmap(lambda own, at: own.at[jnp.maximum(at, 0)].get(mode="clip"))(projected, places)
        return Pooled(pool.entries(weights, members, positions).astype(weights.norm.dtype), None)

    starts, segments, recent = where.positions[:, :1], jnp.arange(batch)[:, None], cache.recent.values
    if continues is None:
        own_rows = jnp.where(where.mask[:, 0], rows, len(recent))
        recent = recent.at[own_rows, starts[:, 0] % pool.capacity].set(projected[:, 0], mode="drop")
        first_segments = segments
    else:
        first_segments = jax.lax.cummax(jnp.where(continues[:, None], 0, segments), axis=0)

    def recall(places: jax.Array) -> jax.Array:
        """The inputs at these places: from `projected` if this chunk has them, and otherwise from the ring."""
        indices = segments * tokens + places
        fresh = projected.reshape(-1, columns).at[jnp.maximum(indices, 0)].get(mode="clip")
        kept = recent[jnp.maximum(rows, 0)[:, None], (starts + places) % pool.capacity]
        return jnp.where((indices >= first_segments * tokens)[..., None], fresh, kept)

    entries = pool.entries(weights, recall(places.reshape(batch, -1)), positions)
    slots = jax.vmap(pool.groups.slots_of)(where.table, positions, positions // group)
    is_real = jnp.take_along_axis(ends & where.mask, lasts, axis=1) & (jnp.diff(lasts, axis=1, prepend=-1) > 0)
    pages = write_rows(cache.pages, jnp.where(is_real, slots, -1), entries[:, :, None], runtime)
    if continues is not None:
        last = where.counts()[:, None] - 1
        recent = recall(last - (starts + last - jnp.arange(pool.capacity)[None]) % pool.capacity)
    return Pooled(pages, Ring(recent))


def supports(runtime: Runtime, pool: Pool, tokens: int) -> bool:
    """The kernel is for steps. A chunk has few entries to pool, which XLA does well enough."""
    return runtime.gpu and tokens == 1 and pool.size % 32 == 0 and pool.size <= _MOST_GPU_SIZE


def compress(
    pool: Pool,
    weights: PoolWeights,
    projected: jax.Array,
    cache: Pooled,
    where: PageTable,
    rows: Any,
    continues: Any,
    runtime: Runtime,
) -> Pooled:
    """Adds tokens to the cache. `projected` is float32 `[batch, tokens, 2 * width]`: the values, then the gates.

    `where`, `rows` and `continues` come from the model's `Pass`. In prefill, `cache.recent` has a row for each segment.
    It comes in as its sequence's ring before the chunk, and goes out as the ring after that segment.
    """
    if not supports(runtime, pool, projected.shape[1]):
        return reference(pool, weights, projected, cache, where, rows, continues, runtime)
    positions, group = where.positions, pool.groups.size
    slots = jax.vmap(pool.groups.slots_of)(where.table, positions, positions // group)
    found = runtime.call(
        "compress",
        inputs={"projected": projected},
        early={
            "rows": rows,
            "positions": positions,
            "slots": jnp.where(where.mask & ((positions + 1) % group == 0), slots, np.int32(-1)),
            "turns": pool.rope and turns_at(pool.rope, positions + 1 - group),
        },
        weights=weights._asdict(),
        state={"pages": operand(cache.pages), "recent": cache.recent.values},
        pages=describe(cache.pages),
        epsilon=float(pool.epsilon),
    )
    return Pooled(after_write(cache.pages, found["pages"]), Ring(found["recent"]))
