"""Prompt lookup: guesses that a sequence goes on as it did after the longest earlier match of its latest tokens."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

SHORTEST_MATCH, LONGEST_MATCH = 2, 32  # In tokens. A search stops at the longest.
_PAIR_HASHES = 1 << 18

_Ids = TypeVar("_Ids", int, np.ndarray)


class Lookup:
    """Searches one sequence's prompt and answer.

    Attributes:
        length: how many of the latest tokens match, or 0 if there is no guess.
    """

    def __init__(self, prompt: np.ndarray, most_new_tokens: int) -> None:
        self._tokens = np.empty(len(prompt) + most_new_tokens, np.int32)
        self._tokens[: len(prompt)] = prompt
        self._prompt = self._known = len(prompt)
        self._source = self.length = 0  # The source is the position of the token that is expected next.
        # Most tokens of free text end a new pair. This table spares those a search, which would slow a quick model.
        self._has_pair = np.zeros(_PAIR_HASHES, bool)
        self._has_pair[_pair_hash(prompt[:-1].astype(np.int64), prompt[1:])] = True

    def follow(self, answer: list[int], observe: Callable[[int, bool], None]) -> None:
        """Adds the answer's new tokens. For each guess, `observe` gets the match's length and if it was right."""
        may_match = False
        for token in answer[self._known - self._prompt :]:
            if self.length:
                is_right = token == self._tokens[self._source]
                observe(self.length, bool(is_right))
                self._source, self.length = self._source + 1, self.length + 1 if is_right else 0
            pair = _pair_hash(self._tokens.item(self._known - 1), token)
            may_match, self._has_pair[pair] = self._has_pair[pair], True
            self._tokens[self._known] = token
            self._known += 1
        if may_match and not self.length:
            self._search()

    def guess(self, count: int) -> tuple[int, np.ndarray]:
        """A position, and `count` tokens from there: known ones, and then the expected ones.

        The position moves in strides, so that the guess seldom changes: each change is a transfer to the device.
        """
        first = self._known - 1 - (self._known - 1) % (count // 2)
        expected = np.resize(self._tokens[self._source : self._known][:count], count)  # A short loop repeats.
        return first, np.concatenate([self._tokens[first : self._known], expected])[:count]

    def _search(self) -> None:
        """Finds the longest earlier match of the latest tokens. Among equals, the most recent wins."""
        tokens, last = self._tokens, self._known - 1
        ends, length = np.flatnonzero(tokens[:last] == tokens[last]), 1
        while length < LONGEST_MATCH and len(ends):
            longer = ends[ends >= length]
            if not len(longer := longer[tokens[longer - length] == tokens[last - length]]):
                break
            ends, length = longer, length + 1
        if length >= SHORTEST_MATCH:
            self._source, self.length = int(ends[-1]) + 1, length


def _pair_hash(first: _Ids, second: _Ids) -> _Ids:
    return (first * 40503 + second) % _PAIR_HASHES
