"""Holds the state on the device, and dispatches the programs that set up rows and decode. It waits only for results."""

import collections
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_offload.engine.constraint import mask_bytes
from jax_moe_offload.engine.layout import GROWTH_TOKENS, decode_size
from jax_moe_offload.engine.prefix_cache import Match
from jax_moe_offload.engine.programs import Key, Programs
from jax_moe_offload.engine.sampler import RowSampling, read_report
from jax_moe_offload.engine.sequence import Logprobs, Sequence
from jax_moe_offload.engine.state import Cursor, State, Table, choices_shape
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.ops.route import OWN_CHOICE


class Step(NamedTuple):
    """One that has been dispatched. Its result may not be ready yet."""

    sequences: list[Sequence]
    result: jax.Array
    routing: jax.Array | None = None  # [size, layers, top_k]: the experts of the tokens that it was fed

    def record_routing(self) -> None:
        if self.routing is not None:
            for sequence, ids in zip(self.sequences, np.array(self.routing), strict=False):
                if sequence.request.routing:
                    sequence.routing.append(ids[None])

    def read(self) -> list[tuple[Sequence, int, Logprobs | None]]:
        rows = np.array(self.result)  # A view would keep the buffer from being donated.
        wanted = [sequence.request.sampling.logprobs for sequence in self.sequences]
        return [
            (sequence, int(row[0]), None if top is None else read_report(row, top))
            for sequence, row, top in zip(self.sequences, rows, wanted, strict=False)
        ]


