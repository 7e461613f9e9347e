"""One step of the engine: drop what was cancelled, admit what fits, run a turn, and hand out the results."""

import collections

import numpy as np

from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.engine.image_encoder import EncodingError
from jax_moe_offload.engine.layout import GROWTH_TOKENS
from jax_moe_offload.engine.page_memory import PageMemory
from jax_moe_offload.engine.prefix_cache import Match, PrefixCache
from jax_moe_offload.engine.prefix_folder import PrefixFolder
from jax_moe_offload.engine.programs import Programs
from jax_moe_offload.engine.reader import Reader, keys_for
from jax_moe_offload.engine.residence import Residence
from jax_moe_offload.engine.runner import Outcome, Runner
from jax_moe_offload.engine.sampler import NO_TOKEN, own_logprobs
from jax_moe_offload.engine.saved_prefixes import SavedPrefixes
from jax_moe_offload.engine.scheduler import Scheduler
from jax_moe_offload.engine.sequence import Event, Finished, Logprobs, ProgressEvent, Request, Sequence, Token
from jax_moe_offload.engine.state import STEPS_AHEAD
from jax_moe_offload.native.lifetime import is_ready
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.pool.stepper import Stepper

_WRITE_BACK_BYTES = 16 << 20  # of idle pages copied to RAM in one turn, which a new request may have to wait for


