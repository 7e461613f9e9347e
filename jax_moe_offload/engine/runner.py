"""Holds the state on the device, and dispatches the programs that set up rows and decode. It waits only for results."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_offload.engine.constraint import mask_bytes
from jax_moe_offload.engine.draft_programs import without_drafts
from jax_moe_offload.engine.entries import ABSENT
from jax_moe_offload.engine.image_chunks import ImageChunks
from jax_moe_offload.engine.images import rope_shift
from jax_moe_offload.engine.layout import GROWTH_TOKENS, decode_size
from jax_moe_offload.engine.parcel import pack
from jax_moe_offload.engine.prefix_cache import Match
from jax_moe_offload.engine.programs import Key, Programs, table_key
from jax_moe_offload.engine.sampler import NO_TOKEN, RowSampling, read_report
from jax_moe_offload.engine.sequence import Logprobs, Sequence
from jax_moe_offload.engine.snapshots import restore_row
from jax_moe_offload.engine.state import CHOICE_TOKENS, Cursor, RowTable, State, choices_shape
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.ops.route import OWN_CHOICE


class Lineup(NamedTuple):
    """The sequences of a step, with the most drafts that each has."""

    sequences: list[Sequence]
    drafts: list[int]
    by_layer: list[bool]  # Its drafts come from the draft layer.

    @property
    def size(self) -> int:
        return decode_size(len(self.sequences) + sum(self.drafts))

    def entries(self) -> Iterator[tuple[Sequence, slice]]:
        bounds = itertools.pairwise(itertools.accumulate((1 + count for count in self.drafts), initial=0))
        return zip(self.sequences, itertools.starmap(slice, bounds), strict=True)

    @property
    def from_layer(self) -> list[tuple[int, int]]:
        """The row of each sequence whose drafts come from the draft layer, and their count."""
        return [(sequence.row, count) for sequence, count, by_layer in zip(*self, strict=True) if by_layer]

    def batch(self) -> list[tuple[int, ...]]:
        """Four columns. The first two are each entry's row (-1 for padding) and offset, and the others `from_layer`."""
        own = zip(self.sequences, self.drafts, strict=True)
        entries = [(sequence.row, offset) for sequence, count in own for offset in range(1 + count)]
        entries += [(-1, 0)] * (DECODE_ROWS - len(entries))
        return [entry + other for entry, other in itertools.zip_longest(entries, self.from_layer, fillvalue=(-1, 0))]


class Outcome(NamedTuple):
    """What a step gave one sequence."""

    sequence: Sequence
    tokens: list[tuple[int, Logprobs | None]]  # All but the last were accepted drafts. A stopped row has none.
    drafted: int
    routing: np.ndarray | None  # [tokens, layers, top_k]: the experts of the entries that gave them


class Step(NamedTuple):
    """A step that has been dispatched. Its result may not be ready yet."""

    lineup: Lineup
    result: jax.Array
    routing: jax.Array | None  # [size, layers, top_k]
    started: float | None  # by the programs' clock, if it ran the model

    def read(self) -> list[Outcome]:
        rows, outcomes = np.array(self.result), []  # A view would keep the buffer from being donated.
        all_tokens, ids = rows[:, 0].tolist(), None if self.routing is None else np.array(self.routing)
        for sequence, entries in self.lineup.entries():
            top, own = sequence.request.sampling.logprobs, all_tokens[entries]
            kept = ((token, row) for token, row in zip(own, rows[entries], strict=True) if token >= NO_TOKEN)
            tokens = [(token, None if top is None else read_report(row, top)) for token, row in kept]
            routing = ids[entries][: len(tokens)] if ids is not None and sequence.request.routing else None
            outcomes.append(Outcome(sequence, tokens, len(own[1:]) - own[1:].count(ABSENT), routing))
        return outcomes


