"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from jax_moe_offload.checkpoint import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_TOKENS = 4


class Detokenizer:
    """Gives out whole characters only, though one may span several tokens.

    New tokens are decoded behind the last ones shown, since some tokenizers drop the space at the start of a text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._shown = list(prompt[-_PROMPT_TOKENS:])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        self._held.append(token)
        text = self.held_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._shown, self._held = self._held, []
        return text

    def held_text(self) -> str:
        """The text not yet given out, for when no more tokens will come."""
        before = self._tokenizer.decode(self._shown)
        after = self._tokenizer.decode(self._shown + self._held)
        # A prompt given as ids may end inside a character, which the new tokens then complete.
        return after[len(before if after.startswith(before) else before.rstrip(_UNFINISHED)) :]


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
