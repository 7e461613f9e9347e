"""Copies a snapshot from RAM into a row of the state.

It copies by address, as for a page. Through XLA, each of a snapshot's dozens of arrays would cost as much as a program.
"""

import collections
from typing import Any

import jax
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertPool


def restore_row(pool: ExpertPool, states: Any, row: int, snapshot: Any) -> None:
    """Overwrites one row of `states` in place, behind JAX's back, so nothing but the engine may refer to them."""
    arrays, saved = map(jax.tree.leaves, jax.block_until_ready((states, snapshot)))  # A step writes whole arrays.
    is_pageable = any(isinstance(own, np.ndarray) for own in saved)  # It came from the prefix folder.
    direction = core.Direction.to_device if is_pageable else core.Direction.on_device
    for arena, device in zip(pool.arenas, pool.devices, strict=True):
        by_size = collections.defaultdict(list)
        for array, own in zip(arrays, saved, strict=True):
            by_size[own.nbytes].append((_address(array, device) + row * own.nbytes, _address(own, device)))
        for size, pairs in by_size.items():
            arena.copy(pairs, size, direction, (arrays, saved))


def _address(array: jax.Array | np.ndarray, device: jax.Device) -> int:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return next(part.data for part in array.addressable_shards if part.device == device).unsafe_buffer_pointer()
