"""A temporary file for the arrays that a disk store was given in memory."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jax_moe_offload.native import core, machine


def spill_folder() -> Path:
    return Path(tempfile.gettempdir())


def spill_room() -> int:
    """How much could be moved out of RAM. Many systems keep /tmp in RAM."""
    return 0 if machine.is_in_ram(spill_folder()) else shutil.disk_usage(spill_folder()).free


class Spill:
    """The file has no name, so it cannot be left behind. Any threads may append at once."""

    def __init__(self) -> None:
        self._folder, self._size = spill_folder(), 0
        self._lock = threading.Lock()
        with self._naming_folder():
            descriptor, path = tempfile.mkstemp(prefix="jax-moe-offload-", dir=self._folder)
        self._writer = os.fdopen(descriptor, "wb", buffering=0)  # A buffer would fail again when it is closed.
        try:
            self.file = core.File(path)  # Only a file that is empty when it is opened may be written to.
        finally:
            os.unlink(path)

    def append(self, array: np.ndarray, alignment: int) -> int:
        """Writes a contiguous array, and returns where it starts."""
        data = array.reshape(-1).view(np.uint8).data
        with self._lock:
            start = end = self._size + -self._size % alignment
            self._size = start + len(data)
        with self._naming_folder():
            while end - start < len(data):
                end += os.pwrite(self._writer.fileno(), data[end - start :], end)
            os.posix_fadvise(self._writer.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)  # Starts the write-back.
        return start

    def close(self) -> None:
        """Ends the writing, so that no read has to wait for it, and frees its page cache. `file` stays readable."""
        with self._writer, self._naming_folder():
            os.fdatasync(self._writer.fileno())
            os.posix_fadvise(self._writer.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextlib.contextmanager
    def _naming_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f'host="disk" cannot write its experts to a temporary file in {self._folder}: {error.strerror};'
                " make room there, or set TMPDIR to a folder on a larger disk",
            ) from error
