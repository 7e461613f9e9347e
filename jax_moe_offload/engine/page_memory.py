"""The engine's part of the arenas: the pages of the KV cache, and the scratch of the prompts under way."""

from collections.abc import Collection, Sequence

import jax
import numpy as np

from jax_moe_offload.engine.runner import Runner
from jax_moe_offload.native import core


class PageMemory:
    """The `Device` of a `Residence`. On a mesh every device has all the pages, each at addresses of its own."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._layout, self._pool = runner, runner.layout, runner.model.pool
        self._arenas = self._pool.arenas
        self._numbers: frozenset[int] = frozenset()
        # The address of each page, as each device's directory has it.
        self._told: list[dict[int, int]] = [{} for _ in self._arenas]
        self.scratch = 0
        self._pool.rearrange((), 0)

    @property
    def most_pages(self) -> int:
        """How many pages fit on the device beside the least scratch in which a prompt can be read."""
        return self.pages_beside(self._layout.least_scratch)

    @property
    def most_idle_pages(self) -> int:
        """How many idle pages stay on the device: all, or only one piece's if more could take slots from experts."""
        plans = [arena.plan for arena in self._arenas]
        return self._layout.pages if all(plan.fewest == plan.classes for plan in plans) else plans[0].pages_in_piece

    def pages_beside(self, scratch: int) -> int:
        return min(arena.plan.pages_beside(scratch) for arena in self._arenas)

    def place(self, numbers: Collection[int]) -> None:
        if (numbers := frozenset(numbers)) != self._numbers:
            if any(arena.plan.page_pieces(len(numbers)) < arena.page_pieces for arena in self._arenas):
                self._runner.drain()  # Pages are about to move, and a step past the end of an answer may still run.
            self._numbers = numbers
            self._pool.rearrange(numbers)
            if not all(
                arena.pages.items() <= told.items() for arena, told in zip(self._arenas, self._told, strict=True)
            ):
                self._told = [
                    dict(enumerate(arena.homes()[: self._layout.pages])) | arena.pages for arena in self._arenas
                ]
                self._runner.set_addresses(self._addresses())

    def read(self, numbers: Sequence[int]) -> list[np.ndarray]:
        copies, arena = [np.empty(self._layout.page_bytes, np.uint8) for _ in numbers], self._arenas[0]
        if copies:
            self._runner.drain()
            pairs = [(c.ctypes.data, arena.pages[n]) for n, c in zip(numbers, copies, strict=True)]
            arena.copy(pairs, self._layout.page_bytes, core.Direction.to_host, copies)
        return copies

    def write(self, numbers: Sequence[int], copies: Sequence[np.ndarray]) -> None:
        if copies:
            self._runner.drain()
        for arena in self._arenas:
            pairs = [(arena.pages[n], c.ctypes.data) for n, c in zip(numbers, copies, strict=True)]
            arena.copy(pairs, self._layout.page_bytes, core.Direction.to_device, copies)

    def best_span(self, tokens: int) -> int:
        """The size of span with which so many tokens move the fewest bytes over PCIe.

        Each span uploads the experts that have no slot, and a larger one takes more slots for its scratch.
        """
        layout, arena = self._layout, self._arenas[0]
        if tokens <= layout.chunk:
            return layout.chunk
        sizes = [size for size in layout.span_sizes if size < 2 * tokens]
        most = max(self.scratch, self._pool.most_scratch())

        def missing_bytes(scratch: int) -> int:
            classes = arena.plan.classes_beside(len(self._numbers), max(scratch, self.scratch))
            return sum((own.experts - own.slots) * own.slot_bytes for own in classes)

        fitting = [size for size in sizes if size == layout.chunk or layout.scratch_for(size) <= most]
        return min(fitting[::-1], key=lambda size: (-(-tokens // size) + 1) * missing_bytes(layout.scratch_for(size)))

    def lend(self, scratch: int) -> None:
        """Leaves XLA so many bytes of scratch from now on. The experts get the rest."""
        if scratch <= self._layout.idle_scratch:
            scratch = 0
        if scratch != self.scratch:
            if scratch < self.scratch:
                self._runner.drain()
            self.scratch = scratch
            self._pool.rearrange(scratch=scratch)

    def close(self) -> None:
        self._runner.drain()
        self._pool.rearrange((), 0)

    def _addresses(self) -> jax.Array:
        """uint32 [pages, 2]: each page's address. JAX takes it for replicated, though each device has its own."""
        tables = np.zeros((len(self._arenas), self._layout.directory_pages), np.uint64)
        for table, told in zip(tables, self._told, strict=True):
            table[list(told)] = list(told.values())
        words = tables.view(np.uint32).reshape(*tables.shape, 2)
        parts = list(map(jax.device_put, words, self._pool.devices))
        return jax.make_array_from_single_device_arrays(words.shape[1:], self._pool.sharding, parts)
