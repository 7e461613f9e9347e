"""Carries a request's events from the model's blocking streams to the event loop."""

import asyncio
import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax_moe_offload.generation import ArgumentsDelta, ContentDelta, ReasoningDelta
from jax_moe_offload.server.exchange import Choice, Event, LogprobsDelta


class Relay:
    """Threads read the choices into one queue, and wake the event loop only if that is waiting for an event.

    The engine needs the GIL for every step. So a token costs its reader one append, and the writer takes all that has
    gathered as one event for each run of text.
    """

    def __init__(
        self,
        choices: Sequence[Choice],
        threads: concurrent.futures.Executor,
        at_once: int,
        streams: bool,
        logprobs: bool,
    ) -> None:
        """A choice starts at its first read, so the engine has no more than `at_once` of them."""
        self._choices, self._streams, self._logprobs = choices, streams, logprobs
        self._loop = asyncio.get_running_loop()
        self._events: collections.deque[tuple[int, Event]] = collections.deque()
        self._changed, self._wants_event = asyncio.Event(), False
        self.results: list[Any] = [None] * len(choices)
        self._unread = iter(range(len(choices)))  # The threads share it.
        self._readers = [self._loop.run_in_executor(threads, self._read_in_turn) for _ in range(at_once)]
        self.made = asyncio.gather(*self._readers)  # Done once every choice has its result, or one has failed.
        self.made.add_done_callback(lambda _: self._changed.set())

    async def wait(self, seconds: float, *, for_event: bool = False) -> None:
        """Returns after `seconds`, or once `made` is done, or with `for_event` once there is an event."""
        self._changed.clear()
        self._wants_event = for_event  # Before the look at the queue, so that no event falls between the two.
        if not self.made.done() and not (for_event and self._events):
            timer = self._loop.call_later(seconds, self._changed.set)
            await self._changed.wait()
            timer.cancel()
        self._wants_event = False

    @property
    def backlog(self) -> int:
        return len(self._events)

    def take(self, most: int) -> list[tuple[int, Event]]:
        """The oldest events, each with the index of its choice."""
        events = [self._events.popleft() for _ in range(min(most, self.backlog))]
        events.sort(key=lambda pair: pair[0])
        return [pair for _, run in itertools.groupby(events, _run_key) for pair in _joined(list(run))]

    def close(self) -> None:
        """Cancels whatever is still running or waiting, which frees its thread after the engine's next step."""
        for choice in self._choices:
            choice.close()

    def after_threads(self, then: Callable[[], object]) -> None:
        """Calls `then` once no thread reads a choice any more."""
        if self.made.done() and self.made.exception() is None:
            then()
        else:
            asyncio.gather(self.made, *self._readers, return_exceptions=True).add_done_callback(lambda _: then())

    def _read_in_turn(self) -> None:
        for index in self._unread:
            self.results[index] = self._read(index)

    def _read(self, index: int) -> Any:
        choice, reported = self._choices[index], 0
        if not self._streams:
            return choice.result()
        for event in itertools.chain(choice, [None]):  # The last tokens may show no text.
            if event is not None:
                self._events.append((index, event))
            if self._logprobs and (new := (choice.logprobs or ())[reported:]):
                self._events.append((index, LogprobsDelta(new)))
                reported += len(new)
            if self._wants_event:
                self._wants_event = False
                self._loop.call_soon_threadsafe(self._changed.set)
        return choice.result()


def _run_key(pair: tuple[int, Event]) -> tuple[int, type, int]:
    index, event = pair
    return index, type(event), event.index if isinstance(event, ArgumentsDelta) else 0


def _joined(run: list[tuple[int, Any]]) -> list[tuple[int, Event]]:
    index, first = run[0]
    if not isinstance(first, ContentDelta | ReasoningDelta | ArgumentsDelta):
        return run
    text = "".join(event.text for _, event in run)
    return [(index, ArgumentsDelta(first.index, text) if isinstance(first, ArgumentsDelta) else type(first)(text))]
