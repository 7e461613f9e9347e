"""Where an attention layer keeps its keys and values: in the shared pages or, if it has a window, in a ring."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.ops.pages import PAGE_TOKENS, Directory, PageArray, PageFormat, PageTable, block_for


@dataclasses.dataclass(frozen=True)
class KvCache:
    """A ring is a few pages of a sequence's own, in which position `p` overwrites position `p - capacity`.

    It has a page more than its window needs, so that neither a segment nor a draft overwrites what a token still sees.
    """

    planes: int
    widths: tuple[int, ...]  # of a row's parts
    window: int | None = None

    def shapes(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        format = PageFormat(self.planes, sum(self.widths), dtype, block=block_for(size.kv_dtype, *self.widths))
        if self.window is None or self.window >= size.max_context:
            return LayerCache(paged=Directory.shape(size.pages, format))
        return LayerCache(rows=PageArray.shape(size.rows, -(-self.window // PAGE_TOKENS) + 1, format=format))

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        """The pages that `share` copies."""
        if self.window is None or self.window >= max_context:
            return 0
        segments = -(-tokens // PAGE_TOKENS)
        return 2 * segments * (segments + 1) * PAGE_TOKENS * self.planes * sum(self.widths)

    def open(self, cache: LayerCache, current: Pass) -> tuple[Any, PageTable]:
        """Pages with room for this pass's tokens, and their table. Hand the pages back to `close`."""
        offsets = current.drafts and current.drafts.offsets
        where = PageTable(current.pages, current.positions, current.mask, offsets, current.rope_offsets)
        if cache.rows is None:
            return cache.paged, where
        rings = cache.rows.words
        ring_pages = rings.shape[1]
        table = jnp.maximum(current.rows, 0)[:, None] * ring_pages + jnp.arange(ring_pages, dtype=jnp.int32)[None]
        pages = PageArray(rings.reshape(-1, *rings.shape[2:]), cache.rows.format)
        return pages, where._replace(table=table)

    def share(self, pages: Any, where: PageTable, current: Pass) -> Any:
        """Each segment of a chunk has written its page to a ring of its own. Copies it to those of the later ones."""
        if not isinstance(pages, PageArray) or current.decode or len(where.table) == 1:
            return pages
        segments, ring_pages = where.table.shape
        later, earlier = np.nonzero(np.tri(segments, k=-1) - np.tri(segments, k=-ring_pages))
        sequences, entries = jnp.cumsum(~current.continues), where.positions[:, 0] // PAGE_TOKENS % ring_pages
        written = pages.words[where.table[np.arange(segments), entries]]
        follows = (sequences[later] == sequences[earlier]) & where.mask[later, 0]
        targets = jnp.where(follows, where.table[later, entries[earlier]], len(pages.words) + np.arange(len(later)))
        # Apart from the update, or XLA would copy every ring to keep the pages that it reads.
        written = jax.lax.optimization_barrier(written)
        return PageArray(pages.words.at[targets].set(written[earlier], mode="drop", unique_indices=True), pages.format)

    def close(self, cache: LayerCache, pages: Any) -> LayerCache:
        if cache.rows is None:
            return LayerCache(paged=pages)
        return LayerCache(rows=PageArray(pages.words.reshape(cache.rows.words.shape), pages.format))
