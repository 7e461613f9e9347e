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
