"""The thread that owns a model's device, and the way into it from any other.

Clients touch only queues and flags. So Ctrl-C cannot leave a lock held, or interrupt a change to the pool.
"""

import atexit
import collections
import contextlib
import os
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jax_moe_offload.engine.layout import Layout
from jax_moe_offload.engine.loop import Loop
from jax_moe_offload.engine.prefix_folder import PrefixFolder
from jax_moe_offload.engine.programs import Key, Programs, step_keys
from jax_moe_offload.engine.reader import keys_for, rehearsal
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Event, Finished, ProgressEvent, Request, Sequence, Token
from jax_moe_offload.errors import PoolError
from jax_moe_offload.interrupts import exiting_if_interrupted
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.pool.stepper import Stepper

_CLOSED = "this model is closed; load it again"
_LOOK_SECONDS = 0.5  # how often a waiting client checks that the engine is still alive
# The engine waits so long before it compiles in the background, so that a client's next request finds it free.
_IDLE_SECONDS = 1.0


class Activity(NamedTuple):
    running: int  # requests whose prompt is being read, or whose answer is being written
    waiting: int  # for a row, or for pages of the KV cache


class _Compilation(NamedTuple):
    keys: list[Key]
    events: queue.SimpleQueue[Event]


class Engine:
    """The clients' handle on the engine's thread, which ends with `close` or once nothing refers to this object."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        progress: Progress,
        programs: Programs | None = None,
        folder: PrefixFolder | None = None,
    ) -> None:
        self._pool, self._progress = model.pool, progress
        self._worker = _Worker(programs or Programs(model, layout), folder)
        self._worker.start()
        weakref.finalize(self, self._worker.stop).atexit = False

    @property
    def model(self) -> Model:
        return self._open_programs().model

    def warm_up(self, wait: bool = True) -> None:
        """Compiles every program. Without `wait`, only those of a lone plain request, and the rest while idle."""
        programs = self._programs()
        prompt = np.zeros(programs.layout.span, np.int32)
        plain = (key for heat in (0, 1) for key in keys_for(Request(prompt, 2, Sampling(heat)), programs))
        self._compile(programs.every_key() if wait else plain)
        if (sequence := rehearsal(self._programs())) is not None:
            self.submit(sequence)
            while not isinstance(self.next_event(sequence.events), Finished):
                pass
        if rest := programs.missing(programs.every_key()):
            self._worker.for_later.extend(reversed(rest))
            self._worker.inbox.put(None)  # wakes it

    def prepare(self, request: Request) -> None:
        """Compiles the programs that the request needs if it runs alone and finds no cached prefix."""
        self._compile(keys_for(request, self._programs()))

    def prepare_batch(self, request: Request, sequences: int) -> None:
        """Compiles the decode steps that so many requests like this one may share."""
        sizes = [size for size in self._programs().layout.decode_sizes if size < 2 * sequences]
        self._compile(key for size in sizes for key in step_keys([request], size))

    def submit(self, sequence: Sequence) -> None:
        """Queues the sequence. To cancel it, set `sequence.cancelled`."""
        if any(array.is_deleted() for array in jax.tree.leaves(self.model.weights)):  # Kernels read them by address.
            raise ValueError(
                "the model's weights have been donated or deleted through llm.module(); call llm.update(module) first"
            )
        sequence.submitted = self._programs().clock()
        self._worker.inbox.put(sequence)

    def activity(self) -> Activity:
        loop = self._worker.loop
        running, waiting = (0, 0) if loop is None else loop.counts()
        return Activity(running, waiting + self._worker.inbox.qsize() * (not self._worker.stopping))

    def pages_in_ram(self) -> int:
        loop = self._worker.loop
        return 0 if loop is None else loop.residence.in_ram

    def next_event(self, events: queue.SimpleQueue[Event]) -> Token | Finished:
        """Waits for a token or the end, or raises the request's error. It reports progress in the caller's thread."""
        while True:
            try:
                event = events.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                event = None
            self._programs()
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, ProgressEvent):
                self._progress(*event)
            elif event is not None:
                return event

    def close(self, reason: str = _CLOSED) -> None:
        """Ends every request with this error, and frees the weights and the cache. It leaves the pool open."""
        self._worker.stop_reason = reason
        self._worker.stop_and_wait()

    def replaced(self, model: Model, reason: str) -> "Engine":
        """Closes this engine, and returns one for other weights. It takes over the programs, but no prefix."""
        programs = self._open_programs()
        self.close(reason)
        if not programs.can_serve(model):
            return Engine(model, programs.layout, self._progress)
        programs.serve(model)
        return Engine(model, programs.layout, self._progress, programs)

    def _compile(self, keys: Iterable[Key]) -> None:
        if missing := self._programs().missing(keys):
            self._worker.inbox.put(compilation := _Compilation(missing, queue.SimpleQueue()))
            self.next_event(compilation.events)

    def _programs(self) -> Programs:
        """Raises unless requests can be served."""
        if self._pool.mesh is not None and self._pool.mesh.is_multi_process:
            raise ValueError("generation runs in one process, and this mesh spans several; there, use llm.module()")
        return self._open_programs()

    def _open_programs(self) -> Programs:
        programs = self._worker.programs
        if os.getpid() != self._worker.process:
            raise PoolError("a forked process cannot use its parent's model; load one there, or use threads")
        if programs is None or self._worker.stopping:
            raise PoolError(self._worker.stop_reason)
        self._pool.check()
        return programs


class _Worker(threading.Thread):
    def __init__(self, programs: Programs, folder: PrefixFolder | None) -> None:
        super().__init__(name="moe-engine", daemon=True)
        self.inbox: queue.SimpleQueue[Sequence | _Compilation | None] = queue.SimpleQueue()
        self.programs: Programs | None = programs
        self.loop: Loop | None = None  # made for the first request, and again after a failure
        self.for_later: collections.deque[Key] = collections.deque()  # to compile while idle
        self.stopping, self.stop_reason = False, _CLOSED
        self.process, self._folder = os.getpid(), folder
        _workers.add(self)

    def stop(self) -> None:
        self.stopping = True
        self.inbox.put(None)

    def stop_and_wait(self) -> None:
        self.stop()
        if os.getpid() == self.process and threading.current_thread() is not self:
            # Ctrl-C inside `join` or `is_alive` can mark a live thread as ended, so this polls `programs`.
            while self.programs is not None:
                time.sleep(0.001)
            self.join()

    def run(self) -> None:
        assert self.programs is not None
        try:
            with Stepper(self.programs.model.pool) as stepper:
                while not self.stopping:
                    self._turn(self.programs, stepper)
                self._end_loop(PoolError(self.stop_reason), saves=True)
        finally:
            self.programs = self.loop = None

    def _turn(self, programs: Programs, stepper: Stepper) -> None:
        busy = self.loop is not None and (self.loop.has_chores or self.loop.scheduler.sequences())
        message = (self.inbox.get() if not self.inbox.empty() else None) if busy else self._await_message(programs)
        try:
            if isinstance(message, _Compilation):
                programs.compile(message.keys, lambda *fields: self._report(message, ProgressEvent(*fields)))
                message.events.put(Finished())
            elif message is not None:
                self.loop = self.loop or Loop(programs, stepper, self._folder)
                self.loop.add(message)
            elif self.loop is not None and not self.stopping:
                self.loop.step() if self.loop.scheduler.sequences() else self.loop.do_chores()
        except Exception as error:
            # The error's frames would keep the old loop's cache alive beside the new one's.
            traceback.clear_frames(error.__traceback__)
            if message is not None:
                message.events.put(error)
            elif self.loop is not None:
                self._end_loop(error)

    def _await_message(self, programs: Programs) -> Sequence | _Compilation | None:
        """Waits for a message. Meanwhile it compiles `for_later` one by one, so a request waits for one at most."""
        seconds = _IDLE_SECONDS
        while self.for_later:
            with contextlib.suppress(queue.Empty):
                return self.inbox.get(timeout=seconds)
            with contextlib.suppress(Exception):  # The first request that needs the program will meet the error.
                programs.compile([self.for_later.popleft()], lambda *_: None)
            seconds = 0
        return self.inbox.get()

    def _end_loop(self, error: BaseException, saves: bool = False) -> None:
        if (loop := self.loop) is not None:
            self.loop = None
            loop.abort(error)
            with contextlib.suppress(Exception):  # A failed pool is reported by the next request, or when it is closed.
                loop.close(saves)

    def _report(self, compilation: _Compilation, event: ProgressEvent) -> None:
        if self.stopping:
            raise PoolError(self.stop_reason)
        compilation.events.put(event)


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


@atexit.register
@exiting_if_interrupted()
def _stop_all() -> None:
    """This was registered after the pools' own handler, so it runs before they are freed."""
    for worker in list(_workers):
        worker.stop_and_wait()
