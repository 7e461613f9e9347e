"""Lets the host follow a loop on the device without the loop allocating anything. See `engine.state`."""

import collections

import jax
import jax.numpy as jnp

from jax_moe_offload.engine.state import STEPS_AHEAD
from jax_moe_offload.native import is_gpu

_copy = jax.jit(lambda array, _donated: jnp.copy(array), donate_argnums=1, keep_unused=True)


class Readback:
    """Keeps copies of an array that the next step will overwrite, in a few buffers that it reuses in turn."""

    def __init__(self, like: jax.Array) -> None:
        # Through `_copy`, so that it has compiled before a caller's loop begins.
        self._free = collections.deque(_copy(like, jnp.copy(like)) for _ in range(STEPS_AHEAD + 1))
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._gpu = any(map(is_gpu, like.devices()))

    def __len__(self) -> int:
        return len(self._in_flight)

    def take(self, array: jax.Array) -> None:
        self._in_flight.append(copy := _copy(array, self._free.popleft()))
        if self._gpu:  # See `Runner.verify`.
            copy.copy_to_host_async()

    def oldest(self) -> jax.Array:
        """It may not be ready yet, and is valid until the next `take`."""
        self._free.append(copy := self._in_flight.popleft())
        return copy
