"""A temporary file for the arrays that a disk store was given in memory."""

import contextlib
import io
import mmap
import os
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jax_moe_offload.native import core, machine


def spill_folder() -> Path:
    return Path(tempfile.gettempdir())


def spill_room() -> int:
    """The free bytes in the temporary folder, or 0 if that is in RAM, as /tmp is on many systems."""
    return 0 if machine.is_in_ram(spill_folder()) else shutil.disk_usage(spill_folder()).free


class Spill:
    """The file has no name, so it cannot be left behind. Any threads may append at once."""

    def __init__(self) -> None:
        self._folder, self._size = spill_folder(), 0
        self._lock = threading.Lock()
        self._buffers: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()  # A new one would fault in every page.
        with self._naming_folder():
            descriptor, path = tempfile.mkstemp(prefix="jax-moe-offload-", dir=self._folder)
        self._writer = self._direct = io.FileIO(descriptor, "w")
        try:
            self.file = core.File(path)  # Only a file that is empty when it is opened may be written to.
            with contextlib.suppress(OSError):  # Some file systems have no direct writes.
                self._direct = io.FileIO(os.open(path, os.O_WRONLY | os.O_DIRECT), "w")
        finally:
            os.unlink(path)

    def append(self, array: np.ndarray) -> int:
        """Writes a small contiguous array, and returns where it starts."""
        data = array.reshape(-1).view(np.uint8)
        start = self._reserve(len(data), array.itemsize)
        with self._naming_folder():
            _write(self._writer, data, start)
        return start

    def append_record(self, size: int, fill: Callable[[np.ndarray], object]) -> int:
        """`append` for the bytes that `fill` puts in its argument. They are aligned, and bypass the page cache."""
        padded, buffer = size + -size % core.READ_ALIGNMENT, np.empty(0, np.uint8)
        with contextlib.suppress(queue.Empty):
            buffer = self._buffers.get_nowait()
        if len(buffer) < padded:
            buffer = _huge_pages(padded)
        fill(buffer[:size])
        start = self._reserve(padded, core.READ_ALIGNMENT)
        with self._naming_folder():
            try:
                _write(self._direct, buffer[:padded], start)
            except OSError:  # If the cause was not the direct write, this meets it again.
                _write(self._writer, buffer[:padded], start)
        self._buffers.put(buffer)
        return start

    def close(self) -> None:
        """Ends the writing. `file` stays readable."""
        self._direct.close()
        self._writer.close()

    def _reserve(self, size: int, alignment: int) -> int:
        with self._lock:
            start = self._size + -self._size % alignment
            self._size = start + size
        return start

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


def _huge_pages(size: int) -> np.ndarray:
    """A buffer in huge pages, since a disk takes only so many scattered pages in one request."""
    pages = mmap.mmap(-1, size + -size % (2 << 20), mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A refusal costs only speed.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _write(file: io.FileIO, data: np.ndarray, start: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file.fileno(), data[done:].data, start + done)
