"""A model's GGUF files as one: the metadata of the first, and the tensors of all."""

import functools
import threading
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import changed, check_file, damaged, file_version
from jax_moe_offload.checkpoint.gguf.header import Header, Tensor, read_header
from jax_moe_offload.checkpoint.gguf.locate import Location
from jax_moe_offload.errors import CheckpointError


class Files:
    """Reads every header at once. Files on the Hub are fetched when the bytes of a tensor are first asked for.

    Attributes:
        metadata: by GGUF's keys.
        tensors: by GGUF's names.
    """

    def __init__(self, location: Location) -> None:
        self.origin = location.origin(location.parts[0])
        self.tensors: dict[str, Tensor] = {}
        self._location = location
        self._part_of: dict[str, str] = {}
        self._opened: dict[str, _File] = {}
        self._fetching = threading.Lock()
        for index, part in enumerate(location.parts):
            header = self._read_header(part)
            metadata = Config(header.metadata, location.origin(part))
            self._check_place(metadata, index)
            if index == 0:
                self.metadata = metadata
            if repeated := header.tensors.keys() & self.tensors.keys():
                raise damaged(location.origin(part), f"it has {min(repeated):.100}, and so has an earlier part")
            self.tensors |= header.tensors
            self._part_of |= dict.fromkeys(header.tensors, part)
        if (count := self.metadata.integer("split.tensors.count", len(self.tensors), least=0)) != len(self.tensors):
            raise damaged(self.origin, f"it claims {count} tensors, and its parts have {len(self.tensors)}")

    @property
    def location(self) -> Location:
        return self._location

    def view(self, name: str) -> np.ndarray:
        """A tensor's bytes as a read-only view of its file. Nothing is read until it is touched."""
        tensor = self.tensors[name]
        return self._file_of(name).mapping[tensor.begin : tensor.end]

    def read(self, name: str) -> np.ndarray:
        """A copy of them. It bypasses the mapping, whose pages would count as the process's memory for good."""
        tensor, file = self.tensors[name], self._file_of(name)
        try:
            return np.fromfile(file.path, np.uint8, count=tensor.end - tensor.begin, offset=tensor.begin)
        finally:
            file.check_unchanged()

    def check_unchanged(self) -> None:
        for file in list(self._opened.values()):
            file.check_unchanged()

    def versions(self) -> list[tuple[int, ...] | None]:
        return [file.version for _, file in sorted(self._opened.items())]

    def _read_header(self, part: str) -> Header:
        folder, origin = self._location.folder, self._location.origin(part)
        if (snapshot := self._location.on_hub(part)) is not None:
            return read_header(functools.partial(snapshot.read, part), snapshot.sizes[part], origin)
        if not folder.has(part):
            if folder.snapshot and folder.snapshot.failure:
                raise folder.lacks(part, "download it")
            raise CheckpointError(f"{origin} is missing; a split GGUF needs all {len(self._location.parts)} parts")
        return self._open(part)

    def _open(self, part: str) -> Header:
        self._opened[part], header = _File.open(self._location.folder.path / part)
        return header

    def _check_place(self, metadata: Config, index: int) -> None:
        """A file that `llama-gguf-split` has merged has a count of 0."""
        parts = self._location.parts
        place = metadata.integer("split.no", 0, least=0), metadata.integer("split.count", 1, least=0) or 1
        if place != (index, len(parts)):
            raise CheckpointError(
                f"{self._location.origin(parts[index])} is part {place[0] + 1} of {place[1]} by its header, but"
                f" {index + 1} of {len(parts)} by its name; keep the names that the files came with, such as"
                " model-00001-of-00002.gguf"
            )

    def _file_of(self, name: str) -> "_File":
        with self._fetching:
            if absent := [part for part in self._location.parts if part not in self._opened]:
                self._location.folder.fetch(absent)
            for part in absent:
                expected = {held: self.tensors[held] for held, holder in self._part_of.items() if holder == part}
                if self._open(part).tensors != expected:
                    raise changed(self._opened.pop(part).path)
        return self._opened[self._part_of[name]]


class _File(NamedTuple):
    path: Path
    version: tuple[int, ...] | None
    mapping: np.memmap

    @classmethod
    def open(cls, path: Path) -> tuple[Self, Header]:
        def read(begin: int, end: int) -> bytes:
            return np.fromfile(path, np.uint8, count=end - begin, offset=begin).tobytes()

        version = file_version(path)
        header = read_header(read, check_file(path), str(path))
        file = cls(path, version, np.memmap(path, np.uint8, mode="r"))
        file.check_unchanged()
        return file, header

    def check_unchanged(self) -> None:
        if file_version(self.path) != self.version:
            raise changed(self.path)
