"""How an arena's pieces are divided between sizes of slot, pages of the KV cache and scratch. It only counts."""

import dataclasses
import functools
import heapq
from collections.abc import Sequence
from typing import NamedTuple

PIECE_BYTES = 32 << 20  # and up to twice that, to suit what goes in them
_FEWEST_PIECES = 128  # A small arena has smaller ones.
_ALIGNMENT = 256  # XLA's, so that pieces lie end to end

# Half of the spare slots are lent to calls, which leave their uploads there. The other half take the swaps under way,
# and are as many as one edit of the map can publish.
MOST_SPARES, SPARE_BYTES = 128, 384 << 20


class SizeClass(NamedTuple):
    """The experts that take one size of slot."""

    slot_bytes: int
    experts: int
    share: float  # of all the pool's experts
    slots: int = 0
    spares: int = 0

    def with_slots(self, slots: int) -> "SizeClass":
        return self._replace(slots=slots, spares=min(self._wanted_spares(slots), slots, self.experts - slots))

    def within(self, places: int) -> "SizeClass":
        """This class with so many places, divided between slots and spares."""
        if places >= self.experts:
            return self._replace(slots=self.experts, spares=0)
        spares = min(self._wanted_spares(places), max(1, places // 4), places // 2)
        return self._replace(slots=places - spares, spares=spares)

    def pieces(self, piece_bytes: int) -> int:
        return -(-(self.slots + self.spares) // (piece_bytes // self.slot_bytes))

    @property
    def most_spares(self) -> int:
        return self._wanted_spares(self.experts)

    def _wanted_spares(self, slots: int) -> int:
        most = min(max(4, round(MOST_SPARES * self.share)), max(1, int(SPARE_BYTES * self.share) // self.slot_bytes))
        return min(max(4, slots // 16), most)


Classes = tuple[SizeClass, ...]


@dataclasses.dataclass(frozen=True)
class Tenant:
    """What a model asks of its pool's arena."""

    page_bytes: int = 0
    pages: int = 0  # the most at once
    idle_scratch: int = 0  # bytes that are always left to XLA
    most_scratch: int = 0
    limit: int | None = None  # on the pool, the pages and the scratch together
    slack: int = 0  # extra bytes that the experts may have to give up, so that the scratch is contiguous


@dataclasses.dataclass(frozen=True)
class ArenaPlan:
    classes: Classes  # when nothing else needs room
    layer_classes: tuple[int, ...]  # the index of each layer's class
    piece_bytes: int
    size: int | None  # for pieces and scratch together; None if experts never have to make room
    tenant: Tenant

    @property
    def expert_pieces(self) -> int:
        return sum(own.pieces(self.piece_bytes) for own in self.classes)

    @property
    def pages_in_piece(self) -> int:
        return self.piece_bytes // max(self.tenant.page_bytes, 1)

    def slot_and_spare_bytes(self, classes: Classes) -> tuple[int, int]:
        """The bytes of these classes' pieces: in slots, with all padding, and in spares."""
        spares = sum(own.spares * own.slot_bytes for own in classes)
        return sum(own.pieces(self.piece_bytes) for own in classes) * self.piece_bytes - spares, spares

    def page_pieces(self, pages: int) -> int:
        """The pieces for so many pages. There is always one, so that a short request takes nothing from the experts."""
        return max(1, -(-pages // self.pages_in_piece)) if self.tenant.page_bytes else 0

    def bytes_with(self, pages: int, scratch: int) -> int:
        """What the arena would take if no expert made room."""
        return (self.expert_pieces + self.page_pieces(pages)) * self.piece_bytes + scratch

    def pages_beside(self, scratch: int) -> int:
        if self.size is None or not self.tenant.page_bytes:
            return self.tenant.pages
        return min(self.tenant.pages, max(0, self.size - scratch) // self.piece_bytes * self.pages_in_piece)

    def classes_beside(self, pages: int, scratch: int) -> Classes:
        if self.size is None:
            return self.classes
        return self.classes_in((self.size - scratch) // self.piece_bytes - self.page_pieces(pages))

    @functools.cached_property
    def fewest(self) -> Classes:
        """The classes at their smallest, when pages and scratch take all that they may."""
        tenant = self.tenant
        if self.classes_beside(tenant.pages, tenant.most_scratch) == self.classes:
            return self.classes
        return self.classes_beside(tenant.pages, tenant.most_scratch + tenant.slack)

    def classes_in(self, pieces: int) -> Classes:
        """The classes, cut down to so many pieces. Fewer pieces never give a class more slots."""
        if pieces >= self.expert_pieces:
            return self.classes
        most = [own.slots + own.spares for own in self.classes]

        def reduced(own: SizeClass, places: int) -> SizeClass:
            fewer = own if places == own.slots + own.spares else own.within(places)
            return fewer._replace(slots=min(fewer.slots, own.slots))

        return tuple(map(reduced, self.classes, deal(self.classes, pieces, self.piece_bytes, most, most)))


def deal(classes: Classes, pieces: int, piece_bytes: int, weights: Sequence[float], most: Sequence[int]) -> list[int]:
    """Each class's places, up to its `most`. A piece goes to the one that has the fewest for its weight."""
    each, places = [piece_bytes // own.slot_bytes for own in classes], [0] * len(classes)

    def turn(index: int) -> tuple[float, int]:
        return (places[index] + each[index] / 2) / max(weights[index], 1e-9), index

    turns = sorted(turn(index) for index in range(len(classes)) if most[index])
    while turns and (pieces := pieces - 1) >= 0:
        _, index = heapq.heappop(turns)
        places[index] = min(places[index] + each[index], most[index])
        if places[index] < most[index]:
            heapq.heappush(turns, turn(index))
    return places


def choose_piece_bytes(uses: Sequence[tuple[int, int]], arena_bytes: int) -> int:
    """The size that leaves the least unused at the pieces' ends. A use is the bytes of one item, and of all."""
    largest = max(unit for unit, _ in uses)
    least = max(largest, min(PIECE_BYTES, arena_bytes // _FEWEST_PIECES))
    sizes = []
    for unit, _ in uses:
        first = -(-least // unit)
        sizes += [
            size + -size % _ALIGNMENT for size in range(first * unit, max(first * unit, 2 * least) + 1, unit)[:64]
        ]
    # A larger piece must save something, since on average half of one is lost to the budget and to each size class.
    lost = len(uses) / 2 * sum(total for _, total in uses) / max(arena_bytes, 1)
    return min(sizes, key=lambda size: lost * size + sum(total * (size % unit) / size for unit, total in uses))
