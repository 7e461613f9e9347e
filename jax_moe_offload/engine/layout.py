"""The sizes of the cache and of the programs. Those that decide how a token rounds never follow from the budget."""

import dataclasses
from typing import Any, Literal, Self

import jax
import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.engine.scratch import Scratch
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.adapters import NO_ADAPTERS, AdapterSize
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.drafts import MOST_DRAFTS
from jax_moe_offload.ops.image_attention import pages_ahead
from jax_moe_offload.ops.pages import PAGE_ALIGNMENT, PAGE_TOKENS, Directory, PageArray
from jax_moe_offload.ops.sequences import Ring
from jax_moe_offload.ops.short_convolution import InputRing

DraftsOption = int | Literal["auto"]

MOST_SEQUENCES = 128  # the highest `max_batch`
GROWTH_TOKENS = 4 * PAGE_TOKENS  # A sequence takes pages in steps of this much, since each step costs a transfer.

GPU_CHUNK, GPU_SPAN = 8 * PAGE_TOKENS, 16384
CPU_CHUNK, CPU_SPAN = PAGE_TOKENS, 2048  # On a CPU padding costs more, and a layer's turn holds decode up for longer.
_SPAN_SCRATCH_BYTES = 3 << 30
_SPARE_ROW_BYTES, _SPARE_ROW_SHARE, _ROW_SHARE = 256 << 20, 0.01, 0.02  # limits on rows' memory; see `_rows`
_USUAL_BATCH, _USUAL_TOKENS = 4, 65536  # By default the cache holds up to so many contexts, within so many tokens.
_LONGEST_SHARED_TABLE = 2**18  # tokens
_SNAPSHOT_BYTES, _FEWEST_SNAPSHOTS = 3 << 29, 3


