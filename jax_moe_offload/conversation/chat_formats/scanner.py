"""Reads text that arrives in pieces.

Its reading methods are generators that pause when they need more text. So a parser is written as if it had the whole
answer, and how the answer was cut cannot change what it finds.
"""

import bisect
import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from jax_moe_offload.engine.text import Marks

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

NAME = re.compile(r"[\w.:/-]*")
_SPACE = re.compile(r"\s*")
# Failed attempts may read again so many characters, plus so many times the length of the text.
_SPARE_REREADING, _MOST_REREADINGS = 4096, 4


class Malformed(Exception):
    """The text is not the tool call that it began as."""


class Scanner:
    def __init__(self, marks: Marks) -> None:
        self.ended = False  # No more text will come.
        self.cut_short = False  # It ended at a limit, and not where the model meant it to.
        self._marks, self._text, self._at = marks, "", 0
        self._read: list[str] = []
        self._returns: list[int] = []  # the places that attempts under way may go back to
        self._length = self._reread = 0  # characters that are read, and that were gone back over

    def feed(self, text: str, stopped: bool | None = None) -> None:
        """With the last piece, say whether the model `stopped`."""
        self._text, self._at = self._text[self._at :] + text, 0
        self.ended, self.cut_short = stopped is not None, stopped is False

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    # Going back

    @property
    def place(self) -> int:
        return len(self._read)

    @property
    def settled_place(self) -> int:
        """The place up to which the text is final: no attempt under way can go back before it."""
        return self._returns[0] if self._returns else self.place

    @property
    def may_guess(self) -> bool:
        """Whether a further attempt, which may read far and fail, keeps the time linear."""
        return self._reread <= _SPARE_REREADING + _MOST_REREADINGS * self._length

    def since(self, place: int, end: int | None = None) -> str:
        return self._marks.shown("".join(self._read[place:end]))

    def attempt(self, reading: Reading[_T], keep: bool = True) -> Reading[_T | None]:
        """Leaves the text unread if `reading` raises `Malformed` or returns something false."""
        self._returns.append(self.place)
        try:
            result = yield from reading
        except Malformed:
            result = None
        place = self._returns.pop()
        if not (result and keep):
            self._go_back(place)
        return result

    def ahead(self, reading: Reading[_T]) -> Reading[_T | None]:
        """`attempt`, but it always leaves the text unread."""
        return self.attempt(reading, keep=False)

    def within(self, closer: str, read: Callable[["Scanner"], Reading[_T]]) -> Reading[_T]:
        """Gives `read` a scanner of its own, whose text ends at `closer`."""
        inner = Scanner(self._marks)
        reading, results = read(inner), []

        def run() -> Reading[None]:
            results.append((yield from reading))

        def feed(text: str, stopped: bool | None = None) -> None:
            inner.feed(text, stopped)
            next(running, None)

        running = run()
        is_closed = yield from self._up_to({self._marks.of(closer): closer}, feed)
        yield from self.accept(closer)
        feed("", bool(is_closed) or not self.cut_short)
        return results[0]

    # Markers

    def up_to(self, markers: tuple[str, ...], sink: Sink, stops: tuple[str, ...] = ()) -> Reading[str | None]:
        """Hands `sink` the text before the first of `markers`, which it returns and leaves unread. None at the end.

        `stops` are further texts to look for, exactly as they are.
        """
        spelled = {self._marks.of(marker): marker for marker in markers} | {stop: stop for stop in stops}
        return self._up_to(spelled, lambda text: sink(self._marks.shown(text)))

    def sees(self, *markers: str) -> Reading[str | None]:
        """The one of `markers` that comes next, if any does. It is left unread."""
        spelled = tuple(map(self._marks.of, markers))
        while True:
            for marker, spelling in zip(markers, spelled, strict=True):
                if self._text.startswith(spelling, self._at):
                    return marker
            if self.ended or not _finder(spelled).begins_one(self._text, self._at):
                return None
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """Like `sees`, but it also reads the marker."""
        if marker := (yield from self.sees(*markers)):
            self._take(self._at + len(self._marks.of(marker)))
        return marker

    def next_of(self, *markers: str) -> Reading[str | None]:
        """Skips any white space, and then does as `accept`."""
        yield from self.space()
        return (yield from self.accept(*markers))

    def expect(self, *markers: str) -> Reading[str]:
        if (marker := (yield from self.next_of(*markers))) is None:
            raise Malformed
        return marker

    def ends_or_sees(self, *markers: str) -> Reading[bool]:
        """Whether, after any white space, the model ends its answer or writes one of `markers`."""
        yield from self.space()
        return bool((yield from self.sees(*markers))) or (self.exhausted and not self.cut_short)

    # Characters

    def space(self) -> Reading[str]:
        return (yield from self.run(_SPACE))

    def name(self) -> Reading[str]:
        """Reads a tool's name, after any white space."""
        yield from self.space()
        return (yield from self.run(NAME))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads as far as a pattern of the form `[...]*` matches."""
        start = self.place
        while True:
            found = characters.match(self._text, self._at)
            assert found is not None
            self._take(found.end())
            if self._at < len(self._text) or self.ended:
                return self.since(start)
            yield

    def peek(self) -> Reading[str]:
        """The next character, which is left unread. It is empty at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        yield from self.peek()
        return self._marks.shown(self._take(self._at + 1))

    def _up_to(self, spelled: dict[str, str], sink: Sink) -> Reading[str | None]:
        finder = _finder(tuple(spelled))
        while True:
            found = finder.pattern.search(self._text, self._at)
            start = found.start() if found else len(self._text)
            end = start if self.ended else finder.start_of_part(self._text, self._at, start)
            if text := self._take(end):
                sink(text)
            if found and end == start:
                return spelled[found[0]]
            if self.ended:
                return None
            yield

    def _take(self, end: int) -> str:
        if piece := self._text[self._at : end]:
            self._read.append(piece)
            self._at, self._length = self._at + len(piece), self._length + len(piece)
        return piece

    def _go_back(self, place: int) -> None:
        text = "".join(self._read[place:])
        del self._read[place:]
        self._length, self._reread = self._length - len(text), self._reread + len(text)
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0


def read_whole(text: str, read: Callable[[Scanner], Reading[_T]]) -> _T:
    """Runs a parser on a text that is all there."""
    scanner = Scanner(Marks())
    scanner.feed(text, stopped=True)
    try:
        next(read(scanner))
    except StopIteration as end:
        return end.value
    raise AssertionError("a parser waits for text after the end")


class _Finder:
    """Finds the first of some texts. Of two that start together it takes the shorter, which is complete sooner."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        self._texts, self._longest = sorted(texts), max(map(len, texts), default=0)
        self.pattern = re.compile("|".join(map(re.escape, self._texts)) or "(?!)")

    def start_of_part(self, text: str, start: int, end: int) -> int:
        """The first place before `end` from which the rest of `text` may grow into one of them, or else `end`."""
        places = range(max(start, len(text) - self._longest), end)
        return next((place for place in places if self.begins_one(text, place)), end)

    def begins_one(self, text: str, start: int) -> bool:
        rest = text[start : start + self._longest + 1]
        index = bisect.bisect_left(self._texts, rest)
        return index < len(self._texts) and self._texts[index].startswith(rest)


_finder = functools.lru_cache(256)(_Finder)
