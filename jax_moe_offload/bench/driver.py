"""Runs the engine's own loop and programs in the calling thread, so that counters can be read between its steps."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.engine.layout import Layout, decode_size
from jax_moe_offload.engine.loop import Loop
from jax_moe_offload.engine.programs import Key, Programs
from jax_moe_offload.engine.reader import keys_for, rehearsal
from jax_moe_offload.engine.sequence import Request, Sequence, Token
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.pool.stepper import Stepper


class Run(NamedTuple):
    """Requests whose prompts have been read."""

    loop: Loop
    sequences: list[Sequence]
    prompt_seconds: float
    tokens: list[list[Token]]  # each sequence's, once `finish` has run

    def finish(self) -> np.ndarray:
        """Decodes to the end. Returns the seconds of each step of the first request."""
        started = self.loop.runner.programs.clock()
        while self.loop.scheduler.sequences():
            self.loop.step()
        self.tokens.extend(map(_tokens, self.sequences))
        return np.diff([started - self.sequences[0].submitted, *(token.seconds for token in self.tokens[0][1:])])


class Driver:
    def __init__(self, model: Model, layout: Layout) -> None:
        self.programs = Programs(model, layout)

    def compile(self, batches: Iterable[list[Request]], progress: Progress) -> None:
        keys = []
        for requests in batches:
            sizes = {decode_size(len(requests[first:][:DECODE_ROWS])) for first in range(0, len(requests), DECODE_ROWS)}
            keys += [
                Key(name, size) for name in ("decode", "argmax") for size in sizes if requests[0].max_new_tokens > 1
            ]
            keys += [key for request in requests for key in keys_for(request, self.programs)]
        self.programs.compile(keys, progress)

    @contextlib.contextmanager
    def start(self, requests: list[Request], in_step: bool = True, drafter: Drafter | None = None) -> Iterator[Run]:
        """With `in_step`, decode waits for the last prompt, so that every step has all the requests.

        By default nothing is drafted, since the answers of random weights repeat themselves.
        """
        with Stepper(self.programs.model.pool) as stepper:
            loop = Loop(self.programs, stepper, drafter=drafter or Drafter(self.programs, most=0))
            sequences = [Sequence(request) for request in requests]
            loop.runner.drain()
            if in_step:
                loop.scheduler.decode_share = 0
            for sequence in sequences:
                sequence.submitted = self.programs.clock()
                loop.scheduler.add(sequence)
            started = time.perf_counter()
            while loop.scheduler.waiting or loop.scheduler.prefilling:
                loop.step()
            yield Run(loop, sequences, time.perf_counter() - started, [])
            loop.close()
            del loop.runner.state  # Callers keep their `Run`, and its rows would stay beside the next one's.

    def in_turn(self, requests: list[Request], drafter: Drafter | None = None) -> Iterator[tuple[Sequence, float, int]]:
        """Runs them on one prefix cache. Yields each one's seconds to its first token, and its pages found in RAM."""
        with self.start([], drafter=drafter) as run:
            loop = run.loop
            for request in requests:
                pages = loop.scheduler.cache.match(request.prompt).pages
                in_ram = sum(page.number is None for page in pages)
                seconds = self._run_alone(loop, sequence := Sequence(request))[0].seconds
                yield sequence, seconds, in_ram

    def decode_in_turn(
        self, batches: list[list[Request]], drafter: Drafter | None
    ) -> Iterator[tuple[list[Sequence], float]]:
        """Each batch's seconds of decode. As in an engine, all use the same buffers, and so the same CUDA graphs."""
        with self.start([], drafter=drafter) as run:
            scheduler = run.loop.scheduler
            for requests in batches:
                for sequence in (sequences := list(map(Sequence, requests))):
                    run.loop.add(sequence)
                while scheduler.waiting or scheduler.prefilling:
                    run.loop.step()
                started = self.programs.clock()
                while scheduler.sequences():
                    run.loop.step()
                yield sequences, max(_tokens(sequence)[-1].seconds for sequence in sequences) - started

    def warm_up(self) -> None:
        """As `LLM.warm_up` does, but with only the programs that a single request takes."""
        if (sequence := rehearsal(self.programs)) is not None:
            with self.start([]) as run:
                self._run_alone(run.loop, sequence)

    def _run_alone(self, loop: Loop, sequence: Sequence) -> list[Token]:
        sequence.submitted = self.programs.clock()
        loop.add(sequence)
        while loop.scheduler.sequences():
            loop.step()
        while loop.has_chores:
            loop.do_chores()
        return _tokens(sequence)

    def step_seconds(self, requests: list[Request]) -> np.ndarray:
        with self.start(requests) as run:
            return run.finish()


def _tokens(sequence: Sequence) -> list[Token]:
    events = [sequence.events.get() for _ in range(sequence.events.qsize())]
    for event in events:
        if isinstance(event, BaseException):
            raise event
    return [event for event in events if isinstance(event, Token)]