class Loop:
    """It is not thread-safe. If `step` raises, the device's state is lost: call `abort`, and make a new one."""

    def __init__(
        self, programs: Programs, stepper: Stepper, folder: PrefixFolder | None = None, drafter: Drafter | None = None
    ) -> None:
        model, layout = programs.model, programs.layout
        self.runner, self._drafter = Runner(programs), drafter or Drafter(programs)
        self._memory = memory = PageMemory(self.runner)
        self.residence = Residence(memory, memory.most_pages, layout.pages_in_ram, memory.most_idle_pages)
        cache = PrefixCache(self.residence, PAGE_TOKENS, layout.snapshots)
        self.scheduler = Scheduler(layout.rows, cache, GROWTH_TOKENS, layout.span)
        self._reader = Reader(self.runner, memory, self.scheduler)
        self.has_chores = False
        self._saved = None if folder is None else SavedPrefixes(folder, cache, memory, programs)
        self._model, self._layout, self._programs, self._stepper = model, layout, programs, stepper
        # Finished answers to prefill while idle, so that the next turn finds them in the prefix cache.
        self._answers: collections.deque[Request] = collections.deque(maxlen=layout.rows)
        self._rereading: Sequence | None = None
        self._collected = 0.0  # when the last step's result was read
        self._endings: list[tuple[Sequence, Event]] = []

    def add(self, sequence: Sequence) -> None:
        """Queues a request. It cancels the idle prefill of an earlier answer, unless this prompt begins with that."""
        if (own := self._rereading) is not None:
            own.cancelled |= not np.array_equal(sequence.request.keys[: len(own.request.keys)], own.request.keys)
        self.scheduler.add(sequence)

    def counts(self) -> tuple[int, int]:
        """`Scheduler.counts`, without the idle prefill of an earlier answer."""
        running, waiting = self.scheduler.counts()
        if (own := self._rereading) is None or own.done:
            return running, waiting
        return (max(running - 1, 0), waiting) if own.row >= 0 else (running, max(waiting - 1, 0))

    def step(self) -> None:
        scheduler = self.scheduler
        for abandoned in [sequence for sequence in scheduler.sequences() if sequence.abandoned]:
            self._finish(abandoned, Finished())
        while (resumed := scheduler.resume()) is not None:
            self.runner.set_table(resumed, resumed.next_position)
        while (admission := scheduler.admit()) is not None:
            self._start(*admission)
        self._reader.return_scratch()

        started = self._programs.clock()
        if reads := scheduler.is_prefills_turn:
            self._prefill()
        else:
            self._decode()
        scheduler.charge(self._programs.clock() - started, decode=not reads)

        if not scheduler.sequences():  # So that a caller finds the pool's counters complete.
            self._collect(0)
            self._reader.return_scratch()
            self._stepper.rest()
        while self._endings:
            sequence, event = self._endings.pop()
            sequence.events.put(event)

    def do_chores(self) -> None:
        """A short turn while idle: prefills an answer, copies idle pages to RAM, or saves a prefix to its folder."""
        if self._answers:
            self._rereading = Sequence(self._answers.pop(), submitted=self._programs.clock())
            return self.scheduler.add(self._rereading)
        pages = max(1, _WRITE_BACK_BYTES // self._layout.page_bytes)
        self.has_chores = self.residence.write_back(pages) or (self._saved is not None and self._saved.save_one_file())

    def close(self, saves: bool = False) -> None:
        """Gives the pages back to the experts. If it `saves`, the folder first gets the prefixes that it lacks."""
        while saves and self._saved is not None and self._saved.save_one_file():
            pass
        for sequence in self.scheduler.prefilling:
            self._reader.drop(sequence)
        self._memory.close()

    def abort(self, error: BaseException) -> None:
        for sequence in (*self.scheduler.sequences(), *(sequence for sequence, _ in self._endings)):
            sequence.events.put(error)

    def _start(self, sequence: Sequence, match: Match) -> None:
        request = sequence.request
        if self._saved is not None and request.uses_prefix_cache and not request.readout:
            match = self._saved.restore(request.keys, match, sequence.lease)
            sequence.cached_tokens = sequence.prefilled = match.tokens
        keys = keys_for(request, self._programs)
        self._programs.compile(keys, lambda *fields: sequence.events.put(ProgressEvent(*fields)))
        self._reader.start(sequence, match)

    def _prefill(self) -> None:
        self._collect(0)
        try:
            span = self._reader.take_turn(self._stepper)
        except EncodingError as error:  # The client gets a new error, since this one's frames hold device arrays.
            return self._finish(error.sequence, RuntimeError(str(error)))
        if span is None:
            return
        with self._stepper.token(wakes=False):
            finite = {sequence: span.is_finite(sequence) for sequence in span.ends}
        for sequence, is_finite in finite.items():
            request = sequence.request
            if request.readout == "score":
                is_finite &= not np.isnan(own_logprobs(sequence.readout[: sequence.prefilled])).any()
            if not is_finite and request.readout != "logits":
                self._finish(sequence, self._not_finite())
                continue
            self.scheduler.publish(sequence)  # A client that gives up and tries again goes on from here.
            if not sequence.unread and request.max_new_tokens:
                self.scheduler.start_decoding(sequence)
                span.choose_first_token(sequence)
                self._collect(STEPS_AHEAD)
            elif not sequence.unread:
                self._finish(sequence, Finished(readout=sequence.readout))
        self._collect(0)

    def _decode(self) -> None:
        scheduler = self.scheduler
        for sequence in scheduler.decodable():
            if sequence.next_position == sequence.table_end and sequence.lease.pinned and scheduler.grow(sequence):
                self.runner.set_table(sequence, sequence.next_position)
        sequences = scheduler.decodable()
        for first in range(0, len(sequences), DECODE_ROWS):
            batch = [sequence for sequence in sequences[first : first + DECODE_ROWS] if not sequence.done]
            if batch:
                self._dispatch(batch)
                self._collect(STEPS_AHEAD)
        # While a prompt is being read, the scheduler needs this turn's true time, so the steps must finish first.
        if self.scheduler.prefilling:
            self._collect(0)
        elif not sequences:
            self._collect(len(self.runner.in_flight) - 1)

    def _dispatch(self, sequences: list[Sequence]) -> None:
        """Dispatches one decode step.

        A grammar's mask needs the tokens in flight, and the model does not. So the model is dispatched first, and runs
        while those tokens arrive and the mask is made.
        """
        runner, lineup = self.runner, self._drafter.lineup(sequences)
        with self._stepper.token():
            started = self._programs.clock()
            self._drafter.draft(runner, lineup)
            routing = runner.decode(lineup)
            if any(sequence.awaits_token for sequence in sequences):
                runner.in_flight[-1].result.block_until_ready()
                self._collect(0)
            runner.verify(lineup, routing, started)
            self._wait(STEPS_AHEAD)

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
            step = in_flight.popleft()
            outcomes, last, self._collected = step.read(), self._collected, self._programs.clock()
            if step.started is not None:
                self._drafter.observe(step.lineup, outcomes, self._collected - max(step.started, last))
            for outcome, drafts in zip(outcomes, step.lineup.drafts, strict=True):
                if not outcome.sequence.done:
                    self._take(outcome, drafts)

    def _take(self, outcome: Outcome, drafts: int) -> None:
        """Hands out a sequence's tokens of one step, for which `drafts` were dispatched."""
        sequence = outcome.sequence
        sequence.dispatched -= 1 + drafts - len(outcome.tokens)
        sequence.drafted_tokens += outcome.drafted
        if outcome.routing is not None:
            sequence.routing.append(outcome.routing)
        for index, (token, logprobs) in enumerate(outcome.tokens):
            if not sequence.done:
                sequence.accepted_tokens += index > 0
                self._accept(sequence, token, logprobs)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        if token == NO_TOKEN:
            return self._finish(sequence, self._not_finite())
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
            rest = text.finish() if text else ""
            self._finish(sequence, Finished(stopped or bool(text and text.stop_string), rest))

    def _finish(self, sequence: Sequence, ending: Event) -> None:
        request = sequence.request
        self._reader.drop(sequence)
        self.scheduler.finish(sequence)
        self._endings.append((sequence, ending))
        self.has_chores = True
        if self._saved is not None and request.uses_prefix_cache:
            self._saved.save_later(request.keys)
        if request.has_next_turn and request.uses_prefix_cache and isinstance(ending, Finished):
            tokens = np.concatenate([request.prompt, np.array(sequence.token_ids[:-1], np.int32)])
            if (length := len(tokens) - len(tokens) % PAGE_TOKENS) > len(request.prompt):
                self._answers.append(Request(tokens[:length], 0, resume_points=(length,), images=request.images))

    def _not_finite(self) -> FloatingPointError:
        dtype = self._model.dtype
        fix = "load it with dtype='bfloat16'" if dtype == np.float16 else "check its weights"
        return FloatingPointError(f"the model's logits hold NaN or infinity in {dtype}; {fix}")