@dataclasses.dataclass(frozen=True)
class Layout:
    max_context: int
    kv_dtype: str | None
    pages: int  # the most on the device; the arena may have room for fewer
    page_bytes: int  # for all layers
    rows: int  # how many sequences can run at once
    row_bytes: int  # of one sequence's state that is not paged
    snapshots: int | None  # how many of those the prefix cache keeps; None if every layer can be rewound
    chunk: int  # the tokens that everything but the experts takes at once in prefill
    span: int  # the most that the experts take: a missing one is uploaded once for them all
    idle_scratch: int  # bytes for decode's temporaries, which experts never get
    prompt_scratch: tuple[int, ...]  # bytes, for each of `span_sizes`
    upload_room: int  # the part of a long span's scratch into which the next layer's experts are uploaded early
    drafts: int  # the most that one sequence has in a step
    weighs_drafts: bool  # With drafts="auto", a step takes only those that should pay.
    encoder_scratch: int  # for the largest image
    image_span: int  # the smallest span that holds any image whose tokens see later ones; otherwise a chunk
    ahead_scratch: int  # what a span with such an image takes beyond `prompt_scratch`
    table_pages: int  # entries in a sequence's table, which may be more than it can use
    pages_in_ram: int = 0

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        dtype: np.dtype,
        max_context: int,
        max_batch: int | None,
        gpu: bool,
        kv_dtype: str | None = None,
        adapters: AdapterSize = NO_ADAPTERS,
        budget: int | None = None,
        drafts: DraftsOption = "auto",
    ) -> Self:
        cache = decoder.cache(CacheSize(1, 1, max_context, kv_dtype, 1), dtype)
        most_drafts = (MOST_DRAFTS if drafts == "auto" else drafts) * all(map(_takes_drafts, cache))
        page_bytes = max(sum(own.page_bytes for own in directories(cache)), PAGE_ALIGNMENT)
        row_bytes = nbytes([layer.rows for layer in cache])
        rows = _rows(row_bytes, max_batch, budget)
        contexts = max_batch or max(1, min(_USUAL_BATCH, _USUAL_TOKENS // max_context))
        chunk, span = (GPU_CHUNK, GPU_SPAN) if gpu else (CPU_CHUNK, CPU_SPAN)
        while span > chunk and decoder.experts_scratch_bytes(span, dtype) > _SPAN_SCRATCH_BYTES:
            span //= 2
        pages = contexts * -(-max_context // PAGE_TOKENS)
        while span > chunk and span >= 2 * pages * PAGE_TOKENS:
            span //= 2
        snapshots = min(8 + 2 * rows, max(_FEWEST_SNAPSHOTS, _SNAPSHOT_BYTES // row_bytes)) if row_bytes else None
        scratch = Scratch(decoder, dtype, max_context, chunk, gpu, adapters, max(nbytes(own.rows) for own in cache))
        tower = decoder.vision
        image_pages = 1 + (pages_ahead(tower.most_tokens) if tower and tower.looks_ahead else 0)
        return cls(
            max_context=max_context,
            kv_dtype=kv_dtype,
            pages=pages,
            page_bytes=page_bytes,
            rows=rows,
            row_bytes=row_bytes,
            snapshots=snapshots,
            chunk=chunk,
            span=span,
            idle_scratch=scratch.for_decode(_step_entries(rows, most_drafts)),
            prompt_scratch=scratch.for_spans(_doubling(chunk, span)),
            upload_room=scratch.upload_room,
            drafts=most_drafts,
            weighs_drafts=drafts == "auto",
            encoder_scratch=scratch.for_encoder(),
            image_span=next((size for size in _doubling(chunk, span) if size >= image_pages * PAGE_TOKENS), span),
            ahead_scratch=scratch.for_looking_ahead(),
            table_pages=_table_pages(decoder, max_context, chunk),
        )

    def scratch_for(self, size: int) -> int:
        """The scratch for a span of this size, and for the decode steps between its turns."""
        return max(self.idle_scratch, self.prompt_scratch[self.span_sizes.index(size)])

    @property
    def least_scratch(self) -> int:
        """The least scratch in which any request can run."""
        return max(self.scratch_for(self.image_span) + self.ahead_scratch, self.encoder_scratch)

    @property
    def most_scratch(self) -> int:
        return max(self.scratch_for(self.span) + self.ahead_scratch, self.encoder_scratch)

    @property
    def cache_size(self) -> CacheSize:
        """Has room for one draft even with drafts=0, so that a step's programs, and thus its bits, are the same."""
        return CacheSize(self.directory_pages, self.rows, self.max_context, self.kv_dtype, max(self.drafts, 1))

    @property
    def directory_pages(self) -> int:
        """Entries in a layer's directory of pages. It is rounded up, so that contexts can share compiled programs."""
        return max(self.pages, self.table_pages, _USUAL_TOKENS // PAGE_TOKENS)

    @property
    def sequence_pages(self) -> int:
        return -(-self.max_context // PAGE_TOKENS)

    @property
    def step_entries(self) -> int:
        """The most entries in a decode step: sequences and their drafts."""
        return _step_entries(self.rows, self.drafts)

    @property
    def decode_sizes(self) -> list[int]:
        return _doubling(1, self.step_entries)

    @property
    def span_sizes(self) -> list[int]:
        return _doubling(self.chunk, self.span)


def parse_drafts(drafts: object) -> DraftsOption:
    """Checks the `drafts` of `load`, which may be the text of a flag."""
    if isinstance(drafts, str):
        if drafts == "auto":
            return "auto"
        if drafts not in map(str, range(MOST_DRAFTS + 1)):
            raise ValueError(f'drafts={drafts!r:.80} is not valid; give "auto", or a number from 0 to {MOST_DRAFTS}')
        drafts = int(drafts)
    return check_count("drafts", drafts, 0, MOST_DRAFTS)


def _takes_drafts(cache: LayerCache) -> bool:
    """Whether a layer can undo a rejected draft: its state in a row must be a ring, or commit late."""

    def is_ring(node: Any) -> bool:
        return isinstance(node, PageArray | Ring | InputRing)

    return cache.pending is not None or all(map(is_ring, jax.tree.leaves(cache.rows, is_leaf=is_ring)))


def _step_entries(rows: int, drafts: int) -> int:
    return decode_size(min(max(rows, 1 + drafts), DECODE_ROWS))


def _doubling(first: int, last: int) -> list[int]:
    return [first << power for power in range((last // first).bit_length())]


def _table_pages(decoder: Decoder, max_context: int, chunk: int) -> int:
    """A page table's length: that of the trained context, so that a new `max_context` finds its programs compiled.

    An indexer's scratch grows with the table, so there it has only as many as it needs.
    """
    longest = max(max_context, min(decoder.trained_context or 0, _LONGEST_SHARED_TABLE))
    is_free = all(
        layer.mixer_scratch_bytes(chunk, longest) == layer.mixer_scratch_bytes(chunk, max_context)
        for layer in decoder.layers
    )
    return -(-(longest if is_free else max_context) // PAGE_TOKENS)


def _rows(row_bytes: int, max_batch: int | None, budget: int | None) -> int:
    """How many sequences can run at once. Unused rows take memory too, so a small budget gets few if they are large."""
    affordable = DECODE_ROWS if budget is None or not row_bytes else int(_ROW_SHARE * budget) // row_bytes
    spare_bytes = max(_SPARE_ROW_BYTES, int(_SPARE_ROW_SHARE * (budget or 0)))
    spare = min(DECODE_ROWS, affordable, spare_bytes // max(row_bytes, 1))
    return max(spare, max_batch or max(2, min(_USUAL_BATCH, affordable)))


def decode_size(entries: int) -> int:
    """The size of the step that holds so many entries: the next power of two."""
    return 1 << (entries - 1).bit_length()


def directories(cache: list[LayerCache]) -> list[Directory]:
    """Every layer's directories, in the order in which their parts follow each other in a page."""
    return jax.tree.leaves([layer.paged for layer in cache], is_leaf=lambda node: isinstance(node, Directory))


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
