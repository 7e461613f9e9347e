"""Where an attention layer keeps its keys and values: in the shared pages or, if it has a window, in a ring."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable, pages_shape


@dataclasses.dataclass(frozen=True)
class KvCache:
    """A ring is a few pages of a sequence's own, in which position `p` overwrites position `p - capacity`."""

    planes: int
    columns: int
    window: int | None = None

    def shapes(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        entry = {"planes": self.planes, "columns": self.columns}
        if self.window is None or self.window >= size.max_context:
            return LayerCache(paged=pages_shape(size.pages, **entry, dtype=dtype))
        return LayerCache(rows=pages_shape(size.rows, -(-self.window // PAGE_TOKENS), **entry, dtype=dtype))

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        if self.window is None or self.window >= max_context:
            return 0
        return 3 * 4 * (self.window + tokens + 2 * PAGE_TOKENS) * self.planes * self.columns

    def open(self, cache: LayerCache, current: Pass) -> tuple[jax.Array, PageTable]:
        """Pages with room for this pass's tokens, and their table. Hand the pages back to `close`."""
        if cache.rows is None:
            return cache.paged, PageTable(current.pages, current.positions, current.mask)
        if current.decode:
            ring_pages = cache.rows.shape[1]
            pages = cache.rows.reshape(-1, *cache.rows.shape[2:])
            table = jnp.maximum(current.rows, 0)[:, None] * ring_pages + jnp.arange(ring_pages, dtype=jnp.int32)[None]
        else:  # A chunk would overwrite what its first tokens must see, so it works in a larger ring.
            ring_pages = cache.rows.shape[1] + -(-current.positions.shape[1] // PAGE_TOKENS)
            pages = _resized(cache.rows[current.rows[0]], ring_pages, current.positions[0, 0])
            table = jnp.arange(ring_pages, dtype=jnp.int32)[None]
        return pages, PageTable(table, current.positions, current.mask)

    def close(self, cache: LayerCache, pages: jax.Array, current: Pass) -> LayerCache:
        if cache.rows is None:
            return LayerCache(paged=pages)
        if current.decode:
            return LayerCache(rows=pages.reshape(cache.rows.shape))
        ring = _resized(pages, cache.rows.shape[1], current.positions[0, 0] + current.mask.sum())
        return LayerCache(rows=cache.rows.at[current.rows[0]].set(ring))


def _resized(ring: jax.Array, pages: int, length: jax.Array) -> jax.Array:
    """The latest entries of a sequence of `length` tokens, in a ring of another size."""
    _, planes, _, columns = ring.shape
    entries, capacity = ring.swapaxes(1, 2).reshape(-1, planes, columns), pages * PAGE_TOKENS
    positions = length - 1 - (length - 1 - jnp.arange(capacity)) % capacity
    return entries[positions % len(entries)].reshape(pages, PAGE_TOKENS, planes, columns).swapaxes(1, 2)
