"""Takes GPU memory from XLA's allocator, on a card that other programs may share.

The allocator's `bytes_limit` is a share of the whole card, whatever is free. It gets memory from the driver in regions,
which it never gives back, and no array spans two. With preallocation, the first array takes one region of the whole
limit. Without it, each region is twice the last. A region that the driver refuses is asked for again, 10% smaller. So
on a shared card the allocator can take the last byte, and leave none for cuBLAS, kernels and CUDA graphs.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload import native
from jax_moe_offload.native import core

HEADROOM = 768 << 20  # stays outside the allocator, for the CUDA context to grow into
SLACK = 256 << 20  # for the ends of regions and holes that are too short for a piece of the arena
_MOST_REGIONS = 5  # Without preallocation, only so many regions are large enough to matter.
_BACKOFF = 0.9  # XLA's, for a region that the driver refuses
_STEP = 32 << 20
_SMALL_ARRAYS = 16 << 20  # room for the small arrays that come and go beside a model's state


class DeviceMemory(NamedTuple):
    held: int  # free in the regions that the allocator has
    growth: int  # what it can still take from the driver, leaving the headroom
    crowded: bool = False  # The card runs out before the allocator's limit does.
    regions: int = 0  # how many ends of regions may each be too short for one more piece
    splits: bool = True  # Free memory can be fragmented, so an array needs one contiguous part of it.

    @property
    def free(self) -> int:
        return self.held + self.growth


def device_memory(device: jax.Device) -> DeviceMemory | None:
    """What JAX can still allocate on a GPU. It allocates nothing."""
    if not native.is_gpu(device):
        return None
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:  # XLA_PYTHON_CLIENT_ALLOCATOR=platform asks the driver for each array.
        return DeviceMemory(0, max(0, _driver_free(device) - HEADROOM), splits=False)
    limit, used = stats["bytes_limit"], stats["bytes_in_use"]
    if "pool_bytes" not in stats:  # cuda_async does not say how much of the card it holds.
        return DeviceMemory(limit - used, 0, splits=False)
    taken, room = stats["pool_bytes"], max(0, _driver_free(device) - HEADROOM)
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return DeviceMemory(taken - used, min(limit - taken, room), limit - taken > room, _MOST_REGIONS)
    # A second region is not counted on: newer versions of XLA abort if a preallocating allocator has two with room.
    if taken:
        return DeviceMemory(taken - used, 0, taken < limit - _STEP)
    region = limit
    while region > room:
        region = int(region * _BACKOFF)
    return DeviceMemory(0, region, region < limit)


def allocate(device: jax.Device, count: int, size: int) -> list[jax.Array]:
    """Arrays of `size` bytes each, which lie end to end where the allocator has room for that."""
    with _keeping_headroom(device, count * size + SLACK):
        return _zeros(device, [size] * count)


@contextlib.contextmanager
def reserving(device: jax.Device, state: int, total: int, piece_bytes: int) -> Iterator[None]:
    """For loading a model of `total` bytes. Keeps a place for its `state`, which is allocated last.

    That would otherwise come between the arena's pieces and the free memory, which a prompt needs in one stretch.
    """
    if (memory := device_memory(device)) is None:
        yield
        return
    wanted = total + SLACK + memory.regions * piece_bytes
    with _keeping_headroom(device, wanted) as guarded:
        (place,) = _zeros(device, [state + _SMALL_ARRAYS])
        if guarded and memory.regions:
            _grow(device, wanted - state)
    try:
        yield
    finally:
        place.delete()


def _grow(device: jax.Device, size: int) -> None:
    """Has the allocator take its regions now, until `size` is free in them or the card is full."""
    stats = device.memory_stats()
    target, fillers = stats["bytes_in_use"] + size, []
    while stats["pool_bytes"] < min(target, stats["bytes_limit"] - 2 * _STEP) and _driver_free(device) > 2 * _STEP:
        fillers += _zeros(device, [_STEP])
        stats = device.memory_stats()
    for filler in fillers:
        filler.delete()


@contextlib.contextmanager
def _keeping_headroom(device: jax.Device, size: int) -> Iterator[bool]:
    """Hides the headroom from the allocator, if taking `size` could make it grow into that. Yields whether it did."""
    memory = device_memory(device)
    if memory is None or not memory.crowded or memory.held >= size:
        yield False
        return
    # A little less than is counted, since the driver rounds up.
    with _holding(device, min(HEADROOM, _driver_free(device)) - 4 * _STEP):
        yield True


@contextlib.contextmanager
def _holding(device: jax.Device, size: int) -> Iterator[None]:
    """Holds memory outside the allocator."""
    allocation = core.Allocation(native.backend_for(device), max(size, 1))
    try:
        yield
    finally:
        allocation.free()


def _zeros(device: jax.Device, sizes: Sequence[int]) -> list[jax.Array]:
    """Allocates in a thread of its own, since the caller's may be inside a trace, or a mesh that would shard them."""

    def allocate() -> list[jax.Array]:
        with jax.default_device(device):
            return jax.block_until_ready([_words(size // 4) for size in sizes])

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(allocate).result()


@functools.partial(jax.jit, static_argnums=0)
def _words(count: int) -> jax.Array:
    """Zeros, made under `jit`: outside it the scalar 0 is allocated too, and leaves a hole between two pieces."""
    return jnp.zeros(count, jnp.uint32)


def _driver_free(device: jax.Device) -> int:
    return core.free_device_bytes(native.backend_for(device))
