"""Lets the host follow a loop on the device without the loop allocating anything.

XLA patches a CUDA graph whenever one of its buffers has moved, which takes longer than the step itself. A fresh output
always moves, and it displaces the step's scratch too. So a step updates all that it touches in place.
"""

import collections

import jax
import jax.numpy as jnp

STEPS_AHEAD = 2

_copy = jax.jit(lambda array, _spent: jnp.copy(array), donate_argnums=1, keep_unused=True)


class Snapshots:
    """Copies of an array that each step is donated. They take turns in a few buffers."""

    def __init__(self, like: jax.Array) -> None:
        # Through `_copy`, so that it has compiled before a caller's loop begins.
        self._spent = collections.deque(_copy(like, jnp.copy(like)) for _ in range(STEPS_AHEAD + 1))
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def __len__(self) -> int:
        return len(self._in_flight)

    def take(self, array: jax.Array) -> None:
        self._in_flight.append(snapshot := _copy(array, self._spent.popleft()))
        snapshot.copy_to_host_async()

    def oldest(self) -> jax.Array:
        """It may not be ready yet, and is valid until the next `take`."""
        self._spent.append(snapshot := self._in_flight.popleft())
        return snapshot
