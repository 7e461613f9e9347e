"""Keeps prefixes in files, so that they outlive the process.

A file holds one page, or one snapshot. Its name is a digest of the model's identity and of all the tokens up to its
end, so no token is stored, and no other model or setting can find it. Its last four bytes are a checksum of its name
and of all the others. The format's version is in the folder's name.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jax_moe_offload.checkpoint.folder import expanded

VERSION = 1
MOST_BYTES = 16 << 30  # for all models together
_FREE_BYTES = 2 << 30  # No file is saved that would leave less than this free on the disk.
_CHECKSUM_BYTES = 4


def private_folder(parent: str | os.PathLike[str]) -> Path:
    """The folder for this version's files, which only this user can enter. It is made if need be."""
    folder = expanded(parent) / f"prefixes-v{VERSION}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (status := folder.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError("it is a link, or another user's")
        folder.chmod(0o700)
    except OSError as error:
        reason = error.strerror or error
        raise ValueError(f"prefix_folder cannot use {folder}: {reason}; give a folder of your own") from None
    return folder.absolute()


class PrefixFolder:
    """Other processes may use the folder too. Any file may be missing or damaged, which costs only time."""

    def __init__(self, folder: Path, identity: bytes) -> None:
        self._folder, self._identity, self._has_failed = folder, identity, False

    def names(self, tokens: np.ndarray, lengths: Iterable[int], suffix: str) -> dict[int, str]:
        """The file for each of these prefixes, by its length."""
        digest, names, done = hashlib.sha256(self._identity), {}, 0
        for length in sorted(lengths):
            digest.update(tokens[done:length].tobytes())
            names[length], done = f"{length}-{digest.hexdigest()}.{suffix}", length
        return names

    def has(self, name: str) -> bool:
        return os.path.isfile(self._folder / name)

    def read(self, name: str, size: int) -> np.ndarray | None:
        """The file's `size` bytes, or None. A damaged file is removed, so that it can be written again."""
        path = self._folder / name
        with contextlib.suppress(OSError):
            data = np.fromfile(path, np.uint8, size + _CHECKSUM_BYTES + 1)
            if data[size:].tobytes() == _checksum(name, data[:size]):
                return data[:size]
            path.unlink()
        return None

    def write(self, name: str, data: np.ndarray) -> None:
        path = self._folder / name
        try:
            if shutil.disk_usage(self._folder).free < _FREE_BYTES + data.nbytes:
                raise OSError("its disk is nearly full")
            with open(path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines([data.data, _checksum(name, data)])
        except OSError as error:
            with contextlib.suppress(OSError):
                path.unlink()
            if not self._has_failed:
                reason = error.strerror or error
                warnings.warn(f"a prefix was not saved in {self._folder}: {reason}", RuntimeWarning, stacklevel=1)
            self._has_failed = True

    def renew(self, names: Iterable[str]) -> None:
        """Marks these files as just used, and the first as the most recent, so that a prefix loses its end first."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(now, now - 1000 * index))

    def make_room(self, sizes: Iterable[int]) -> None:
        """Removes the least recently used files, until new ones of these sizes fit within `MOST_BYTES`."""
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in files) + sum(size + _CHECKSUM_BYTES for size in sizes) - MOST_BYTES
        for path, status in files:
            if excess <= 0:
                return
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= status.st_size

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._folder.glob("[0-9]*-*.*"):
            with contextlib.suppress(OSError):
                yield path, path.stat()


def _checksum(name: str, data: np.ndarray) -> bytes:
    return zlib.crc32(data.data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)
