"""Reads a value as models write one, and gives it out as JSON as it comes.

Beyond JSON it takes Python's words, tuples and quotes, bare keys, a comma at the end, line breaks within strings, and a
string whose opening quote is missing.
"""

import json
import re
from collections.abc import Callable, Iterable

from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner, Sink, read_whole

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's and Gemma's templates write these.
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
QUOTES = {'"': '"', "'": "'", "\N{LEFT DOUBLE QUOTATION MARK}": "\N{RIGHT DOUBLE QUOTATION MARK}"}
NOT_IN_KEY = r':,"<{}\[\]'
BARE_KEY = re.compile(rf"[^{NOT_IN_KEY}\ud800-\udfff]*")

_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_SCALAR, _WORD = re.compile(f"true|false|null|{NUMBER}"), re.compile(r"[\w.+-]*")
_BEFORE_VALUE = tuple(",:[{")
_MOST_LEVELS = 100  # Each is two frames on Python's stack.

Ending = Callable[[], Reading[bool]]  # whether the call ends at the "}" that comes next


class ValueReader:
    """Reads values, and repairs a missing quote only where its place is certain.

    A wrong repair would read a string's text as JSON's punctuation, or the reverse.

    Attributes:
        is_between_values: what it has read cannot be the start of a string that has lost its opening quote.
        may_have_run_on: the last string ended as if at the next one's opening quote.
    """

    def __init__(self, scanner: Scanner, raw_quote: str | None = None) -> None:
        """Between two `raw_quote`s, nothing is escaped."""
        self._scanner, self._raw_quote = scanner, raw_quote
        self._quotes = QUOTES | ({raw_quote: raw_quote} if raw_quote else {})
        self.is_between_values, self.may_have_run_on = True, False

    def whole(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def value(self, sink: Sink, level: int = 0, ending: Ending | None = None, gap: str = " ") -> Reading[None]:
        """A string that has no closing quote ends where `ending` says. JSON has `gap` before this value."""
        if level > _MOST_LEVELS:
            raise Malformed
        # Any other white space may belong to a string whose opening quote is missing.
        is_in_place = (yield from self._scanner.space()) in ("", "" if self._raw_quote else gap)
        opener = yield from self._scanner.accept(*_BRACKETS, *self._quotes)
        if opener in _BRACKETS:
            yield from self._container(opener, sink, level)
        elif opener is not None:
            yield from self._string(
                self._quotes[opener], sink, ending if is_in_place and not self.may_have_run_on else None
            )
            self.is_between_values = opener == (self._raw_quote or opener) and not self.may_have_run_on
        elif scalar := (yield from self._scanner.attempt(self._scalar())):
            sink(scalar)
            self.is_between_values = self.may_have_run_on = False
        elif self.is_between_values and is_in_place:
            yield from self._string(self._raw_quote or '"', sink)
        else:
            raise Malformed

    def entries(self, closer: str, read_entry: Callable[[bool], Reading[None]]) -> Reading[None]:
        """Reads the entries of an open array or object, and its `closer`. `read_entry` is told if one is the first."""
        is_first = True
        while not (yield from self._scanner.attempt(self._scanner.next_of(closer))):
            yield from read_entry(is_first)
            if (yield from self._scanner.expect(",", closer)) == closer:
                return
            is_first = False

    def key(self) -> Reading[str]:
        """Reads a key and the colon after it."""
        if opener := (yield from self._scanner.next_of(*self._quotes)):
            pieces: list[str] = []
            yield from self._string(self._quotes[opener], pieces.append)
            key = json.loads("".join(pieces))
            self.is_between_values &= not self.may_have_run_on
        else:
            if not (key := (yield from self._scanner.run(BARE_KEY)).rstrip()):
                raise Malformed
            yield from self._scanner.accept(self._raw_quote or '"')
        yield from self._scanner.expect(":")
        return key

    def _container(self, opener: str, sink: Sink, level: int) -> Reading[None]:
        def read_entry(is_first: bool) -> Reading[None]:
            sink("" if is_first else ", ")
            if opener == "{":
                sink(f"{to_json((yield from self.key()))}: ")
            yield from self.value(sink, level + 1, gap="" if is_first and opener != "{" else " ")

        sink("{" if opener == "{" else "[")
        yield from self.entries(_BRACKETS[opener], read_entry)
        sink("}" if opener == "{" else "]")

    def _scalar(self) -> Reading[str | None]:
        word = yield from self._scanner.run(_WORD)
        if not _SCALAR.fullmatch(word := PYTHON_WORDS.get(word, word)):
            return None
        return word if (yield from self._scanner.ends_or_sees(",", *_BRACKETS.values())) else None

    def _string(self, closer: str, sink: Sink, ending: Ending | None = None) -> Reading[None]:
        scanner, pieces = self._scanner, [""]

        def write(text: str) -> None:
            pieces.append(text)
            sink(to_json(text)[1:-1])

        signs = [closer, *([] if closer == self._raw_quote else ["\\", self._raw_quote]), ending and "}"]
        sink('"')
        while sign := (yield from scanner.up_to(tuple(sign for sign in signs if sign), write)):
            if sign == "}" and ending and (yield from scanner.ahead(ending())):
                self._check_unclosed(pieces)
                break
            yield from scanner.accept(sign)
            if sign == "\\":
                sink((yield from self._escape()))
            elif sign == "}" or (sign == "'" and pieces[-1][-1:].isalpha() and (yield from scanner.peek()).isalpha()):
                write(sign)
            elif sign == closer:
                break
            else:
                raise Malformed  # It lacks its opening `raw_quote`, so the quote that it began with may be text.
        else:
            raise Malformed
        self.may_have_run_on = "".join(pieces).rstrip().endswith(_BEFORE_VALUE)
        sink('"')

    def _check_unclosed(self, pieces: Iterable[str]) -> None:
        """Refuses to repair an unclosed string that ends in another kind of quote, or seems to hold more arguments."""
        text = "".join(pieces)
        if text.endswith(tuple(QUOTES.values())) or any(":" in part for part in text.split(",")[1:]):
            raise Malformed

    def _escape(self) -> Reading[str]:
        """Reads what follows a backslash. An unknown escape suggests a Windows path, so the call is left as text."""
        sign = yield from self._scanner.character()
        if sign == "'":
            return sign
        if sign in ("u", "x"):
            for _ in range(4 if sign == "u" else 2):
                sign += yield from self._scanner.character()
        if not re.fullmatch(r'["\\/bfnrt]|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2}', sign):
            raise Malformed
        return "\\" + sign.replace("x", "u00")


def literal(text: str) -> str | None:
    """The JSON for a text that is one value and nothing else."""

    def read(scanner: Scanner) -> Reading[str | None]:
        value = yield from ValueReader(scanner).whole()
        return value if (yield from scanner.ends_or_sees()) else None

    return read_whole(text, lambda scanner: scanner.attempt(read(scanner)))


def to_json(value: object) -> str:
    """Half of a surrogate pair stays an escape, as UTF-8 has no spelling for it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
