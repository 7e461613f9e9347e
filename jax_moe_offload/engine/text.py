"""Turns tokens into text as they arrive."""

import codecs
import copy
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from jax_moe_offload.checkpoint import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_UNFINISHED_TOKENS = 3  # the most that an unfinished character has, in UTF-8
_FIRST_MARK = 0xD800  # No valid text holds a lone surrogate.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells the printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)))
}


class Detokenizer:
    """Gives out each character with its last token, and U+FFFD for a byte as soon as it can be part of none.

    tokenizers' `DecodeStream` would raise on a stray byte, and repeat a prompt that ends inside a character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        self._has_begun = self._is_inside_prompt = False
        self._last_whole: int | None = None  # the token before, if it is whole characters
        visible = (token for token in reversed(prompt) if token not in tokenizer.special_ids)
        for token in list(itertools.islice(visible, _UNFINISHED_TOKENS))[::-1]:
            self._decode(token)
        self._is_inside_prompt = bool(self.held_text())  # A prompt given as ids may end inside a character.

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        text = self._decode(token)
        if text and self._is_inside_prompt:
            text, self._is_inside_prompt = text.removeprefix(_REPLACEMENT), False
        return text

    def held_text(self) -> str:
        """U+FFFD if a character is unfinished, for when no more tokens will come."""
        return "" if self._is_inside_prompt else self._utf8.getstate()[0].decode(errors="replace")

    def _decode(self, token: int) -> str:
        if token in self._tokenizer.special_ids or (spelling := self._tokenizer.spelling(token)) is None:
            return ""
        text, has_begun, self._has_begun = self._tokenizer.decode([token]), self._has_begun, True
        if _REPLACEMENT in text and (part := _bytes_of(spelling)) is not None:
            self._last_whole = None
            return self._utf8.decode(part)
        if has_begun:  # Some tokenizers drop the space at the start of a text, so it is decoded behind another.
            before = token if self._last_whole is None else self._last_whole
            text = self._tokenizer.decode([before, token]).removeprefix(self._tokenizer.decode([before]))
        self._last_whole = token
        return self._utf8.decode(b"", final=True) + text


def _bytes_of(spelling: str) -> bytes | None:
    if found := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(found[1])
    return bytes(map(_BYTES.__getitem__, spelling)) if _BYTES.keys() >= set(spelling) else None


class Marks:
    """In an answer's text, one character stands for each of these markers that the tokenizer has as a token.

    So a reader can tell the token from text that spells it, and sees it even if it is special.

    Attributes:
        token_ids: of those markers, by their text.
        by_id: their characters.
    """

    def __init__(self, tokenizer: Tokenizer | None = None, markers: Iterable[str] = ()) -> None:
        self.token_ids: dict[str, int] = {}
        self.by_id: dict[int, str] = {}
        self._shown: dict[int, str] = {}
        if tokenizer is not None:
            added = tokenizer.added_tokens()
            self._add(tokenizer, {marker: added[marker] for marker in markers if marker in added})

    def with_stops(self, tokenizer: Tokenizer, stops: Sequence[str]) -> Self:
        """A copy that also has marks for the special tokens in these stop strings."""
        if not stops:
            return self
        special = ((text, token) for text, token in tokenizer.added_tokens().items() if token in tokenizer.special_ids)
        joined, marks = chr(_FIRST_MARK).join(stops), copy.copy(self)
        marks._add(tokenizer, {text: token for text, token in special if text in joined and token not in self.by_id})
        return marks

    def of(self, marker: str) -> str:
        """How a marker appears in the text."""
        return self.by_id[self.token_ids[marker]] if marker in self.token_ids else marker

    def shown(self, text: str) -> str:
        """The text as the tokenizer decodes it, which is without special tokens."""
        return text.translate(self._shown) if self._shown else text

    def spellings(self, stops: Sequence[str]) -> dict[str, str]:
        """The stop strings, by how each may appear: as plain text, or with its markers as tokens."""
        marked = list(stops)
        for marker in sorted(self.token_ids, key=len, reverse=True):
            marked = [stop.replace(marker, self.of(marker)) for stop in marked]
        spellings = dict(zip([*stops, *marked], [*stops, *stops], strict=True))
        # A stop string that contains another before its last character can never match first, so it is dropped.
        return {text: stop for text, stop in spellings.items() if not any(one in text[:-1] for one in spellings)}

    def _add(self, tokenizer: Tokenizer, token_ids: dict[str, int]) -> None:
        marks = {token: chr(code) for code, token in enumerate(token_ids.values(), _FIRST_MARK + len(self.by_id))}
        self.token_ids, self.by_id = self.token_ids | token_ids, self.by_id | marks
        self._shown = self._shown | {ord(mark): tokenizer.decode([token]) for token, mark in marks.items()}


class MarkingDetokenizer(Detokenizer):
    """A `Detokenizer` that gives out `marks[token]` for each token in `marks`."""

    def __init__(self, tokenizer: Tokenizer, marks: Mapping[int, str], prompt: Sequence[int] = ()) -> None:
        super().__init__(tokenizer, prompt)
        self._marks = marks

    def add(self, token: int) -> str:
        if token not in self._marks:
            return super().add(token)
        unfinished = self.held_text()
        self._utf8.reset()
        super().add(token)
        return unfinished + self._marks[token]


class AnswerText:
    """An answer's text, up to its first stop string. What may be the start of one is held back."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str] = (), marks: Marks | None = None) -> None:
        """`marks` are those that the detokenizer gives out only for the sake of `stops`."""
        self.stop_string: str | None = None
        self._detokenizer, self._marks, self._held = detokenizer, marks or Marks(), ""
        self._stops = self._marks.spellings(stops)

    @classmethod
    def behind(cls, prompt: Sequence[int], tokenizer: Tokenizer, stops: Sequence[str]) -> Self:
        """For an answer that continues its prompt's text."""
        marks = Marks().with_stops(tokenizer, stops)
        return cls(MarkingDetokenizer(tokenizer, marks.by_id, prompt), stops, marks)

    def add(self, token: int) -> str:
        """Returns the text that can now be shown."""
        return self._marks.shown(self._release(self._detokenizer.add(token)))

    def finish(self) -> str:
        """Returns the rest, when no more tokens will come."""
        return "" if self.stop_string else self._marks.shown(self._release(self._detokenizer.held_text()) + self._held)

    def _release(self, piece: str) -> str:
        text = self._held + piece
        # The one that ends first, so that the answer does not depend on how the text was cut into tokens.
        if found := [(text.index(stop) + len(stop), text.index(stop), stop) for stop in self._stops if stop in text]:
            _, start, spelling = min(found)
            self.stop_string, self._held = self._stops[spelling], ""
            return text[:start]
        opens_stop = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        start = next(opens_stop, len(text)) if self._stops else len(text)
        self._held = text[start:]
        return text[:start]
