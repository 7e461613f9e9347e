"""One device's memory for experts and the KV cache, in pieces of one size. Each piece has one use at a time.

The pieces are a stack, in the order of their allocation: the cache's first, and then those with slots. A prompt's
scratch comes from XLA's allocator, which gets it back by freeing the last pieces. Those lie next to its free memory.
"""

import dataclasses
import itertools
import sys
from collections.abc import Collection, Sequence
from typing import Any

import jax

from jax_moe_offload import native
from jax_moe_offload.native import core
from jax_moe_offload.native.lifetime import Owner
from jax_moe_offload.pool import device_memory
from jax_moe_offload.pool.pieces import ArenaPlan, Classes


@dataclasses.dataclass(eq=False)
class Piece:
    memory: Any  # a `jax.Array` on a GPU, and a `core.Allocation` without one
    address: int
    size_class: int | None = None  # None unless it has slots


class Arena:
    """Allocates one device's pieces, and divides them between slots, pages and XLA. It is not thread-safe.

    Attributes:
        pages: the address of each page of the KV cache, by its number.
        scratch: the bytes that the engine wants left free for XLA now.
        loans: the same for each open `ExpertPool.lending`. They take turns with the engine, so only the largest counts.
    """

    def __init__(self, owner: Owner, device: jax.Device) -> None:
        self.plan: ArenaPlan
        self.classes: Classes = ()
        self.pieces: list[Piece] = []
        self.page_pieces = 0
        self.pages: dict[int, int] = {}
        self.scratch = 0
        self.loans: list[int] = []
        self.staging_bytes = 0
        self._owner, self._pool, self._device = owner, owner.pool, device
        self._memory: device_memory.DeviceMemory | None = None
        # The most that the allocator could give the arena, as measured when nothing was last on loan.
        self._most_bytes = sys.maxsize
        self._lent = 0  # what XLA had when the pieces were last counted
        self._most_pieces = sys.maxsize  # a limit during a loan, since more pieces would split the memory that is lent

    def add_staging(self, slots: int, slot_bytes: int) -> None:
        """Brings the staging for uploads up to so many slots. It lies outside the pieces, and stays."""
        if (missing := slots * slot_bytes - self.staging_bytes) > 0:
            (piece,) = self.allocate(1, missing)
            self._pool.add_staging((piece.address, missing))
            self.staging_bytes += missing

    @property
    def xla_bytes(self) -> int:
        """What is left to XLA now."""
        return max(self.plan.tenant.idle_scratch, self.scratch, *self.loans)

    def is_divided_for(self, page_pieces: int) -> bool:
        """Whether the pieces are already divided for so many pieces of pages, and for what XLA is to have now."""
        return bool(self.classes) and (page_pieces, self.xla_bytes) == (self.page_pieces, self._lent)

    def most_scratch(self, keeps_fewest: bool) -> int:
        """The most contiguous memory that XLA could get, beside the pages."""
        if self.plan.size is None:
            return sys.maxsize
        self._ask_allocator()
        return max(self._stretches()[self.page_pieces + self._fewest_pieces(keeps_fewest) :], default=0)

    def classes_beside(self, page_pieces: int, keeps_fewest: bool) -> Classes:
        """The slots of each size that fit beside so many pieces of pages, and beside what XLA is to have.

        With `keeps_fewest`, the experts keep the plan's fewest slots, since RAM has no room for any more of them.
        """
        plan, free = self.plan, self.xla_bytes
        if plan.size is None:
            return plan.classes
        self._ask_allocator()
        if free <= plan.tenant.idle_scratch:
            self._most_pieces = sys.maxsize
        elif self._free_stretch < free:
            enough = (count for count, stretch in enumerate(self._stretches()) if stretch >= free)
            self._most_pieces = max(enough, default=0)
        pieces, self._lent = min((self._size - free) // plan.piece_bytes, self._most_pieces), free
        return plan.classes_in(max(pieces - page_pieces, self._fewest_pieces(keeps_fewest)))

    def divide(self, classes: Classes, page_pieces: int) -> None:
        """Gives the pieces to pages and to these classes, and frees the rest.

        No class may have more resident experts than it is to have slots, and no swap may be under way.
        """
        self._gather_pages(page_pieces)
        wanted = [own.pieces(self.plan.piece_bytes) for own in classes]
        end = page_pieces + sum(wanted)
        self.pieces += self.allocate(end - len(self.pieces), self.plan.piece_bytes)
        inside = self.pieces[page_pieces:end]
        staying: list[list[Piece]] = [[] for _ in classes]
        for piece in inside:
            if piece.size_class is not None and len(staying[piece.size_class]) < wanted[piece.size_class]:
                staying[piece.size_class].append(piece)
        kept = {piece for pieces in staying for piece in pieces}
        leaving = [piece for piece in self.pieces if piece.size_class is not None and piece not in kept]
        # Classes that need no new piece release their surplus first, so that the other classes have pieces to move to.
        self._withdraw(
            [p for p in leaving if p.size_class is not None and len(staying[p.size_class]) == wanted[p.size_class]]
        )
        unused = (piece for piece in inside if piece.size_class is None)
        for size_class, count in enumerate(wanted):
            for _ in range(count - len(staying[size_class])):
                (piece := next(unused)).size_class = size_class
                self._pool.add_slots(size_class, (piece.address, self.plan.piece_bytes))
                kept.add(piece)
        self._withdraw([piece for piece in leaving if piece not in kept and piece.size_class is not None])
        self.free(self.pieces[end:])
        del self.pieces[end:]
        # The last pieces are the first to be lent, and may have come back in several regions. During a loan the order
        # stays, so that any more that are freed join the same stretch.
        if self._is_scattered and self.xla_bytes <= self.plan.tenant.idle_scratch:
            self.pieces[page_pieces:] = _longest_run_last(self.pieces[page_pieces:], self.plan.piece_bytes)
        self.classes, self.page_pieces = classes, page_pieces

    def keep_pages(self, numbers: Collection[int]) -> None:
        """Forgets the addresses of all pages but these."""
        self.pages = {number: address for number, address in self.pages.items() if number in numbers}

    def place_pages(self, numbers: Collection[int]) -> None:
        """Gives each of these pages that lacks an address one: its home if that is free. Its contents are undefined."""
        new, homes, taken = set(numbers) - self.pages.keys(), self.homes(), set(self.pages.values())
        self.pages |= {number: homes[number] for number in new if number < len(homes) and homes[number] not in taken}
        new -= self.pages.keys()
        self.pages |= zip(new, self._free_places(self.page_pieces, len(new)), strict=True)

    def homes(self) -> list[int]:
        """The address that each page usually gets, by its number. The device can be told before there is a page."""
        return [place for piece in self.pieces[: self.page_pieces] for place in self._places(piece)]

    def copy(
        self, targets_and_sources: Sequence[tuple[int, int]], size: int, direction: core.Direction, keeping: Any = None
    ) -> None:
        """Copies `size` bytes for each pair of addresses. `keeping` owns the host buffers, and outlives a failure."""
        try:
            if targets_and_sources:
                self._pool.copy(targets_and_sources, size, direction)
        except BaseException:
            self._owner.arrays.append(keeping)  # A copy may still be running.
            raise

    def _gather_pages(self, pieces: int) -> None:
        """Moves the pages into so many of the first pieces."""
        beyond = {place for piece in self.pieces[pieces : self.page_pieces] for place in self._places(piece)}
        moving = [number for number, address in self.pages.items() if address in beyond]
        moved = dict(zip(moving, self._free_places(pieces, len(moving)), strict=True))
        self.copy(
            [(address, self.pages[number]) for number, address in moved.items()],
            self.plan.tenant.page_bytes,
            core.Direction.on_device,
        )
        self.pages |= moved

    def _free_places(self, pieces: int, count: int) -> list[int]:
        taken = set(self.pages.values()) if count else set()
        places = (place for piece in self.pieces[:pieces] for place in self._places(piece) if place not in taken)
        return [next(places) for _ in range(count)]

    def _places(self, piece: Piece) -> range:
        page_bytes = self.plan.tenant.page_bytes
        return range(piece.address, piece.address + self.plan.pages_in_piece * page_bytes, page_bytes)

    def _withdraw(self, pieces: list[Piece]) -> None:
        if pieces:
            self._pool.withdraw([(piece.address, self.plan.piece_bytes) for piece in pieces])
        for piece in pieces:
            piece.size_class = None

    def _fewest_pieces(self, keeps_fewest: bool) -> int:
        return sum(own.pieces(self.plan.piece_bytes) for own in self.plan.fewest) if keeps_fewest else 0

    @property
    def _size(self) -> int:
        return min(self.plan.size or 0, self._most_bytes)

    def _ask_allocator(self) -> None:
        """Measures how much memory the arena can have, since the user's own arrays may have taken some of the budget.

        During a loan it keeps the last figure, since those arrays cannot be told from the loan's.
        """
        lends = min(self._lent, self.xla_bytes) > self.plan.tenant.idle_scratch
        if not lends and (memory := device_memory.device_memory(self._device)):
            self._memory, self._most_bytes = memory, len(self.pieces) * self.plan.piece_bytes + memory.free

    @property
    def _is_scattered(self) -> bool:
        """Whether XLA's free memory may lie in two regions, away from the last piece, as without preallocation."""
        return self._memory is not None and self._memory.regions > 0

    @property
    def _free_stretch(self) -> int:
        """The most contiguous memory that XLA has beside all the pieces."""
        return (self._size - len(self.pieces) * self.plan.piece_bytes) // (2 if self._is_scattered else 1)

    def _stretches(self) -> list[int]:
        """For each number of pieces that are kept, up to all, the most contiguous memory that XLA then has."""
        size, memory, stretches = self.plan.piece_bytes, self._memory, [self._free_stretch]
        run = 0 if self._is_scattered else stretches[0]
        for index, piece in reversed(list(enumerate(self.pieces))):
            after = self.pieces[index + 1 : index + 2]
            if memory is not None and memory.splits and after and after[0].address != piece.address + size:
                run = 0
            run += size
            stretches.append(max(stretches[-1], run))
        return stretches[::-1]

    def allocate(self, count: int, size: int) -> list[Piece]:
        """New pieces. The owner keeps them while a call may read them, and no program sees them, so none is donated."""
        if count <= 0:
            return []
        if native.is_gpu(self._device):
            arrays = device_memory.allocate(self._device, count, size)
            pieces = [Piece(array, array.unsafe_buffer_pointer()) for array in arrays]
        else:
            allocations = [core.Allocation(native.backend_for(self._device), size) for _ in range(count)]
            pieces = [Piece(allocation, allocation.address) for allocation in allocations]
        self._owner.arrays += [piece.memory for piece in pieces]
        return pieces

    def free(self, pieces: list[Piece]) -> None:
        freed = {id(piece.memory) for piece in pieces}
        self._owner.arrays[:] = [array for array in self._owner.arrays if id(array) not in freed]
        for piece in pieces:
            piece.memory.delete() if native.is_gpu(self._device) else piece.memory.free()


def _longest_run_last(pieces: list[Piece], size: int) -> list[Piece]:
    """Orders pieces into runs that lie end to end, from the shortest run to the longest."""
    by_address = enumerate(sorted(pieces, key=lambda piece: piece.address))
    runs = itertools.groupby(by_address, lambda own: own[1].address - own[0] * size)
    return [piece for run in sorted((list(run) for _, run in runs), key=len) for _, piece in run]
