"""Reads one prompt, a layer at a time, so that other requests can have turns in between.

A prompt is cut into spans, and a span into chunks. Each layer's mixer takes the chunks in order, and then its MLP takes
the whole span in one call. So an expert without a slot crosses PCIe once for the span.
"""

import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jax_moe_offload.engine.layout import HEAD_TOKENS, Chunk, Layout, prefill_size
from jax_moe_offload.engine.prefix_cache import SHORTEST_PREFIX, Match
from jax_moe_offload.engine.programs import Key, Programs, sampling_keys
from jax_moe_offload.engine.runner import Runner
from jax_moe_offload.engine.sampler import RESULT_COLUMNS
from jax_moe_offload.engine.sequence import ProgressEvent, Request, Sequence
from jax_moe_offload.native import is_gpu

TURN_SECONDS = 0.02  # after which no further layer is begun
MOST_SNAPSHOTS = 4  # of one span: three of `snapshot_points`, and its end


def snapshot_points(request: Request, match: Match, layout: Layout) -> set[int]:
    """The lengths of the prompt at which its row is saved, besides the ends of its spans."""
    if not layout.snapshots or not request.reuse or request.readout:
        return set()
    points = [len(request.prompt) - 1] if request.resume_points is None else list(request.resume_points)
    # Two prompts have begun alike, and a third may well. Only at a chunk's end, since a new cut would let the other
    # prompt change how this one rounds.
    points.append(match.common - (match.common - match.tokens) % layout.chunk)
    first = max(match.tokens + 1, SHORTEST_PREFIX)
    unread = [point for point in dict.fromkeys(points) if first <= point <= len(request.prompt)]
    return set(unread[: MOST_SNAPSHOTS - 1])


def keys_for(request: Request, match: Match, programs: Programs) -> list[Key]:
    """The programs that a request takes if it runs alone."""
    layout = programs.layout
    spans = layout.spans(match.tokens, len(request.prompt), snapshot_points(request, match, layout))
    keys = programs.prefill_keys(
        {chunk.size for span in spans for chunk in span}, {_size(span) for span in spans}, request.routing
    )
    if request.readout:
        return [*keys, Key("head", HEAD_TOKENS), *[Key("score")] * (request.readout == "score")]
    keys += [
        Key("head", 1),
        Key("set_batch"),
        *sampling_keys(request, 1),
        *[Key("is_finite")] * (len(spans) > 1),
    ]
    return [Key("decode", 1, routing=request.routing)] * (request.max_new_tokens > 1) + keys


