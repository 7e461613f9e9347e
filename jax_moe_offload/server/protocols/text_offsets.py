"""Where each token of a completion stands in its text."""

import copy
from typing import Self

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.engine.text import Detokenizer


class TextOffsets:
    """It is given a choice's tokens in order. With `echo`, those and the text begin with the prompt's."""

    def __init__(self, tokenizer: Tokenizer, prompt: str | list[int], echo: bool) -> None:
        self._tokenizer, self._ids = tokenizer, tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self._in_prompt: list[int] = []
        self._count = self._length = 0  # tokens, and characters
        if echo and isinstance(prompt, str):  # It is echoed as it was given, with any special tokens that it spells.
            self._in_prompt, self._length = _starts(tokenizer.spans(prompt)), len(prompt)
        elif echo:
            from_start = TextOffsets(tokenizer, [], echo=False)
            self._in_prompt, self._length = list(map(from_start.add, self._ids)), len(tokenizer.decode(self._ids))
        self._detokenizer = Detokenizer(tokenizer, self._ids)

    def fork(self) -> Self:
        """A copy for another choice with the same prompt. Call it before the first `add`."""
        other = copy.copy(self)
        other._detokenizer = Detokenizer(self._tokenizer, self._ids)
        return other

    def add(self, token: int) -> int:
        self._count += 1
        if self._count <= len(self._in_prompt):
            return self._in_prompt[self._count - 1]
        offset = self._length + len(self._detokenizer.held_text())
        self._length += len(self._detokenizer.add(token))
        return offset


def _starts(spans: list[tuple[int, int]]) -> list[int]:
    """Each token's offset. The tokenizer's span may omit a leading space, and one character's tokens share a span."""
    starts, reached = [], 0
    for start, end in spans:
        starts.append(min(start, reached) if end else reached)
        reached = max(reached, end)
    return starts
