"""Keeps a control token, such as `<think>`, apart from text that only spells it: in prompts, and in answers.

Both directions use lone surrogates as signs, since no valid text holds one.
"""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.checkpoint import Tokenizer

CUT = "\udbff"  # in a prompt: the text on each side is tokenized on its own
_FIRST_MARK = 0xD800


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = {text: token for text, token in tokenizer.added_tokens().items() if len(text) > 1}
        special = [text for text, token in added.items() if token in tokenizer.special_ids]
        # Other added tokens are ordinary vocabulary, such as runs of spaces.
        tags = [text for text in added if text[0] in "<[" and text[-1] in ">]"]
        self._special, self._control = (re.compile(f"(?=({_any_of(texts)}))") for texts in (special, special + tags))
        self._newline = tokenizer.encode("\n", add_special_tokens=False)

    def escape(self, value: Any, only_special: bool = False) -> Any:
        """Puts a `CUT` inside each control token that a text, or any text within a list or dict, spells."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, only_special) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, only_special) for item in value]
        if not isinstance(value, str):
            return value
        # Before the last character, where tokenizers mostly cut such a text anyway.
        cuts = {found.end(1) - 1 for found in (self._special if only_special else self._control).finditer(value)}
        return CUT.join(value[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(value)]))

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(CUT)
        ids = self._tokenizer.encode(first, add_special_tokens=False)
        for piece in others:
            cancellation_point()
            ids += self._continuation(piece)
        return ids

    def _continuation(self, piece: str) -> list[int]:
        """Some tokenizers put a space before any text that they encode. A newline takes that space instead."""
        ids = self._tokenizer.encode("\n" + piece, add_special_tokens=False)
        if ids[: len(self._newline)] == self._newline:
            return ids[len(self._newline) :]
        return self._tokenizer.encode(piece, add_special_tokens=False)


class Marks:
    """In an answer's text, one character stands for each of a format's markers that the tokenizer has as a token.

    Attributes:
        token_ids: of those markers, by their text.
        by_id: their characters.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        added = tokenizer.added_tokens()
        self.token_ids = {marker: added[marker] for marker in markers if marker in added}
        self._by_text = {marker: chr(_FIRST_MARK + index) for index, marker in enumerate(self.token_ids)}
        self.by_id = {self.token_ids[marker]: mark for marker, mark in self._by_text.items()}
        self._shown = {ord(mark): tokenizer.decode([token]) for token, mark in self.by_id.items()}

    def of(self, marker: str) -> str:
        """How a marker appears in the text."""
        return self._by_text.get(marker, marker)

    def shown(self, text: str) -> str:
        """The text as the tokenizer decodes it, which is without special tokens."""
        return text.translate(self._shown)

    def stops(self, stops: Sequence[str]) -> list[str]:
        """Adds the form that each stop string has where the model writes its markers as tokens."""
        marked = list(stops)
        for mark, shown in self._shown.items():
            marked = [stop.replace(shown, chr(mark)) if shown else stop for stop in marked]
        return list(dict.fromkeys([*stops, *marked]))


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the shortest of these texts. It is a trie, since a tokenizer may reserve a thousand tokens."""
    branches = []
    for first, group in itertools.groupby(sorted(set(texts)), lambda text: text[:1]):
        if not first:
            return ""
        alike = list(group)
        shared = os.path.commonprefix(alike)  # noqa: RUF071  (These are no paths.)
        branches.append(re.escape(shared) + _any_of(text[len(shared) :] for text in alike))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