class Runner:
    def __init__(self, programs: Programs) -> None:
        self.model, self.layout, self.programs = programs.model, programs.layout, programs
        self.state: State = programs[Key("allocate")]()
        self.in_flight: collections.deque[Step] = collections.deque()
        # These numbers stay on the device, since a transfer at every layer would slow a short prompt.
        layers = [0, *(layer.pool_layer for layer in self.model.decoder.layers), 0]
        numbers = list(itertools.pairwise(layers)), list(range(self.layout.chunk // PAGE_TOKENS))
        self.pool_layers, self._places = self.model.pool.replicate(jax.tree.map(np.int32, numbers))
        self._batch: list[int] = []
        self._own_choices = self._chunk_choices([])

    def start(self, sequence: Sequence, match: Match) -> None:
        """Sets up a row. Without a snapshot its layers' state stays, since a prompt's first segment ignores that."""
        programs, state, row = self.programs, self.state, np.int32(sequence.row)
        request, vocabulary = sequence.request, self.model.decoder.vocabulary
        values = Cursor.of(request, vocabulary), RowSampling.of(request, vocabulary)
        cursors, settings = programs[Key("start_row")]((state.cursors, state.settings), row, values)
        self.state = state._replace(cursors=cursors, settings=settings)
        if match.snapshot is not None:
            snapshot = jax.device_put(match.snapshot, programs.handle.sharding.with_memory_kind("device"))
            rows = programs[Key("restore_row")]([layer.rows for layer in state.cache], row, snapshot)
            state.cache[:] = [layer._replace(rows=own) for layer, own in zip(state.cache, rows, strict=True)]
        self.set_table(sequence, len(request.prompt))

    def set_addresses(self, pages: jax.Array) -> None:
        """Tells the device where each page lies."""
        cache = self.state.cache
        paged = self.programs[Key("set_addresses")]([layer.paged for layer in cache], pages)
        cache[:] = [layer._replace(paged=own) for layer, own in zip(cache, paged, strict=True)]

    def set_table(self, sequence: Sequence, position: int) -> None:
        """Tells the device the sequence's pages, and its choices in the `GROWTH_TOKENS` around `position`."""
        pages = np.zeros(self.layout.sequence_pages, np.int32)
        pages[: len(sequence.lease.pages)] = np.array([page.number for page in sequence.lease.pages], np.int32)
        table = Table(
            pages, self._choices(sequence.request.choices, position - position % GROWTH_TOKENS, GROWTH_TOKENS)
        )
        tables = self.programs[Key("set_table")](self.state.tables, np.int32(sequence.row), table)
        self.state = self.state._replace(tables=tables)

    def _choices(self, forced: np.ndarray | None, start: int, tokens: int) -> np.ndarray:
        choices = np.full(choices_shape(self.model.decoder, tokens).shape, OWN_CHOICE, np.int32)
        if forced is not None:
            given = forced[start : start + tokens]
            choices[: len(given)] = np.maximum(given.astype(np.int32), -1)
        return choices

    def chunk_choices(self, segments: list[tuple[np.ndarray | None, int]]) -> jax.Array:
        """From each segment's forced choices and its start. Where routers choose, they are the same every time."""
        return self._own_choices if all(forced is None for forced, _ in segments) else self._chunk_choices(segments)

    def _chunk_choices(self, segments: list[tuple[np.ndarray | None, int]]) -> jax.Array:
        padded = segments + [(None, 0)] * (len(self._places) - len(segments))
        return self.model.pool.replicate(np.stack([self._choices(*own, PAGE_TOKENS) for own in padded]))

    def decode(self, sequences: list[Sequence]) -> None:
        """Dispatches a step for up to `DECODE_ROWS` sequences."""
        self._set_batch(sequences)
        size, state = decode_size(len(sequences)), self.state
        key = Key("decode", size, routing=any(sequence.request.routing for sequence in sequences))
        state.cache[:], state.logits[size], *routing = self.programs[key](
            self.programs.handle, state.cache, state.logits[size], state.batch, *state.cursors[:3], *state.tables
        )
        self.choose(sequences, *routing)

    def choose(self, sequences: list[Sequence], routing: jax.Array | None = None) -> None:
        """Dispatches the choice of these sequences' tokens, from the logits of their size of step."""
        self._set_batch(sequences)
        size, state = decode_size(len(sequences)), self.state
        arguments = state.cursors, state.results.pop(0), state.batch, self._masked(sequences, state.logits[size])
        if all(sequence.request.sampling.is_argmax for sequence in sequences):
            cursors, result = self.programs[Key("argmax", size)](*arguments)
        else:
            cursors, result = self.programs[Key("sample", size)](*arguments, state.settings)
        if any(sequence.request.sampling.logprobs is not None for sequence in sequences):
            result = self.programs[Key("report", size)](result, state.logits[size])
        result.copy_to_host_async()
        state.results.append(result)
        self.state = state._replace(cursors=cursors)
        self.in_flight.append(Step(sequences, result, routing))
        for sequence in sequences:
            sequence.dispatched += 1

    def _masked(self, sequences: list[Sequence], logits: jax.Array) -> jax.Array:
        """The device works on the logits while the masks are made. The logits are kept, for their log-probabilities."""
        if all(sequence.request.constraint is None for sequence in sequences):
            return logits
        bits = np.full((len(logits), mask_bytes(self.model.decoder.vocabulary)), 0xFF, np.uint8)
        for row, sequence in zip(bits, sequences, strict=False):
            if sequence.request.constraint is not None:
                row[:] = sequence.request.constraint.mask()
        return self.programs[Key("mask", len(logits))](logits, bits)

    def read_segment(self, layer: int, states: Any, place: int) -> Any:
        """Starts to copy one layer's part of a snapshot to RAM, from the states after a chunk's segments."""
        if states is None:
            return None
        return self.programs[Key("read_segment", layer=self.programs.kinds[layer])](states, self._places[place])

    def drain(self) -> None:
        jax.block_until_ready(self.state)

    def _set_batch(self, sequences: list[Sequence]) -> None:
        if (rows := [sequence.row for sequence in sequences]) != self._batch:
            padded = np.array(rows + [-1] * (DECODE_ROWS - len(rows)), np.int32)
            self.state = self.state._replace(batch=self.programs[Key("set_batch")](self.state.batch, padded))
            self._batch = rows
