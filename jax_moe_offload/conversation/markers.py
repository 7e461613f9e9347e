"""Keeps a control token, such as `<think>`, apart from text in a prompt that only spells it."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.conversation.album import IMAGE_ID, MARK

CUT = "\udbff"  # The text on each side is tokenized on its own. No valid text holds a lone surrogate.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"  # around the token in DeepSeek-V4's tags


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, image_frame: tuple[str, ...] = ("", "")) -> None:
        """`image_frame` is the tokens before and after an image."""
        self._tokenizer, self._image_frame = tokenizer, image_frame
        added = {text: token for text, token in tokenizer.added_tokens().items() if len(text) > 1}
        special = [text for text, token in added.items() if token in tokenizer.special_ids]
        # Other added tokens are ordinary vocabulary, such as runs of spaces.
        tags = [text for text in added if text[0] in "<[" + _BAR and text[-1] in ">]" + _BAR]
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
        """An image's mark becomes its frame, with `IMAGE_ID` for each of its tokens."""
        opening, closing = self._image_frame
        ids, start, before = list[int](), 0, ""
        for mark in MARK.finditer(text):
            ids += self._encode_text(before + text[start : mark.start()] + opening) + [IMAGE_ID] * int(mark[2])
            start, before = mark.end(), closing
        return ids + self._encode_text(before + text[start:])

    def _encode_text(self, text: str) -> list[int]:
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
