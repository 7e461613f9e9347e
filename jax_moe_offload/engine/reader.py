"""Reads the admitted prompts: it gathers them into spans, and borrows those spans' scratch from the experts."""

import collections
from collections.abc import Iterator

import numpy as np

from jax_moe_offload.engine.image_chunks import looks_ahead
from jax_moe_offload.engine.image_encoder import ImageEncoder
from jax_moe_offload.engine.images import before_cut_image
from jax_moe_offload.engine.layout import Layout, decode_size
from jax_moe_offload.engine.page_memory import PageMemory
from jax_moe_offload.engine.prefix_cache import Match
from jax_moe_offload.engine.programs import Key, Programs, sampling_keys, step_keys, table_key
from jax_moe_offload.engine.runner import Runner
from jax_moe_offload.engine.sampler import RESULT_COLUMNS
from jax_moe_offload.engine.scheduler import SHORTER, Scheduler
from jax_moe_offload.engine.sequence import ProgressEvent, Request, Sequence
from jax_moe_offload.engine.span import Segment, Span, in_chunks
from jax_moe_offload.engine.state import choices_shape
from jax_moe_offload.native import is_gpu
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.pool.stepper import Stepper

MOST_SNAPSHOTS = 4  # of one prompt in one span: three at its resume points, and one at the span's end
_USUAL_ENTRIES = 4  # The size of step that is compiled in advance for a model with a draft layer.
# A prompt of up to so many chunks may pass a long one. A longer one waits for the next large span, so that the experts
# are not uploaded once more for it.
_SHORT_CHUNKS = 2


