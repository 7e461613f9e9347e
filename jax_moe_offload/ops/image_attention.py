"""Sliding-window attention for the segments of a prompt that hold an image, whose tokens all see each other.

It is plain JAX, since an image is only a few pages.

Axes: t token, s cached token, h KV head, g query of that head, d column.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.attention import Softmax
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageArray, Pages, PageTable, read_rows, slots_at


class Ahead(NamedTuple):
    """The keys that a chunk's tokens see and that the cache does not have yet."""

    pages: PageArray  # one for each of the chunk's segments, and then for as many as an image can go on past them
    lasts: Any  # int32 [segments, PAGE_TOKENS]: the last position that each token sees


def pages_ahead(image_tokens: int) -> int:
    """How many pages an image of this many tokens can reach into after its first."""
    return -(-(image_tokens - 1) // PAGE_TOKENS)


def scratch_bytes(softmax: Softmax, heads: int, chunk: int, image_tokens: int, dtype: np.dtype) -> int:
    """Copies of a chunk's `Ahead`, and of the keys, values and scores of the one segment that it takes at a time."""
    later, columns = pages_ahead(image_tokens) * PAGE_TOKENS, 2 * softmax.kv_heads * softmax.value_size
    keys = (softmax.window or 0) + 2 * PAGE_TOKENS + later
    return 3 * ((2 * chunk + later) * columns * dtype.itemsize + 4 * keys * (columns + heads * PAGE_TOKENS))


def attention_ahead(
    softmax: Softmax, queries: jax.Array, pages: Pages, where: PageTable, ahead: Ahead, runtime: Runtime
) -> jax.Array:
    """As `attention`. A segment reads its own page from the cache, so its bits do not follow its place in a chunk."""
    (segments, _, heads, size), window = queries.shape, softmax.window
    assert window is not None
    einsum = functools.partial(jnp.einsum, precision=precision_for(queries.dtype))
    earlier = -(-window // PAGE_TOKENS) * PAGE_TOKENS
    later = jnp.arange(PAGE_TOKENS, (len(ahead.pages.words) - segments + 1) * PAGE_TOKENS)

    def attend(place: jax.Array, queries: jax.Array, lasts: jax.Array, own: PageTable) -> jax.Array:
        start, last = own.positions[0], jnp.where(own.mask, lasts, -1).max()
        cached = start + jnp.arange(-earlier, PAGE_TOKENS)
        # What no token sees is read as zeros, since it may be NaN.
        seen = (cached >= 0) & (cached > start - window) & (cached <= last)
        slots = jnp.where(seen, slots_at(own.table, cached), -1)
        later_slots = jnp.where(start + later <= last, place * PAGE_TOKENS + later, -1)
        entries = jnp.concatenate([read_rows(pages, slots, runtime), read_rows(ahead.pages, later_slots, runtime)])
        keys, values = jnp.split(entries, 2, axis=1)
        at = jnp.concatenate([cached, start + later])[None]
        visible = (at >= 0) & (at > own.positions[:, None] - window) & (at <= lasts[:, None])
        grouped = queries.astype(jnp.float32).reshape(PAGE_TOKENS, softmax.kv_heads, -1, size)
        scores = jnp.where(visible[:, None, None], einsum("thgd,shd->thgs", grouped, keys) * softmax.scale, -jnp.inf)
        attended = einsum("thgs,shd->thgd", jax.nn.softmax(scores), values).reshape(PAGE_TOKENS, heads, size)
        return jnp.where(own.mask[:, None, None], attended, 0).astype(queries.dtype)

    return jax.lax.map(lambda row: attend(*row), (jnp.arange(segments), queries, ahead.lasts, where))
