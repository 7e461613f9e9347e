"""Where each page of the KV cache is: on the device, in RAM, or both.

A page that a running sequence needs is *pinned* on the device. One that a waiting sequence *holds* may move to RAM. An
*idle* one, which only the trie of prefixes knows, may also be forgotten.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

SPARE_COPIES = 1  # pages in RAM beyond its bound: one must leave the device before another can take its place


class Device(Protocol):
    """The device's memory for pages, which go by their numbers."""

    def place(self, numbers: Collection[int]) -> None:
        """These pages are now the ones on the device. Those that were there before keep their contents."""

    def read(self, numbers: Sequence[int]) -> list[Any]: ...

    def write(self, numbers: Sequence[int], copies: Sequence[Any]) -> None: ...


@dataclasses.dataclass(eq=False)
class Page:
    number: int | None = None  # on the device
    copy: Any = None  # in RAM
    holders: int = 0
    pins: int = 0
    # These are set once it is in the trie, and then nobody writes to it again.
    tokens: bytes = b""
    scores: Any = None  # if a request that scored its prompt wrote it: a `sampler.report` for each token
    parent: "Page | None" = None
    children: list["Page"] = dataclasses.field(default_factory=list)


class Residence:
    """Moves pages between the device and RAM. Callers keep `pinned` within `room`, `held` within `room + most_in_ram`.

    Attributes:
        room: how many pages the device has room for now. A prompt's scratch may keep that below `most_on_device`.
        most_idle: how many idle pages stay on the device, in the place of experts, if RAM can take the others.
    """

    def __init__(self, device: Device, most_on_device: int, most_in_ram: int, most_idle: int) -> None:
        self.most_on_device, self.most_in_ram, self.most_idle = most_on_device, most_in_ram, most_idle
        self.room = most_on_device
        self.pinned = self.held = 0
        self._device = device
        self._on_device: dict[int, Page] = {}
        self._in_ram: dict[Page, None] = {}
        self._idle: dict[Page, None] = {}  # The oldest first, and so every page before its parent.
        # The free ones, as a heap. The lowest go first, since the device already knows their addresses.
        self._numbers = list(range(most_on_device))

    @property
    def on_device(self) -> int:
        return len(self._on_device)

    @property
    def in_ram(self) -> int:
        return len(self._in_ram)

    def hold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self.held += not page.holders
            page.holders += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        """Lets go of one sequence's pages, given in order. Those in the trie become idle, and the others are freed."""
        for page in reversed(pages):
            page.holders -= 1
            self.held -= not page.holders
            if page.parent is None:
                self._forget(page)
            elif not page.holders:
                self._idle[page] = None
        self._device.place(self._on_device.keys())

    def read(self, page: Page) -> Any:
        """A page's contents, wherever it is, or None if it has been forgotten."""
        return self._device.read([page.number])[0] if page.copy is None and page.number is not None else page.copy

    def pin(self, pages: Sequence[Page]) -> None:
        """Brings held pages to the device. A new one's contents are undefined."""
        for page in pages:
            self.pinned += not page.pins
            page.pins += 1
        absent = [page for page in pages if page.number is None]
        absent.sort(key=lambda page: page.copy is None)  # Those with a copy come first, since they free RAM.
        self._move_to_ram(self._surplus_idle(), forgetting=False)
        while absent:  # More than one round only if RAM is full of held pages, which then trade places one by one.
            self._make_room(len(absent))
            arriving, absent = absent[: self.room - self.on_device], absent[self.room - self.on_device :]
            numbers = [heapq.heappop(self._numbers) for _ in arriving]
            for number, page in zip(numbers, arriving, strict=True):
                page.number, self._on_device[number] = number, page
            self._device.place(self._on_device.keys())
            copied = {
                number: page.copy for number, page in zip(numbers, arriving, strict=True) if page.copy is not None
            }
            self._device.write(list(copied), list(copied.values()))
        for page in pages:
            if page.parent is None:
                self._drop_copy(page)
        self._free_ram(0)
        self._device.place(self._on_device.keys())

    def unpin(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.pins -= 1
            self.pinned -= not page.pins

    def write_back(self, most: int) -> bool:
        """Copies some idle pages that the next request will push off the device. Returns whether there were any."""
        pages = list(itertools.islice((page for page in self._surplus_idle() if page.copy is None), most))
        self._copy_to_ram(pages := pages[: self._free_ram(len(pages), drops_duplicates=False)])
        self._device.place(self._on_device.keys())  # Freeing RAM may have forgotten pages on the device too.
        return bool(pages)

    def _surplus_idle(self) -> list[Page]:
        """The oldest idle pages on the device beyond `most_idle`, but no more than RAM holds."""
        idle = [page for page in self._idle if page.number is not None]
        return idle[: min(max(0, len(idle) - self.most_idle), self.most_in_ram)]

    def _make_room(self, count: int) -> None:
        """Frees room on the device for so many pages if RAM allows, and at least for one."""
        if (excess := self.on_device + count - self.room) > 0:
            self._move_to_ram([page for page in self._idle if page.number is not None][:excess], forgetting=True)
        if (excess := self.on_device + count - self.room) > 0:
            waiting = [page for page in self._on_device.values() if not page.pins][::-1][:excess]
            self._move_to_ram(waiting, forgetting=False)
            if self.on_device >= self.room:
                self._copy_to_ram(waiting[:1])
                self._leave_device(waiting[0])

    def _move_to_ram(self, pages: list[Page], forgetting: bool) -> None:
        """Moves pages to RAM. If not all fit, the first are forgotten with `forgetting`, and otherwise stay put."""
        for page in pages:
            if page.copy is not None:
                self._leave_device(page)
        pages = [page for page in pages if page.number is not None]
        too_many = len(pages) - self._free_ram(len(pages))
        for page in pages[:too_many] if forgetting else ():
            self._forget(page)
        self._copy_to_ram(pages[too_many:])
        for page in pages[too_many:]:
            self._leave_device(page)

    def _free_ram(self, count: int, drops_duplicates: bool = True) -> int:
        """Makes room for so many copies if it can. Returns for how many of them there is room."""
        if self.in_ram + count > self.most_in_ram:
            duplicates = [
                page for page in self._in_ram if page.number is not None and (drops_duplicates or page.holders)
            ]
            for page in [*duplicates, *(page for page in self._idle if page.number is None)]:
                if self.in_ram + count <= self.most_in_ram:
                    break
                self._drop_copy(page) if page.number is not None else self._forget(page)
        return max(0, min(count, self.most_in_ram - self.in_ram))

    def _copy_to_ram(self, pages: list[Page]) -> None:
        pages = [page for page in pages if page.copy is None and page.number is not None]
        copies = self._device.read([page.number for page in pages if page.number is not None])
        for page, copy in zip(pages, copies, strict=True):
            self._keep_copy(page, copy)

    def _keep_copy(self, page: Page, copy: Any) -> None:
        page.copy, self._in_ram[page] = copy, None

    def _drop_copy(self, page: Page) -> None:
        page.copy = self._in_ram.pop(page, None)

    def _leave_device(self, page: Page) -> None:
        if page.number is not None:
            del self._on_device[page.number]
            heapq.heappush(self._numbers, page.number)
            page.number = None

    def _forget(self, page: Page) -> None:
        """Frees the page, and all below it in the trie, which nobody holds either."""
        if page.parent is not None:
            page.parent.children.remove(page)
        for own in (pages := [page]):
            pages += own.children
            own.parent, own.children = None, []
            self._idle.pop(own, None)
            self._drop_copy(own)
            self._leave_device(own)