def most_snapshots(layout: Layout) -> int:
    """The most snapshots that one span takes."""
    return max(MOST_SNAPSHOTS, (layout.snapshots or 0) // 4)


def snapshot_points(request: Request, match: Match, layout: Layout) -> set[int]:
    """The lengths of the prompt at which its row is saved. Each is at the end of a page."""
    length = len(request.prompt)
    if not layout.snapshots or not request.uses_prefix_cache:
        return set()
    wanted = [length - 1] if request.resume_points is None else request.resume_points
    back = PAGE_TOKENS * (request.readout == "score")  # See `PrefixCache.match`.
    # `match.common` is where two prompts have parted, so a third may well resume there.
    points = dict.fromkeys([*(point - point % PAGE_TOKENS - back for point in wanted), match.common])
    unread = [point for point in points if match.tokens < point <= length]
    return {*unread[: MOST_SNAPSHOTS - 1], *range(match.tokens, length, layout.span)[1:]}


def keys_for(request: Request, programs: Programs) -> list[Key]:
    """The programs that a request takes if it runs alone and finds no prefix."""
    layout = programs.layout
    sizes = [size for size in layout.span_sizes if size < 2 * max(len(request.prompt), layout.chunk)]
    keys = programs.prefill_keys(sizes, request.routing) + (programs.image_keys() if request.images else [])
    keys += [table_key(request), *[Key("set_bias")] * bool(request.sampling.logit_bias)]
    if request.readout:
        return [*keys, Key("head", PAGE_TOKENS), *[Key("score")] * (request.readout == "score")]
    keys += [Key("head", 1), Key("set_batch"), *sampling_keys([request], 1)] * (request.max_new_tokens > 0)
    if programs.decoder.draft is not None and request.max_new_tokens > _USUAL_ENTRIES:  # It will surely draft.
        size = decode_size(min(_USUAL_ENTRIES, 1 + layout.drafts))
        keys = step_keys([request], size) + programs.draft_keys(1) + keys
    return [Key("decode", 1, routing=request.routing)] * (request.max_new_tokens > 1) + keys


def rehearsal(programs: Programs) -> Sequence | None:
    """A warm-up request for a GPU, which loads kernels and pins RAM for snapshots at first use. It uses no expert."""
    layout = programs.layout
    if not is_gpu(programs.model.pool.device) or not (length := min(2 * layout.chunk, layout.max_context - 1)):
        return None
    choices = np.full(choices_shape(programs.model.decoder, length + 1).shape, -1)
    points = range(PAGE_TOKENS, length, PAGE_TOKENS)[: MOST_SNAPSHOTS * bool(layout.snapshots)]
    return Sequence(Request(np.zeros(length, np.int32), 2, choices=choices), snapshot_points=set(points))


class Reader:
    """At most two spans take turns, and the second has one chunk. It lets short prompts pass a long one."""

    def __init__(self, runner: Runner, memory: PageMemory, scheduler: Scheduler) -> None:
        self._runner, self._layout, self._memory, self._scheduler = runner, runner.layout, memory, scheduler
        self._spans: collections.deque[Span] = collections.deque()
        self._encoder, self._has_encoded = ImageEncoder(runner.programs), False

    def start(self, sequence: Sequence, match: Match) -> None:
        request, vocabulary = sequence.request, self._runner.model.decoder.vocabulary
        sequence.snapshot_points |= snapshot_points(request, match, self._layout)
        if request.readout == "logits":
            sequence.readout = np.empty((len(request.prompt), vocabulary), np.float32)
        elif request.readout == "score":
            sequence.readout = np.empty((len(request.prompt) - 1, RESULT_COLUMNS), np.int32)
            sequence.readout[: match.tokens] = match.scores if match.tokens else 0
        self._runner.start(sequence, match)

    def take_turn(self, stepper: Stepper) -> Span | None:
        """Advances one span, or else the image encoder. Returns the span if it is now finished."""
        # The encoder has the scratch to itself. After each image, the prompts that are ready get a span.
        unready = [own for own in self._scheduler.prefilling if own.request.images and self._encoder.unencoded(own)]
        if self._has_encoded or not unready:
            self._add_span(unready)
        if not self._spans:
            self._lend(max(self._layout.encoder_scratch, self._memory.scratch))
            self._has_encoded = self._encoder.take_turn(unready[0])
            return None
        self._has_encoded = False
        self._spans.rotate()
        span = self._spans[0]
        with stepper.token(wakes=span.size > _SHORT_CHUNKS * self._layout.chunk):
            span.advance(shares_device=bool(self._scheduler.running) or len(self._spans) > 1)
            if span.done:
                self._spans.popleft().finish()
        for sequence in span.ends:
            sequence.partly_read = span.tokens_read(sequence)
            if (total := len(sequence.request.prompt) - sequence.cached_tokens) > self._layout.chunk:
                done = sequence.partly_read - sequence.cached_tokens
                sequence.events.put(ProgressEvent("Reading the prompt", done, total))
        return span if span.done else None

    def drop(self, sequence: Sequence) -> None:
        self._encoder.drop(sequence)
        for span in [span for span in self._spans if sequence in span.ends]:
            span.drop(sequence)
            if not span.ends:
                self._spans.remove(span)
                span.close()

    def return_scratch(self) -> None:
        """Gives the scratch back once no prompt is left. Until then it only grows, so experts do not come and go."""
        if self._memory.scratch and not self._scheduler.prefilling:
            self._lend(0)

    def _add_span(self, unready: list[Sequence]) -> None:
        """Starts a span if there is room for one. The `unready` prompts still wait for an image."""
        chunk, prefilling = self._layout.chunk, self._scheduler.prefilling
        free = [own for own in prefilling if own not in unready and not any(own in span.ends for span in self._spans)]
        if len(self._spans) > 1 or not free:
            return
        free.sort(key=lambda sequence: sequence.unread)
        longest = max(sequence.unread for sequence in prefilling)
        most_short = min(longest // SHORTER, _SHORT_CHUNKS * chunk) if longest > chunk else 0
        if short := [sequence for sequence in free if sequence.unread <= most_short and not _must_look_ahead(sequence)]:
            self._start_span(short, chunk)
        elif all(span.size == chunk for span in self._spans) and (not self._spans or free[-1].unread > chunk):
            self._start_span(free, self._layout.span)

    def _start_span(self, sequences: list[Sequence], most: int) -> None:
        layout, segments = self._layout, list(self._segments(sequences, most))
        chunks = in_chunks(segments, layout.chunk)
        size, ahead = self._memory.best_span(len(segments) * PAGE_TOKENS), 0
        if any(looks_ahead(sequence, start) for sequence, start, _ in segments):
            tokens, ahead = min(len(chunks) * layout.chunk, most), layout.ahead_scratch
            size = self._span_for_images(tokens)
        self._lend(max(layout.scratch_for(size) + ahead, self._memory.scratch))
        segments = [segment for chunk in chunks[: size // layout.chunk] for segment in chunk]
        self._spans.append(Span(self._runner, _with_whole_images(segments) if ahead else segments, size))

    def _span_for_images(self, tokens: int) -> int:
        """A size of span that holds a whole image, and leaves scratch for the keys that its tokens see ahead."""
        layout, size = self._layout, self._memory.best_span(tokens)
        while size < min(tokens, layout.image_span):
            size *= 2
        most = max(self._memory.scratch, self._runner.model.pool.most_scratch())
        while size > layout.image_span and layout.scratch_for(size) + layout.ahead_scratch > most:
            size //= 2
        return size

    def _segments(self, sequences: list[Sequence], tokens: int) -> Iterator[Segment]:
        """The next segments of these prompts, up to so many tokens in all.

        A long prompt stops at each multiple of the largest span, where it takes a snapshot.
        """
        snapshots, span = most_snapshots(self._layout), self._layout.span
        for sequence in sequences:
            start, read = sequence.prefilled, sequence.prefilled - sequence.cached_tokens
            end = min(len(sequence.request.prompt), start + min(tokens, span - read % span))
            if before_cut_image(sequence.request.images, end) < end:
                end = min(len(sequence.request.prompt), start + tokens)
            if (snapshots := snapshots - sum(start < point <= end for point in sequence.snapshot_points)) < 0:
                return
            for first in range(start, end, PAGE_TOKENS):
                tokens -= PAGE_TOKENS
                yield Segment(sequence, first, min(first + PAGE_TOKENS, end))

    def _lend(self, scratch: int) -> None:
        self._memory.lend(scratch)
        self._scheduler.set_room(min(self._memory.most_pages, self._memory.pages_beside(scratch)))


def _must_look_ahead(sequence: Sequence) -> bool:
    return any(image.looks_ahead and image.end > sequence.prefilled for image in sequence.request.images)


def _with_whole_images(segments: list[Segment]) -> list[Segment]:
    """Each prompt stops before an image that the span would cut. One that would then gain no page is left out."""
    ends = {sequence: before_cut_image(sequence.request.images, end) for sequence, _, end in segments}
    return [
        Segment(sequence, start, min(end, ends[sequence]))
        for sequence, start, end in segments
        if start < ends[sequence] and ends[sequence] - sequence.prefilled >= min(PAGE_TOKENS, sequence.unread)
    ]
