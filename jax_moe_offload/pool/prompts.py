"""Tells a pool which spans of prompts are being read, so that their calls need not wait, and uploads can run ahead.

A call's layer is an operand on the device, which the host could read only by waiting. So each open span has arrays of
its own for the layers' numbers, and the native code knows the span and the layer by the operand's address.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jax_moe_offload.errors import PoolError
from jax_moe_offload.pool.arena import Piece
from jax_moe_offload.pool.shard import Shard


class LayerOperands:
    """Each layer's number on the pool's devices. Nobody may donate them."""

    def __init__(self, layers: int, replicate: Callable[[Any], Any]) -> None:
        self.arrays: list[jax.Array] = jax.block_until_ready(replicate([np.int32(layer) for layer in range(layers)]))
        self.addresses: dict[jax.Device, list[int]] = {}
        for array in self.arrays:
            for part in array.addressable_shards:
                self.addresses.setdefault(part.device, []).append(part.data.unsafe_buffer_pointer())


class Prompts:
    def __init__(self, lock: contextlib.AbstractContextManager[Any]) -> None:
        """`lock` guards the shards' arenas."""
        self._lock = lock
        self._idle: list[LayerOperands] = []

    @contextlib.contextmanager
    def reading(
        self, shards: Iterable[Shard], layers: int, replicate: Callable[[Any], Any], room_bytes: int
    ) -> Iterator[list[jax.Array]]:
        with contextlib.ExitStack() as undo:
            with self._lock:
                operands = self._idle.pop() if self._idle else LayerOperands(layers, replicate)
                undo.callback(self._idle.append, operands)
                for shard in shards:
                    room = shard.arena.allocate(_room_pieces(shard, room_bytes), shard.arena.plan.piece_bytes)
                    extents = [(piece.address, shard.arena.plan.piece_bytes) for piece in room]
                    prompt = shard.loader.owner.pool.begin_prompt(
                        operands.addresses[shard.spec.options.device], extents
                    )
                    undo.callback(self._end, shard, prompt, room)
            yield operands.arrays

    def _end(self, shard: Shard, prompt: int, room: list[Piece]) -> None:
        # A failed pool keeps the room until it is closed, since a copy may still run. Its next check names the cause.
        with contextlib.suppress(PoolError):
            shard.loader.owner.pool.end_prompt(prompt)
            if room:
                with self._lock:
                    shard.arena.free(room)


def _room_pieces(shard: Shard, room_bytes: int) -> int:
    options, arena = shard.spec.options, shard.arena
    uploads = options.misses == "upload" or (options.misses == "auto" and shard.binding.gpu)
    if not uploads or all(own.slots >= own.experts for own in arena.classes):
        return 0
    return room_bytes // arena.plan.piece_bytes
