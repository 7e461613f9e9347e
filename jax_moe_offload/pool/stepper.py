"""Calls `pool.step()` beside a decode loop."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Self

from jax_moe_offload.native import is_gpu
from jax_moe_offload.pool.pool import POLL_SECONDS, ExpertPool

# With every expert resident a step only empties the routing log, which holds over 100 ms of a model's calls. To step
# more often would take the GIL from the loop, whose dispatch then bounds a quick model.
_QUIET_SECONDS = 0.01


class Stepper:
    """Steps the pool in a thread of its own on a GPU, which one thread for both dispatch and swaps would starve.

    Without a GPU it steps in the caller's thread, since the cores are better left to the model.
    """

    def __init__(self, pool: ExpertPool) -> None:
        self._pool = pool
        self._reads_disk = pool.options.host == "disk" and pool.plan.on_disk > 0
        self._wanted = threading.Event()
        self._stepping = threading.Lock()
        self._closing = False
        self._failure: Exception | None = None
        self._thread = (
            threading.Thread(target=self._run, name="moe-stepper", daemon=True) if is_gpu(pool.device) else None
        )

    @contextlib.contextmanager
    def token(self, wakes: bool = True) -> Iterator[None]:
        """Goes around a step's dispatch and the wait for a result. Raises if a call or the policy has failed.

        A caller that dispatches many short programs should not wake the thread, which would take the GIL after each.
        It wakes anyway if experts are on disk, since RAM can keep what a prompt reads only while the pool steps.
        """
        self._raise_failure()
        try:
            if wakes or self._reads_disk:
                self._wanted.set()
            yield
        finally:
            self._wanted.clear()  # The loop does not wait for the thread, which ends its last step alone.
            self._pool.check()  # If XLA reports the failure too, the pool names its cause.
        if self._thread is None:
            self._pool.step()

    def rest(self) -> None:
        """After the last token: lets the pool count every call and finish its swaps."""
        with self._stepping:
            self._raise_failure()
            self._pool.wait()

    def __enter__(self) -> Self:
        if self._thread is not None:
            self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closing = True
        self._wanted.set()
        if self._thread is not None:
            self._thread.join()
        if kind is None:
            self._raise_failure()

    def _run(self) -> None:
        while self._wanted.wait() and not self._closing:
            pause = POLL_SECONDS
            with self._stepping:
                try:
                    if self._failure is None and self._wanted.is_set():
                        self._pool.step()
                        pause = _QUIET_SECONDS if self._pool.holds_all else POLL_SECONDS
                except Exception as error:
                    self._failure = error
            time.sleep(pause)

    def _raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
