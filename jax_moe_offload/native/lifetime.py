"""Frees native pools: on request, after garbage collection, and at exit."""

import atexit
import dataclasses
import gc
import os
import queue
import threading
import time
import weakref
from typing import Any

import jax
import jax.extend
import numpy as np

from jax_moe_offload.interrupts import exiting_if_interrupted
from jax_moe_offload.native import core

# How long a collected pool waits for the calls that were dispatched before it was dropped.
GRACE_SECONDS = 30.0

_lock = threading.Lock()
# The arrays that native code reads by address, by pool id. A pool that could not be drained keeps its own for good,
# under its negated id.
_arrays: dict[int, list[jax.Array]] = {}
_claims: dict[int, "RamClaim"] = {}  # of each open pool
_owned: weakref.WeakValueDictionary[int, "Owner"] = weakref.WeakValueDictionary()
_collected: queue.SimpleQueue[int] = queue.SimpleQueue()
_reaper: threading.Thread | None = None


@dataclasses.dataclass
class RamClaim:
    """The bytes of RAM that a pool will take, and how many of them it has written to."""

    planned: int = 0
    filled: int = 0


class Owner:
    """Keeps a native pool open. The `ExpertPool` holds it, and so does every program compiled against that."""

    def __init__(self, pool: core.Pool, claim: RamClaim) -> None:
        global _reaper
        self.pool = pool
        self.arrays: list[jax.Array] = []
        self._listed: set[int] = set()  # the `id` of each dense weight and table among them
        with _lock:
            _arrays[pool.id], _claims[pool.id], _owned[pool.id] = self.arrays, claim, self
            if _reaper is None:
                _reaper = threading.Thread(target=_reap, name="moe-reaper", daemon=True)
                _reaper.start()
        # A finalizer can run on any thread, even inside a call of this pool, so it only queues the work.
        weakref.finalize(self, _collected.put, pool.id).atexit = False

    def list_weight(self, array: jax.Array) -> int:
        """Returns the index by which kernels find a dense weight. Nobody may donate it."""
        self.arrays.append(array)
        self._listed.add(id(array))
        return self.pool.add_weight(array.block_until_ready().unsafe_buffer_pointer())

    def list_table(self, table: Any) -> int | None:
        """The same for an `NgramTable`. None if a GPU cannot reach it."""
        self.arrays.append(table)
        self._listed.add(id(table))
        return self.pool.add_table(table.native)

    def forget_weights(self) -> None:
        """Lets go of the listed weights and tables. No program that has one's index may run again."""
        self.pool.forget_weights()
        self.arrays[:] = [array for array in self.arrays if id(array) not in self._listed]
        self._listed.clear()

    def new_handle(self, device: jax.Device) -> jax.Array:
        """An array whose address names this pool and its runtime; see `Runtime`."""
        handle = jax.device_put(np.zeros(1, np.int32), device).block_until_ready()
        self.arrays.append(handle)
        self.pool.set_handle(handle.unsafe_buffer_pointer())
        return handle

    def await_dispatched(self, seconds: float) -> None:
        _await_dispatched(self.pool.id, seconds)

    def close(self) -> None:
        _close(self.pool.id)


def ram_claims() -> list[RamClaim]:
    with _lock:
        return list(_claims.values())


def close_unreachable() -> None:
    """Closes the pools that nothing refers to, without waiting for the garbage collector or the reaper."""
    gc.collect()
    with _lock:
        dropped = [pool_id for pool_id in _claims if pool_id not in _owned]
    for pool_id in dropped:
        _await_dispatched(pool_id, GRACE_SECONDS)
        _close(pool_id)


def is_ready(array: Any) -> bool:
    """Whether a `jax.Array` has been computed. JAX's stubs lack this method."""
    return array.is_ready()


def _await_dispatched(pool_id: int, seconds: float) -> None:
    """Waits for work that may use a pool. JAX does not say which does, so this waits for all, on every backend."""
    with _lock:
        backends = jax.extend.backend.backends() if pool_id in _arrays else {}
        arrays = [array for backend in backends for array in jax.live_arrays(backend)]
    deadline = time.monotonic() + seconds
    while arrays and time.monotonic() < deadline:
        try:
            if not arrays[-1].is_deleted() and not is_ready(arrays[-1]):
                time.sleep(0.001)
                continue
        except RuntimeError:  # Another thread donated it meanwhile.
            pass
        arrays.pop()


def _close(pool_id: int) -> None:
    with _lock:
        arrays = _arrays.pop(pool_id, None)
        _claims.pop(pool_id, None)
        if arrays is None:
            return
        if core.close_pool(pool_id):
            arrays.clear()
        else:
            _arrays[-pool_id] = arrays


def _reap() -> None:
    while True:
        pool_id = _collected.get()
        _await_dispatched(pool_id, GRACE_SECONDS)
        _close(pool_id)


@atexit.register
@exiting_if_interrupted()
def _close_all() -> None:
    for pool_id in [pool_id for pool_id in list(_arrays) if pool_id > 0]:
        _close(pool_id)
    with _lock:  # The reaper may be in the middle of one.
        pass


def _forget_after_fork() -> None:
    """A child has none of the pools' threads, so it could not close them."""
    global _lock, _reaper
    _lock, _reaper = threading.Lock(), None
    _claims.clear()
    for pool_id in list(_arrays):
        _arrays[-abs(pool_id)] = _arrays.pop(pool_id)


os.register_at_fork(after_in_child=_forget_after_fork)
