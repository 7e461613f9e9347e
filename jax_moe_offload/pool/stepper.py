"""Steps a pool beside a decode loop."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from jax_moe_offload.native import is_gpu
from jax_moe_offload.pool.pool import POLL_SECONDS, ExpertPool


class Stepper:
    """One thread that both dispatches steps and manages their swaps starves a GPU.

    So on a GPU the pool steps in a thread of its own. Without one, the cores are better left to the model.
    """

    def __init__(self, pool: ExpertPool) -> None:
        self._pool = pool
        self._thread = ThreadPoolExecutor(1, "moe-stepper")
        self._wanted = False
        self._stepping: Future[None] | None = None

    @contextlib.contextmanager
    def token(self) -> Iterator[None]:
        """Goes around a step's dispatch and the wait for a result. Raises if a call or the policy has failed."""
        threaded = is_gpu(self._pool.device)
        try:
            self._wanted = True
            if threaded and (self._stepping is None or self._stepping.done()):
                self._raise_failure()
                self._stepping = self._thread.submit(self._step_while_wanted)
            yield
        finally:
            self._wanted = False  # The loop does not wait for the thread, which ends its last step alone.
            self._pool.check()  # If XLA reports the failure too, the pool names its cause.
        if not threaded:
            self._pool.step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._wanted = False
        self._thread.shutdown(wait=kind is not GeneratorExit)  # A dropped generator may be collected on any thread.
        if kind is None:
            self._raise_failure()

    def _step_while_wanted(self) -> None:
        while True:
            self._pool.step()
            time.sleep(POLL_SECONDS)
            if not self._wanted:
                return

    def _raise_failure(self) -> None:
        if self._stepping is not None:
            self._stepping.result()