class Prefill:
    """Call `advance` until `done`. Then the first token is in flight or, for a readout, `readout` is full."""

    def __init__(self, runner: Runner, sequence: Sequence, match: Match) -> None:
        self._runner, self._programs, self._sequence, self._request = (
            runner,
            runner.programs,
            sequence,
            sequence.request,
        )
        length, decoder = len(sequence.request.prompt), runner.model.decoder
        self._layers = len(decoder.layers)
        self._points = snapshot_points(sequence.request, match, runner.layout)
        self._spans = runner.layout.spans(match.tokens, length, self._points)
        if runner.layout.snapshots and sequence.request.uses_prefix_cache:
            self._points |= {_end(span) for span in self._spans[:-1]}
        shapes = {"logits": (length, decoder.vocabulary), "score": (length - 1, RESULT_COLUMNS), None: (0,)}
        kind = sequence.request.readout
        self.readout = np.empty(shapes[kind], np.int32 if kind == "score" else np.float32)
        self.finite = True  # NaN spreads to earlier tokens of its chunk, so a span that has any must not be reused.
        self._layer = 0  # the next one of the first span; after the last come the blocks of a readout
        # These belong to the span under way.
        self._x: jax.Array
        self._token_ids: jax.Array
        self._choices: jax.Array
        self._count: jax.Array
        self._chunks: list[jax.Array]
        self._routed_ids: list[jax.Array] = []  # of each sparse layer so far, if the request wants them
        self._snapshots: dict[int, list[Any]]

    @property
    def done(self) -> bool:
        return not self._spans

    def progress(self) -> ProgressEvent | None:
        """In tokens. A prompt of one chunk is over too soon to need it."""
        sequence = self._sequence
        total, done = len(self._request.prompt) - sequence.cached_tokens, sequence.prefilled - sequence.cached_tokens
        if self._spans:
            done += _tokens(self._spans[0]) * min(self._layer, self._layers) // self._layers
        return ProgressEvent("Reading the prompt", done, total) if total > self._runner.layout.chunk else None

    def advance(self) -> None:
        """Takes a turn: some layers of a span, or some blocks of its readout."""
        span, deadline = self._spans[0], time.perf_counter() + TURN_SECONDS
        blocks = -(-_tokens(span) // HEAD_TOKENS) if self._request.readout else 0
        if self._layer == 0:
            self._start_span(span)
        while self._layer < self._layers + blocks:
            if self._layer < self._layers:
                self._run_layer(span, self._layer)
            else:
                self._read_out(span, (self._layer - self._layers) * HEAD_TOKENS)
            self._layer += 1
            if time.perf_counter() > deadline:
                break
        if self._layer == self._layers + blocks:
            self._finish_span(self._spans.pop(0))
        else:
            self._x.block_until_ready()

    def _start_span(self, span: list[Chunk]) -> None:
        runner, start, tokens = self._runner, span[0].start, _tokens(span)
        token_ids = np.zeros(runner.layout.buffer_tokens, np.int32)
        token_ids[:tokens] = self._request.prompt[start : start + tokens]
        chunks = [np.array([self._sequence.row, c.start - start, c.start, c.tokens], np.int32) for c in span]
        self._chunks, self._count, self._token_ids = runner.model.pool.replicate((chunks, np.int32(tokens), token_ids))
        self._x = self._programs[Key("embed")](self._programs.ends(), self._programs.handle, self._token_ids)
        self._choices = runner.span_choices(self._sequence, start, _size(span))
        self._snapshots = {point: [] for point in sorted(self._points) if start < point <= _end(span)}

    def _run_layer(self, span: list[Chunk], layer: int) -> None:
        runner, programs, state = self._runner, self._programs, self._runner.state
        weights, handle = programs.half(layer, "mixer"), programs.handle
        for chunk, described in zip(span, self._chunks, strict=True):
            if weights:
                self._x, state.cache[layer] = programs[Key("attend", chunk.size, programs.mixer_kinds[layer])](
                    weights, handle, self._x, state.cache[layer], state.tables.pages, self._token_ids, described
                )
            if (end := chunk.start + chunk.tokens) in self._snapshots:
                self._snapshots[end].append(runner.read_row(layer, self._sequence.row))
        if weights := programs.half(layer, "mlp"):
            key = Key("feed_forward", _size(span), programs.mlp_kinds[layer], self._request.routing)
            self._x, ids = programs[key](
                weights, handle, self._x, self._choices, self._count, runner.pool_layers[layer]
            )
            self._routed_ids += ids
        if not is_gpu(runner.model.pool.device):  # On a GPU, the expert call waits for the work before it.
            self._x.block_until_ready()

    def _read_out(self, span: list[Chunk], offset: int) -> None:
        start = span[0].start + offset
        result = self._head(HEAD_TOKENS, offset, None)
        if self._request.readout == "score":
            targets = self._request.prompt[start + 1 :][:HEAD_TOKENS]
            result = self._programs[Key("score")](result, np.pad(targets, (0, HEAD_TOKENS - len(targets))))
        block = self.readout[start : min(start + HEAD_TOKENS, _end(span))]
        block[:] = np.asarray(result)[: len(block)]

    def _finish_span(self, span: list[Chunk]) -> None:
        if self._routed_ids:
            self._sequence.routing.append(np.stack(jax.device_get(self._routed_ids), axis=2)[0, : _tokens(span)])
            self._routed_ids = []
        if self.done and not self._request.readout:
            logits = self._runner.state.logits
            logits[1] = self._head(1, _tokens(span) - 1, logits[1])
            self._runner.choose([self._sequence])
        elif not self._request.readout:
            self.finite = bool(self._programs[Key("is_finite")](self._x, self._count))
        self._sequence.prefilled, self._layer = _end(span), 0
        self._sequence.snapshots |= self._snapshots
        del self._x, self._choices, self._snapshots

    def _head(self, size: int, offset: int, donated: jax.Array | None) -> jax.Array:
        programs = self._programs
        return programs[Key("head", size)](programs.ends(), programs.handle, self._x, np.int32(offset), donated)


def _tokens(span: Iterable[Chunk]) -> int:
    return sum(chunk.tokens for chunk in span)


def _size(span: list[Chunk]) -> int:
    return prefill_size(_tokens(span))


def _end(span: list[Chunk]) -> int:
    return span[-1].start + span[-1].tokens
