"""The threads that turn requests into prompts and grammars, shared so that a large request holds no small one up."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from jax_moe_offload.cancellation import Cancelled, supervised

T = TypeVar("T")

_SLICE_SECONDS = 0.05  # of a job's own CPU time
_LONG_JOBS = 2  # that run at once. Templates are rendered in Python, so more would only take the GIL from the engine.


class Preparers:
    """Every job starts at once. One that outlasts a slice takes turns with the other long ones, a slice at a time."""

    def __init__(self, threads: int) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(threads, "moe-preparer")
        self._line = _Line()

    async def run(self, work: Callable[[], T], is_long: bool = False) -> T:
        """If this is cancelled, `work` stops at its next cancellation point, and only then does this end."""
        job = _Job(self._line)
        result = asyncio.get_running_loop().run_in_executor(self._threads, job.run, work, is_long)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            self._line.cancel(job)
            await asyncio.gather(result, return_exceptions=True)
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class _Job:
    def __init__(self, line: "_Line") -> None:
        self.cancelled = False
        self._line, self._slice_end = line, 0.0

    def run(self, work: Callable[[], T], is_long: bool) -> T:
        self._slice_end = -1.0 if is_long else time.thread_time() + _SLICE_SECONDS
        try:
            with supervised(self._supervise):
                self._supervise()
                return work()
        finally:
            self._line.leave(self)

    def _supervise(self) -> None:
        if time.thread_time() > self._slice_end:
            self._line.wait_for_turn(self)
            self._slice_end = time.thread_time() + _SLICE_SECONDS
        if self.cancelled:
            raise Cancelled


class _Line:
    """A queue of the long jobs, whose first `_LONG_JOBS` run. A semaphore is unfair: its releaser would retake it."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()

    def wait_for_turn(self, job: _Job) -> None:
        with self._changed:
            self.leave(job)
            self._jobs.append(job)
            self._changed.wait_for(lambda: job.cancelled or job in self._jobs[:_LONG_JOBS])

    def leave(self, job: _Job) -> None:
        with self._changed:
            if job in self._jobs:
                self._jobs.remove(job)
                self._changed.notify_all()

    def cancel(self, job: _Job) -> None:
        with self._changed:
            job.cancelled = True
            self._changed.notify_all()
