"""Reads text that arrives in pieces.

Its reading methods are generators that pause when they need more text. So a parser is written as if it had the whole
answer, and how the answer was cut cannot change what it finds.
"""

import functools
import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from jax_moe_offload.conversation.markers import Marks

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

NAME = re.compile(r"[\w.:/-]*")
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r"[\w\s.,:+-]*")


class Malformed(Exception):
    """The text is not the tool call that it began as."""


class Scanner:
    def __init__(self, marks: Marks) -> None:
        self.ended = False  # No more text will come.
        self._marks, self._text, self._at = marks, "", 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def taken(self) -> str:
        """All that was read since this was last called."""
        text, self._taken = "".join(self._taken), []
        return text

    def shown(self, marker: str) -> str:
        """Nothing, if the marker is a special token."""
        return self._marks.shown(self._marks.of(marker))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Hands `sink` the text before the first of `markers`. Reads and returns that one, or None at the end."""
        spelled = {self._marks.of(marker): marker for marker in markers}
        pattern = _first_of(tuple(spelled))
        while not (found := pattern.search(self._text, self._at)):
            sink(self._take(len(self._text) if self.ended else self._start_of_part(tuple(spelled))))
            if self.ended:
                return None
            yield
        sink(self._take(found.start()))
        self._take(found.end())
        return spelled[found[0]]

    def sees(self, *markers: str) -> Reading[str | None]:
        """The one of `markers` that comes next, if any does. It is left unread."""
        while True:
            for marker in markers:
                if self._text.startswith(self._marks.of(marker), self._at):
                    return marker
            if self.ended or self._start_of_part(tuple(map(self._marks.of, markers))) > self._at:
                return None
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """`sees`, and reads it."""
        if marker := (yield from self.sees(*markers)):
            self._take(self._at + len(self._marks.of(marker)))
        return marker

    def next_of(self, *markers: str) -> Reading[str | None]:
        """`accept`, after any white space."""
        yield from self.space()
        return (yield from self.accept(*markers))

    def expect(self, *markers: str) -> Reading[str]:
        if (marker := (yield from self.next_of(*markers))) is None:
            raise Malformed
        return marker

    def space(self) -> Reading[str]:
        return (yield from self.run(_SPACE))

    def name(self) -> Reading[str]:
        """Of a tool, after any white space."""
        yield from self.space()
        return (yield from self.run(NAME))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads as far as a pattern of the form `[...]*` matches."""
        pieces: list[str] = []
        yield from self._run(characters, pieces.append)
        return "".join(pieces)

    def peek(self) -> Reading[str]:
        """The next character, which is left unread. It is empty at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def json_text(self, sink: Sink) -> Reading[None]:
        """Hands `sink` one JSON value as it comes. Only its quotes and brackets are checked."""
        yield from self.space()
        if (yield from self.peek()) not in ("{", "[", '"'):
            yield from self._run(_SCALAR, sink)
            return
        depth = 0
        while True:
            if (sign := (yield from self.accept(*'{[]}"'))) is None:
                raise Malformed
            sink(sign)
            if sign == '"':
                yield from self._string(sink)
            depth += (sign in "{[") - (sign in "]}")
            if depth == 0:
                return
            yield from self._run(_BETWEEN_STRINGS, sink)

    def _string(self, sink: Sink) -> Reading[None]:
        while True:
            yield from self._run(_IN_STRING, sink)
            if not (sign := self._take(self._at + 1)):
                raise Malformed
            if sign == "\\":
                yield from self.peek()
                sink(sign + self._take(self._at + 1))
            elif sign == '"':
                sink(sign)
                return
            else:  # Models often leave a newline or a tab unescaped.
                sink(json.dumps(sign)[1:-1])

    def _run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        while True:
            found = characters.match(self._text, self._at)
            assert found is not None
            sink(self._take(found.end()))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def _take(self, end: int) -> str:
        piece = self._text[self._at : end]
        self._at += len(piece)
        self._taken.append(shown := self._marks.shown(piece))
        return shown

    def _start_of_part(self, markers: tuple[str, ...]) -> int:
        """Where the text's end may be the start of a marker."""
        end = len(self._text)
        starts = range(max(self._at, end - max(map(len, markers), default=0)), end)
        return next((i for i in starts if any(marker.startswith(self._text[i:]) for marker in markers)), end)


@functools.cache
def _first_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