class Runner:
    def __init__(self, programs: Programs) -> None:
        self.model, self.layout, self.programs = programs.model, programs.layout, programs
        self.state: State = programs[Key("allocate")]()
        self.in_flight: collections.deque[Step] = collections.deque()
        # These numbers stay on the device, since a transfer at every layer would slow a short prompt.
        layers = [0, *(layer.pool_layer for layer in self.model.decoder.layers), 0]
        numbers = list(itertools.pairwise(layers)), list(range(self.layout.chunk // PAGE_TOKENS))
        self.pool_layers, self._places = self.model.pool.replicate(jax.tree.map(np.int32, numbers))
        self._batch: list[tuple[int, ...]] = []
        self._guesses: tuple[bytes, jax.Array | None] = b"", None
        self._own_choices = self._chunk_choices([])
        self.images = ImageChunks(programs)

    def start(self, sequence: Sequence, match: Match) -> None:
        """Sets up a row. Without a snapshot its layers' state stays, since a prompt's first segment ignores that."""
        programs, state, row = self.programs, self.state, np.int32(sequence.row)
        request, vocabulary = sequence.request, self.model.decoder.vocabulary
        cursor, own = Cursor.of(request, vocabulary), RowSampling.of(request, vocabulary)
        parcel = pack((row, (cursor._replace(counts=None), own._replace(bias=None))))
        cursors, settings = programs[Key("start_row")]((state.cursors, state.settings), parcel)
        if request.sampling.logit_bias:
            settings = settings._replace(bias=programs[Key("set_bias")](settings.bias, pack((row, own.bias))))
        self.state = state._replace(cursors=cursors, settings=settings)
        if match.snapshot is not None:
            restore_row(self.model.pool, [layer.rows for layer in state.cache], sequence.row, match.snapshot)
        self.set_table(sequence, len(request.prompt))

    def set_addresses(self, pages: jax.Array) -> None:
        """Tells the device where each page lies."""
        cache = self.state.cache
        paged = self.programs[Key("set_addresses")]([layer.paged for layer in cache], pages)
        cache[:] = [layer._replace(paged=own) for layer, own in zip(cache, paged, strict=True)]

    def set_table(self, sequence: Sequence, position: int) -> None:
        """Tells the device the sequence's pages, and its choices in the `GROWTH_TOKENS` around `position`."""
        pages = np.zeros(self.layout.table_pages, np.int32)
        pages[: len(sequence.lease.pages)] = np.array([page.number for page in sequence.lease.pages], np.int32)
        sequence.table_end = position - position % GROWTH_TOKENS + GROWTH_TOKENS
        table, key = RowTable(pages, None), table_key(sequence.request)
        if key.routing:
            start = max(sequence.table_end - CHOICE_TOKENS, 0)
            table = RowTable(
                pages, np.roll(self._choices(sequence.request.choices, start, CHOICE_TOKENS), start, axis=0)
            )
        if self.state.tables.rope_shift is not None:
            table = table._replace(rope_shift=np.int32(rope_shift(sequence.request.images)))
        tables = self.programs[key](self.state.tables, pack((np.int32(sequence.row), table)))
        self.state = self.state._replace(tables=tables)

    def _choices(self, forced: np.ndarray | None, start: int, tokens: int) -> np.ndarray:
        choices = np.full(choices_shape(self.model.decoder, tokens).shape, OWN_CHOICE, np.int32)
        if forced is not None:
            given = forced[start : start + tokens]
            choices[: len(given)] = np.maximum(given.astype(np.int32), -1)
        return choices

    def chunk_choices(self, segments: list[tuple[np.ndarray | None, int]]) -> jax.Array:
        """A chunk's choices, from each segment's forced ones and its start. Chunks that force none share one array."""
        return self._own_choices if all(forced is None for forced, _ in segments) else self._chunk_choices(segments)

    def _chunk_choices(self, segments: list[tuple[np.ndarray | None, int]]) -> jax.Array:
        padded = segments + [(None, 0)] * (len(self._places) - len(segments))
        return self.model.pool.replicate(np.stack([self._choices(*own, PAGE_TOKENS) for own in padded]))

    def guess(self, guesses: list[np.ndarray]) -> None:
        """Dispatches the program that takes drafts from the lookups' guesses, which are sent only when they change."""
        padded = np.full((DECODE_ROWS, len(guesses[0])), -1, np.int32)
        padded[: len(guesses)] = guesses
        if padded.tobytes() != self._guesses[0]:
            self._guesses = padded.tobytes(), self.model.pool.replicate(padded)
        cursors = self.state.cursors
        drafts = self.programs[Key("guess")](cursors.drafts, cursors.token, cursors.position, self._guesses[1])
        self.state = self.state._replace(cursors=cursors._replace(drafts=drafts))

    def draft(self, lineup: Lineup) -> None:
        """Dispatches the passes of the draft layer."""
        if not (counts := [count for _, count in lineup.from_layer]):
            return
        self._set_batch(lineup)
        program, state = self.programs[Key("draft", decode_size(len(counts)))], self.state
        drafts, by_row = state.cursors.drafts, (without_drafts(state.cursors), state.settings, state.tables.pages)
        for _ in range(max(counts)):
            state.cache[-1], drafts = program(self.programs.handle, state.cache[-1], drafts, state.batch, *by_row)
        self.state = state._replace(cursors=state.cursors._replace(drafts=drafts))

    def decode(self, lineup: Lineup) -> jax.Array | None:
        """Dispatches the model, for `verify` to follow. Returns the routed ids, if a request wants them."""
        self._set_batch(lineup)
        size, state = lineup.size, self.state
        key = Key("decode", size, routing=any(sequence.request.routing for sequence in lineup.sequences))
        state.cache[:], state.logits[size], *routing = self.programs[key](
            self.programs.handle, state.cache, state.logits[size], state.batch, state.cursors.for_model(), state.tables
        )
        return routing[0] if routing else None

    def choose(self, sequences: list[Sequence]) -> None:
        """Dispatches the choice of the first token, from the logits that prefill has left."""
        self.verify(Lineup(sequences, [0] * len(sequences), [False] * len(sequences)))

    def verify(self, lineup: Lineup, routing: jax.Array | None = None, started: float | None = None) -> None:
        """Dispatches the sampling of a step's tokens, which also accepts or rejects its drafts."""
        self._set_batch(lineup)
        size, state, sequences = lineup.size, self.state, lineup.sequences
        arguments = state.cursors, state.results.pop(0), state.batch, self._masked(lineup, state.logits[size])
        if all(sequence.request.sampling.is_argmax for sequence in sequences):
            cursors, result = self.programs[Key("argmax", size)](*arguments)
        else:
            cursors, result = self.programs[Key("sample", size)](*arguments, state.settings)
        if any(sequence.request.sampling.logprobs is not None for sequence in sequences):
            result = self.programs[Key("report", size)](result, state.logits[size])
        if self.programs.binding.gpu:  # On a CPU, jax 0.11 would keep a view, and the buffer could not be donated.
            result.copy_to_host_async()
        state.results.append(result)
        self.state = state._replace(cursors=cursors)
        self.in_flight.append(Step(lineup, result, routing, started))
        for sequence, drafts in zip(sequences, lineup.drafts, strict=True):
            sequence.dispatched += 1 + drafts

    def _masked(self, lineup: Lineup, logits: jax.Array) -> jax.Array:
        """The logits under the grammars' masks. It is a copy, since log-probabilities come from the unmasked ones."""
        if all(sequence.request.constraint is None for sequence in lineup.sequences):
            return logits
        bits = np.full((len(logits), mask_bytes(self.model.decoder.vocabulary)), 0xFF, np.uint8)
        drafts = np.array(self.state.cursors.drafts).tolist() if any(lineup.drafts) else None
        for sequence, entries in lineup.entries():
            if sequence.request.constraint is not None and not sequence.done:
                own = bits[entries]
                masks = sequence.request.constraint.masks(drafts[sequence.row][: len(own) - 1] if drafts else [])
                own[: len(masks)] = masks
        return self.programs[Key("mask", len(logits))](logits, bits)

    def read_segment(self, first: int, states: list[Any], place: int) -> list[Any]:
        """Starts to copy a snapshot's part of some layers to RAM, from their states after a chunk's segments.

        The layers are one, or a stretch.
        """
        if not jax.tree.leaves(states):
            return states
        alike = self.programs.kinds[first] if len(states) == 1 else self.programs.stretches[first].start
        return self.programs[Key("read_segment", len(states), alike)](states, self._places[place])

    def drain(self) -> None:
        jax.block_until_ready(self.state)

    def _set_batch(self, lineup: Lineup) -> None:
        if (batch := lineup.batch()) != self._batch:
            on_device = self.programs[Key("set_batch")](self.state.batch, np.array(batch, np.int32))
            self.state, self._batch = self.state._replace(batch=on_device), batch
