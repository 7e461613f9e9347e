"""One pass of some prompts' tokens through the model, a layer at a time, so that decode can have turns in between.

A *segment* is the tokens of one page, a *chunk* is a fixed number of segments, and a *span* is as many chunks as there
is memory for. The experts take the whole span in one call, so one without a slot crosses PCIe once for all its prompts.
Everything else takes a chunk at a time, in programs of that one size. So a token has the same bits wherever its prompt
was resumed, and whatever is read beside it.
"""

import contextlib
import dataclasses
import itertools
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_offload.engine.chunk_programs import ExpertIO, empty_segments
from jax_moe_offload.engine.image_chunks import looks_ahead
from jax_moe_offload.engine.programs import Key
from jax_moe_offload.engine.runner import Runner
from jax_moe_offload.engine.sequence import Sequence
from jax_moe_offload.native import is_gpu
from jax_moe_offload.ops.pages import PAGE_TOKENS

TURN_SECONDS = 0.02  # A turn begins no further layer after this long, so that decode gets its turn.


class Segment(NamedTuple):
    sequence: Sequence
    start: int
    end: int


def in_chunks(segments: list[Segment], chunk: int) -> list[list[Segment]]:
    """Groups segments into chunks.

    Those whose tokens see later ones get chunks of their own, since their programs may round differently.
    """
    each, runs = chunk // PAGE_TOKENS, itertools.groupby(segments, lambda own: looks_ahead(own.sequence, own.start))
    return [run[first : first + each] for run in (list(own) for _, own in runs) for first in range(0, len(run), each)]


@dataclasses.dataclass
class _Chunk:
    segments: list[Segment]
    described: jax.Array  # see `empty_segments`
    token_ids: jax.Array
    choices: jax.Array
    x: jax.Array  # its residual stream
    rope_offsets: jax.Array | None
    lasts: jax.Array | None  # the last position that each token sees, if some see later ones
    finite: Any = None  # bool for each segment, after the last layer
    routed_ids: list[jax.Array] = dataclasses.field(default_factory=list)  # by sparse layer, if a request wants them


