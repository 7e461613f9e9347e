"""Carries a pool's failure to the other processes of its mesh, through the key-value store of `jax.distributed`."""

import atexit
import contextlib
import json
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from jax._src import distributed

from jax_moe_offload.errors import PoolError
from jax_moe_offload.native.lifetime import Owner

_BEAT_SECONDS = 0.1
_NEWS_SECONDS = 1.0  # how long a failure may take to reach the other processes


class Peers:
    """Each process posts a beat, and its failure if it has one. It fails its own pools on another's failure or silence.

    A thread does this, since the main one may be inside a collective that a dead process will never join.
    """

    def __init__(self, group_id: int, process: int, timeout: float, holder: object) -> None:
        """It ends with `close`, or once `holder` and the pools that it watches have all been collected."""
        self._client: Any = distributed.global_state.client
        self._folder, self._process, self._timeout = f"jax_moe_offload/{-group_id}/", process, timeout
        self._holder: Callable[[], object] = weakref.ref(holder)
        self._owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._beats = 0
        self._heard: dict[str, tuple[str, float]] = {}  # each process's last post, and when it came
        self._own_failure: str | None = None
        self.started = False
        self.failure: str | None = None  # another process's
        self._thread = threading.Thread(target=self._run, name="moe-peers", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def watch(self, owners: list[Owner]) -> None:
        """Watches these pools, in the place of any earlier ones."""
        with self._lock:
            self._owners = weakref.WeakSet(owners)

    def await_failure(self, silence: bool = False) -> None:
        """Waits briefly for news of a failure, since a step's NaN or error arrives before its cause.

        With `silence`, it waits long enough to notice a process that has died.
        """
        deadline = time.monotonic() + _NEWS_SECONDS + silence * self._timeout
        while not (self.failure or self._own_failure) and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 4)

    def exchange(self) -> None:
        """Posts and listens now. A process that has found its own failure may exit before the next beat."""
        with self._lock:
            if not self._closing.is_set():
                self._exchange(closed=False)

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            if not self._closing.is_set():
                self._closing.set()
                self._exchange(closed=True)

    def _run(self) -> None:
        while not self._closing.wait(_BEAT_SECONDS):
            if self._holder() is None and not self._owners:
                return self.close()
            self.exchange()

    def _exchange(self, closed: bool) -> None:
        if self.failure is None and self._own_failure is None:
            self._own_failure = self._find_own_failure(closed)
        self._beats += 1
        post = json.dumps({"beat": self._beats, "failure": self._own_failure, "closed": closed})
        try:
            self._client.key_value_set(f"{self._folder}{self._process}", post, allow_overwrite=True)
            posts = self._client.key_value_dir_get(self._folder)
        except RuntimeError as error:
            return self._fail(f"the coordinator of jax.distributed cannot be reached: {error}")
        for key, post in posts:
            if (process := key.rpartition("/")[2]) != str(self._process):
                self._hear(process, post)

    def _find_own_failure(self, closed: bool) -> str | None:
        try:
            for owner in self._owners:
                owner.pool.check()
        except PoolError as error:
            return str(error).removeprefix("the pool failed: ")
        return "its pool was closed before it started" if closed and not self.started else None

    def _hear(self, process: str, post: str) -> None:
        now, fields = time.monotonic(), json.loads(post)
        if self._heard.get(process, ("", 0))[0] != post:
            self._heard[process] = post, now
        if fields["failure"]:
            self._fail(f"in process {process}, {fields['failure']}")
        elif not fields["closed"] and now - self._heard[process][1] > self._timeout:
            self._fail(f"process {process} has been silent for {self._timeout:g} s")

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for owner in self._owners:
            with contextlib.suppress(PoolError):  # It has been closed.
                owner.pool.fail(self.failure)
