"""One step of the engine: drop what was cancelled, admit what fits, run a turn, and hand out the results."""

import numpy as np

from jax_moe_offload.engine.layout import GROWTH_TOKENS
from jax_moe_offload.engine.prefill import Prefill, keys_for
from jax_moe_offload.engine.prefix_cache import SHORTEST_PREFIX, Match, PrefixCache
from jax_moe_offload.engine.programs import Programs
from jax_moe_offload.engine.runner import Runner
from jax_moe_offload.engine.sampler import NO_TOKEN, own_logprobs
from jax_moe_offload.engine.scheduler import Scheduler
from jax_moe_offload.engine.sequence import Event, Finished, Logprobs, ProgressEvent, Sequence, Token
from jax_moe_offload.engine.state import STEPS_AHEAD
from jax_moe_offload.native.lifetime import is_ready
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.pool.stepper import Stepper


class Loop:
    """It is not thread-safe. If `step` raises, the device's state is lost: call `abort`, and make a new one."""

    def __init__(self, programs: Programs, stepper: Stepper) -> None:
        model, layout = programs.model, programs.layout
        self.scheduler = Scheduler(layout.rows, PrefixCache(layout.pages, PAGE_TOKENS, layout.snapshots))
        self.runner = Runner(programs)
        self._model, self._layout, self._programs, self._stepper = model, layout, programs, stepper
        self._prefills: dict[Sequence, Prefill] = {}
        self._endings: list[tuple[Sequence, Event]] = []

    def step(self) -> None:
        scheduler = self.scheduler
        for abandoned in [sequence for sequence in scheduler.sequences() if sequence.abandoned]:
            self._finish(abandoned, Finished())
        while (admission := scheduler.admit()) is not None:
            self._start(*admission)

        started = self._programs.clock()
        if (sequence := scheduler.next_prefill()) is not None:
            self._prefill(sequence)
        else:
            self._decode()
        scheduler.charge(self._programs.clock() - started, decode=sequence is None)

        if not scheduler.sequences():  # So that a caller finds the pool's counters complete.
            self._collect(0)
            self._stepper.rest()
        while self._endings:
            sequence, event = self._endings.pop()
            sequence.events.put(event)

    def abort(self, error: BaseException) -> None:
        for sequence in (*self.scheduler.sequences(), *(sequence for sequence, _ in self._endings)):
            sequence.events.put(error)

    def _start(self, sequence: Sequence, match: Match) -> None:
        request = sequence.request
        self._grow(sequence, len(request.prompt))
        keys = keys_for(request, match, self._programs)
        self._programs.compile(keys, lambda *fields: sequence.events.put(ProgressEvent(*fields)))
        self.runner.start(sequence, match)
        self._prefills[sequence] = Prefill(self.runner, sequence, match)

    def _prefill(self, sequence: Sequence) -> None:
        self._collect(0)
        prefill, before = self._prefills[sequence], sequence.prefilled
        with self._stepper.token():
            prefill.advance()
        if (event := prefill.progress()) is not None:
            sequence.events.put(event)
        if not prefill.finite:
            self._finish(sequence, self._not_finite())
        elif not prefill.done:
            if sequence.prefilled > before:  # A client that gives up and tries again goes on from this span.
                self.scheduler.publish(sequence)
        elif sequence.request.readout is None:
            self._collect(0)
        elif sequence.request.readout == "score" and np.isnan(own_logprobs(prefill.readout)).any():
            self._finish(sequence, self._not_finite())
        else:
            self._finish(sequence, Finished(readout=prefill.readout))

    def _decode(self) -> None:
        sequences = self.scheduler.decodable()
        for first in range(0, len(sequences), DECODE_ROWS):
            batch = [sequence for sequence in sequences[first : first + DECODE_ROWS] if not sequence.done]
            for sequence in batch:
                if sequence.next_position % GROWTH_TOKENS == 0:
                    self._grow(sequence, sequence.next_position)
                    self.runner.set_table(sequence, sequence.next_position)
            if batch:
                with self._stepper.token():
                    self.runner.decode(batch)
                    self._wait(STEPS_AHEAD)
                self._collect(STEPS_AHEAD)
        # Beside a prompt, a turn must be over before its time is counted.
        if self.scheduler.prefilling:
            self._collect(0)
        elif not sequences:
            self._collect(len(self.runner.in_flight) - 1)

    def _grow(self, sequence: Sequence, position: int) -> None:
        """Takes the pages up to the next position at which the row's table is renewed."""
        end = position - position % GROWTH_TOKENS + GROWTH_TOKENS
        self.scheduler.cache.grow(sequence.lease, min(end, sequence.request.positions))

    def _wait(self, ahead: int) -> None:
        if len(self.runner.in_flight) > ahead:
            self.runner.in_flight[0].result.block_until_ready()

    def _collect(self, ahead: int) -> None:
        """Hands out the tokens of all steps but the last `ahead`."""
        in_flight = self.runner.in_flight
        while len(in_flight) > max(ahead, 0):
            if not is_ready(in_flight[0].result):
                with self._stepper.token():
                    self._wait(0)
            self._model.pool.check()  # No token is given out from a failed pool.
            in_flight[0].record_routing()
            for sequence, token, logprobs in in_flight.popleft().read():
                if not sequence.done:
                    self._accept(sequence, token, logprobs)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        if token == NO_TOKEN:
            return self._finish(sequence, self._not_finite())
        if self._prefills.pop(sequence, None) is not None:
            self.scheduler.start_decoding(sequence)
        request, text = sequence.request, sequence.text
        if request.constraint is not None:
            try:
                request.constraint.accept(token)
            except ValueError as error:
                return self._finish(sequence, error.with_traceback(None))
        sequence.token_ids.append(token)
        is_stop_id = token in request.stop_ids
        piece = text.add(token) if text and not is_stop_id else ""
        sequence.events.put(Token(token, piece, logprobs, self._programs.clock() - sequence.submitted))
        stopped = is_stop_id or (request.constraint is not None and request.constraint.complete)
        if stopped or (text and text.stop_string) or len(sequence.token_ids) == request.max_new_tokens:
            # A stop id freezes the row. Otherwise any step that is still in flight has moved it past the answer.
            if is_stop_id or sequence.dispatched == len(sequence.token_ids):
                self._snapshot_end(sequence)
            rest = text.finish() if text else ""
            self._finish(sequence, Finished(stopped or bool(text and text.stop_string), rest))

    def _snapshot_end(self, sequence: Sequence) -> None:
        length = len(sequence.request.prompt) + len(sequence.token_ids) - 1
        if self._layout.snapshots and sequence.request.uses_prefix_cache and length >= SHORTEST_PREFIX:
            layers = range(len(self._model.decoder.layers))
            sequence.snapshots[length] = [self.runner.read_row(layer, sequence.row) for layer in layers]

    def _finish(self, sequence: Sequence, ending: Event) -> None:
        self._prefills.pop(sequence, None)
        self.scheduler.finish(sequence, reusable=isinstance(ending, Finished))
        self._endings.append((sequence, ending))

    def _not_finite(self) -> FloatingPointError:
        dtype = self._model.dtype
        fix = "load it with dtype='bfloat16'" if dtype == np.float16 else "check its weights"
        return FloatingPointError(f"the model's logits hold NaN or infinity in {dtype}; {fix}")