class Span:
    """Call `advance` until `done`, and then `finish`; or give it up with `close`."""

    def __init__(self, runner: Runner, segments: list[Segment], size: int) -> None:
        """All its arrays are made now and updated in place, so that none fragments the free memory for temporaries."""
        self._runner, self._programs, self.size = runner, runner.programs, size
        self.segments = segments
        # Where the span ends in each prompt that has not been dropped.
        self.ends = {segment.sequence: segment.end for segment in segments}
        self.tokens = sum(segment.end - segment.start for segment in segments)
        self._routing = any(sequence.request.routing for sequence in self.ends)
        self._layers, self._step = len(runner.model.decoder.layers), 0
        chunks = in_chunks(segments, runner.layout.chunk)
        self._places = [(index, place) for index, own in enumerate(chunks) for place in range(len(own))]  # by segment
        self._reading, room = contextlib.ExitStack(), runner.layout.upload_room * (size > runner.layout.chunk)
        numbers = self._reading.enter_context(runner.model.pool.reading_prompt(self.tokens, room))
        self._pool_layers = [numbers[place] for place in runner.model.decoder.pool_layers]
        made = list(map(self._embed, chunks + [[]] * (size // runner.layout.chunk - len(chunks))))
        self._chunks, self._expert_ios = [chunk for chunk, _ in made if chunk.segments], [own for _, own in made]
        self._snapshots: dict[tuple[Sequence, int], list[Any]] = {
            (sequence, end): [] for sequence, _, end in segments if end in sequence.snapshot_points
        }
        self._in_stretches = size == runner.layout.chunk and not self._routing and self._chunks[0].lasts is None
        self._readouts = [index for index, segment in enumerate(segments) if segment.sequence.request.readout]

    @property
    def done(self) -> bool:
        return self._step > self._layers + len(self._readouts)

    def tokens_read(self, sequence: Sequence) -> int:
        """How much of its prompt has been read. This span's tokens count by the share of the layers that are done."""
        return (
            sequence.prefilled
            + (self.ends[sequence] - sequence.prefilled) * min(self._step, self._layers) // self._layers
        )

    def drop(self, sequence: Sequence) -> None:
        """Takes a sequence out of the span, which then touches neither its row nor its pages again."""
        del self.ends[sequence]
        for chunk in self._chunks:
            if any(segment.sequence is sequence for segment in chunk.segments):
                chunk.described = self._runner.model.pool.replicate(self._describe(chunk.segments))

    def advance(self, shares_device: bool) -> None:
        """Takes a turn: some layers, or some segments of a readout.

        If it `shares_device`, it waits for the device, so that other requests do not queue behind a long run of work.
        """
        deadline, waits = time.perf_counter() + TURN_SECONDS, not is_gpu(self._runner.model.pool.device)
        while not self.done:
            if self._in_stretches and self._step in self._programs.stretches:
                self._step += self._run_stretch(self._step)
            elif self._step <= self._layers:
                self._run_layer(self._step)
                self._step += 1
            else:
                self._read_out(self._readouts[self._step - self._layers - 1])
                self._step += 1
            if waits or (shares_device and len(self._chunks) > 1):
                self._chunks[-1].x.block_until_ready()
            if time.perf_counter() > deadline:
                break
        if shares_device:
            self._chunks[-1].x.block_until_ready()

    def finish(self) -> None:
        """Hands each sequence its snapshots and its routing, and frees the embeddings of the images that were read."""
        self.close()
        for chunk in self._chunks:
            ids = np.stack(jax.device_get(chunk.routed_ids), axis=2) if self._routing else None
            for index, (sequence, start, end) in enumerate(chunk.segments):
                if ids is not None and sequence.request.routing:
                    sequence.routing.append(ids[index, : end - start])
        for (sequence, end), snapshot in self._snapshots.items():
            if sequence in self.ends:
                sequence.snapshots[end] = snapshot
        for sequence, end in self.ends.items():
            # A span that stops before an image reads that page again with the next.
            sequence.prefilled = end if end == len(sequence.request.prompt) else end - end % PAGE_TOKENS
            for image in sequence.request.images:
                if image.end <= sequence.prefilled:
                    sequence.embeddings.pop(image.start, None)

    def close(self) -> None:
        self._reading.close()

    def is_finite(self, sequence: Sequence) -> bool:
        """Whether the sequence's outputs are finite. If not, its pages must not be reused: NaN spreads in a segment."""
        own = (
            (chunk, index)
            for chunk in self._chunks
            for index, at in enumerate(chunk.segments)
            if at.sequence is sequence
        )
        return all(np.asarray(chunk.finite)[index] for chunk, index in own)

    def choose_first_token(self, sequence: Sequence) -> None:
        index = max(index for index, segment in enumerate(self.segments) if segment.sequence is sequence)
        logits, (_, start, end) = self._runner.state.logits, self.segments[index]
        logits[1] = self._head(index, end - start - 1, 1, logits[1])
        self._runner.choose([sequence])

    def _describe(self, segments: list[Segment]) -> np.ndarray:
        described = empty_segments(self._runner.layout.chunk // PAGE_TOKENS)
        for index, (sequence, start, end) in enumerate(segments):
            if sequence in self.ends:
                described[index] = sequence.row, start, end - start
        return described

    def _embed(self, segments: list[Segment]) -> tuple[_Chunk, ExpertIO]:
        runner, programs = self._runner, self._programs
        token_ids = np.zeros((runner.layout.chunk // PAGE_TOKENS, PAGE_TOKENS), np.int32)
        for own, (sequence, start, end) in zip(token_ids, segments, strict=False):
            own[: end - start] = sequence.request.prompt[start:end]
        described, on_device = runner.model.pool.replicate((self._describe(segments), token_ids))
        x, expert_io = programs[Key("embed")](programs.outer_weights, programs.handle, on_device)
        choices = runner.chunk_choices([(sequence.request.choices, start) for sequence, start, _ in segments])
        images = runner.images.place(x, segments), runner.images.rope_offsets(segments), runner.images.lasts(segments)
        return _Chunk(segments, described, on_device, choices, *images), expert_io

    def _run_layer(self, layer: int) -> None:
        """Runs a layer on every chunk. One past the last layer, it adds the last experts and fills any draft cache."""
        programs, state, expert_ios = self._programs, self._runner.state, self._expert_ios
        program, is_last = programs[programs.chunk_key(layer, self._routing)], layer == self._layers
        weights, keys = programs.chunk_weights[layer], dict[int, Any]()
        for index, chunk in enumerate(self._chunks):
            cache = state.cache[layer] if layer < len(state.cache) else None
            own, inputs = program, (*self._inputs(chunk, layer), chunk.rope_offsets)
            if chunk.lasts is not None and layer in programs.window_layers:
                own = programs[Key("chunk_ahead", layer=programs.kinds[layer])]
                inputs += (self._keys_from(index, layer, keys), chunk.lasts)
            chunk.x, expert_ios[index], cache, after, routed_ids = own(
                weights, programs.handle, chunk.x, expert_ios[index], cache, *inputs
            )
            if is_last:
                chunk.finite = after
                if programs.decoder.draft is None:
                    continue
                inputs = cache, chunk.x, chunk.described, chunk.token_ids, state.tables.pages
                cache, after = programs[Key("follow_chunk")](programs.outer_weights, programs.handle, *inputs)
            state.cache[layer] = cache
            chunk.routed_ids += routed_ids
            self._take_snapshots(chunk, layer, [after])
        if (number := self._number(layer)) is not None:
            expert_ios[:] = programs[Key("experts", self.size)](programs.handle, expert_ios, number)

    def _run_stretch(self, first: int) -> int:
        """Runs the stretch that begins at this layer, and returns how many layers it has."""
        runner, programs, cache, (chunk,) = self._runner, self._programs, self._runner.state.cache, self._chunks
        alike = programs.stretches[first]
        end, inputs = first + len(alike), (*self._inputs(chunk, first)[:-1], chunk.rope_offsets)
        by_layer = [(programs.chunk_weights[at], runner.pool_layers[at], self._number(at)) for at in range(first, end)]
        chunk.x, self._expert_ios[0], cache[first:end], states = programs[Key("stretch", len(alike), alike.start)](
            programs.handle, chunk.x, self._expert_ios[0], cache[first:end], by_layer, inputs
        )
        self._take_snapshots(chunk, first, states)
        return len(alike)

    def _take_snapshots(self, chunk: _Chunk, first_layer: int, states: list[Any]) -> None:
        for place, (sequence, _, end) in enumerate(chunk.segments if self._snapshots else ()):
            if (sequence, end) in self._snapshots:
                self._snapshots[sequence, end] += self._runner.read_segment(first_layer, states, place)

    def _number(self, layer: int) -> jax.Array | None:
        """The operand by which the pool knows this span and this layer, if it has experts."""
        if layer not in self._programs.sparse_layers:
            return None
        return self._pool_layers[self._runner.model.decoder.layers[layer].pool_layer]

    def _inputs(self, chunk: _Chunk, layer: int) -> tuple[Any, ...]:
        runner = self._runner
        return chunk.described, chunk.token_ids, chunk.choices, runner.state.tables.pages, runner.pool_layers[layer]

    def _keys_from(self, first: int, layer: int, known: dict[int, Any]) -> list[Any]:
        """A layer's keys of this chunk, and of those into which its images may reach. `known` has them by chunk."""
        programs, chunks = self._programs, self._chunks
        program = programs[Key("chunk_keys", layer=programs.kinds[layer])]
        reach = range(first, first + programs.chunks_seen)
        for index in [index for index in known if index < first]:
            del known[index]
        for index in reach:
            if index not in known and index < len(chunks) and chunks[index].lasts is not None:
                state = chunks[index].x, self._expert_ios[index]
                known[index] = program(
                    programs.chunk_weights[layer], programs.handle, *state, *self._inputs(chunks[index], layer)
                )
        return [known.get(index, known[first]) for index in reach]  # The stand-in for a missing chunk is masked.

    def _read_out(self, index: int) -> None:
        sequence, start, end = self.segments[index]
        if sequence in self.ends:
            result = self._head(index, 0, PAGE_TOKENS, None)
            if sequence.request.readout == "score":
                targets = sequence.request.prompt[start + 1 :][:PAGE_TOKENS]
                result = self._programs[Key("score")](result, np.pad(targets, (0, PAGE_TOKENS - len(targets))))
            rows = sequence.readout[start:end]
            rows[:] = np.asarray(result)[: len(rows)]

    def _head(self, index: int, offset: int, size: int, donated: jax.Array | None) -> jax.Array:
        programs, (chunk, place) = self._programs, self._places[index]
        arguments = self._chunks[chunk].x, np.int32(place * PAGE_TOKENS + offset), donated
        return programs[Key("head", size)](programs.outer_weights, programs.handle, *arguments)
