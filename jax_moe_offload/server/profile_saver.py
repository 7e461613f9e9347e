"""Keeps a running server's profile on disk, so that even one that is killed starts warm the next time."""

import time
import warnings
from pathlib import Path

from jax_moe_offload.generation import LLM

_SAVE_SECONDS = 60


class ProfileSaver:
    def __init__(self, llm: LLM, path: Path) -> None:
        self._llm, self._path = llm, path
        self._saved_choices, self._due = self._choices(), time.monotonic() + _SAVE_SECONDS

    def save_if_due(self) -> None:
        """Saves only while no request runs, since a save delays swaps."""
        if time.monotonic() >= self._due and not any(self._llm.activity()):
            self._due = time.monotonic() + _SAVE_SECONDS
            self.save()

    def save(self) -> None:
        """Writes the file, unless no expert has been chosen since the last save. A failed write only warns."""
        if (choices := self._choices()) == self._saved_choices:
            return
        try:
            self._llm.pool.save_profile(self._path)
            self._saved_choices = choices
        except (OSError, ValueError) as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)

    def _choices(self) -> int:
        stats = self._llm.pool.stats()
        return stats.hits + stats.misses
