"""Turns tokens into text as they arrive."""

import itertools
from collections.abc import Mapping, Sequence

from jax_moe_offload.checkpoint import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_TOKENS = 16  # the most that are looked back on
_UNFINISHED_TOKENS = 3  # the most that an unfinished character has, in UTF-8


class Detokenizer:
    """Gives out whole characters only, though one may span several tokens.

    New tokens are decoded behind the last ones shown, since some tokenizers drop the space at the start of a text.
    tokenizers' `DecodeStream` would raise on a stray byte, and repeat a prompt that ends inside a character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._shown = self._context(prompt)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        self._held.append(token)
        text = self.held_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._shown, self._held = self._context(self._shown + self._held), []
        return text

    def held_text(self) -> str:
        """The text not yet given out, for when no more tokens will come."""
        before = self._tokenizer.decode(self._shown)
        after = self._tokenizer.decode(self._shown + self._held)
        if after.startswith(before):
            return after[len(before) :]
        # A prompt given as ids may end inside a character, which the new tokens then complete.
        cuts = (self._shown[: len(self._shown) - cut] for cut in range(min(_UNFINISHED_TOKENS, len(self._shown)) + 1))
        whole = max((self._tokenizer.decode(tokens).rstrip(_UNFINISHED) for tokens in cuts), key=len)
        if before.endswith(_UNFINISHED) and after.startswith(whole):
            return after[len(whole) :]
        # With byte fallback, one bad byte spoils its whole run of byte tokens, even those that were shown.
        return self._tokenizer.decode(self._held)

    def _context(self, tokens: Sequence[int]) -> list[int]:
        """The last whole character and what follows it. To start inside a character would spoil its run."""
        visible = (token for token in reversed(tokens) if token not in self._tokenizer.special_ids)
        tail = list(itertools.islice(visible, _PROMPT_TOKENS))[::-1]
        for end in range(len(tail), len(tail) - _UNFINISHED_TOKENS - 1, -1):
            for start in reversed(range(end)):
                text = self._tokenizer.decode(tail[start:end])
                if text and not text.endswith(_UNFINISHED):
                    return tail[start:]
        return tail


class MarkingDetokenizer(Detokenizer):
    """Gives out the tokens of `marks` as those texts, so that a reader can tell them from text that spells them."""

    def __init__(self, tokenizer: Tokenizer, marks: Mapping[int, str]) -> None:
        super().__init__(tokenizer, [])
        self._marks = marks

    def add(self, token: int) -> str:
        if token not in self._marks:
            return super().add(token)
        unfinished = self.held_text()
        self._shown, self._held = self._context([*self._shown, *self._held, token]), []
        return unfinished + self._marks[token]


class AnswerText:
    """An answer's text, up to its first stop string. What may be the start of one is held back."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str]) -> None:
        self.stop_string: str | None = None
        self._detokenizer, self._stops, self._held = detokenizer, stops, ""

    def add(self, token: int) -> str:
        """Returns the text that can now be shown."""
        return self._show(self._detokenizer.add(token))

    def finish(self) -> str:
        """Returns the rest, when no more tokens will come."""
        return "" if self.stop_string else self._show(self._detokenizer.held_text()) + self._held

    def _show(self, piece: str) -> str:
        text = self._held + piece
        # The one that ends first, so that the answer does not depend on how the text was cut into tokens.
        if found := [(text.index(stop) + len(stop), text.index(stop), stop) for stop in self._stops if stop in text]:
            _, start, self.stop_string = min(found)
            self._held = ""
            return text[:start]
        opens_stop = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        start = next(opens_stop, len(text)) if self._stops else len(text)
        self._held = text[start:]
        return text[:start]
