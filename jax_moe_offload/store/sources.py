"""Tells the native store where to read each expert: in memory, or in the file behind a memory map."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.store.part import Part, readable, tensor_at
from jax_moe_offload.store.quantize import quantize_part
from jax_moe_offload.store.shape import ExpertShape
from jax_moe_offload.store.spill import Spill


class RecordInFile(NamedTuple):
    file: core.File
    start: int


class Sources:
    """Reading a mapped file by offset keeps its pages out of this process's memory, and allows direct I/O."""

    def __init__(self, needs_files: bool) -> None:
        self.cached = True  # whether the files that are opened from now on are read through the page cache
        self._needs_files = needs_files
        self._files: dict[int, tuple[np.memmap, core.File | None]] = {}
        self._spill: Spill | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def describe(
        self, expert: list[Part], shape: ExpertShape, layer: int
    ) -> Iterator[list[core.PartSource] | RecordInFile]:
        """An expert's parts, which are valid inside the block. Any thread may call it.

        Weights that have to be written to a file go there as a record, which is then read with no conversion.
        """
        alive: list[np.ndarray] = []

        def tensor(array: np.ndarray, spills: bool = False) -> core.Tensor:
            array = _readable(array)
            file, start = self.locate(array)
            if file is None and spills:
                array = np.ascontiguousarray(array)
                file, start = self._spilling.file, self._spilling.append(array)
            alive.append(array)
            return tensor_at(array, file, start)

        parts = []
        described = list(zip(expert, shape.formats_of(layer), shape.packings(layer), strict=True))
        for part, format, packing in described if shape.gated else described[1:]:
            if format.is_packed and not part.is_packed:
                part = quantize_part(part, tensor(part.weights), format)
            parts.append((part._replace(weights=_readable(part.weights)), packing))
        in_place = self._needs_files and all(self.locate(part.weights)[0] for part, _ in parts)
        sources = [part.source(packing, functools.partial(tensor, spills=in_place)) for part, packing in parts]
        sources = sources if shape.gated else [sources[0], *sources]
        if in_place or not self._needs_files:
            yield sources
        else:
            kind = shape.kind(layer)
            start = self._spilling.append_record(
                kind.offset(3), lambda record: core.pack_record(shape.native, kind, sources, record.ctypes.data)
            )
            yield RecordInFile(self._spilling.file, start)

    def close(self) -> None:
        """Leaves the files to the native store, which closes them with the pool."""
        self._files.clear()
        spill, self._spill = self._spill, None
        if spill is not None:
            spill.close()

    def locate(self, array: np.ndarray) -> tuple[core.File | None, int]:
        """The file that an array is mapped from and its offset there, or else None and its address."""
        mapping = _mapping(array)
        if mapping is not None:
            with self._lock:
                if id(mapping) not in self._files:
                    opened = None if _is_replaced(mapping) else core.File(str(mapping.filename), self.cached)
                    self._files[id(mapping)] = mapping, opened
                if file := self._files[id(mapping)][1]:
                    return file, mapping.offset + array.ctypes.data - mapping.ctypes.data
        return None, array.ctypes.data

    @property
    def _spilling(self) -> Spill:
        with self._lock:
            self._spill = self._spill or Spill()
            return self._spill


def _readable(array: np.ndarray) -> np.ndarray:
    return readable(array, in_file=_mapping(array) is not None)


def _mapping(array: np.ndarray) -> np.memmap | None:
    """The read-only map of a named file that `array` is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.mode == "r" and array.filename:
        return array
    return None


def _is_replaced(mapping: np.memmap) -> bool:
    """Whether the file's name now leads somewhere else. Without Linux's table of maps, that cannot be ruled out."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return True
    for line in lines:
        span, *_, name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split(b"-"))
        if start <= mapping.ctypes.data < end:
            return os.fsdecode(name) != os.path.realpath(str(mapping.filename))
    return True
