"""Tells the native store where to read each expert: in memory, or in the file behind a memory map."""

import os
import tempfile

import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.store.layer import LayerArrays


class Sources:
    """Reading a mapped file by offset keeps its pages out of this process's memory, and allows direct I/O."""

    def __init__(self, needs_files: bool) -> None:
        self._needs_files = needs_files
        self._files: dict[tuple[str, int], core.File] = {}

    def describe(self, layer: LayerArrays) -> tuple[list[list[core.PartSource]], list[np.ndarray]]:
        """Returns each expert's three parts, and the arrays that must live until the store has read those."""
        alive: list[np.ndarray] = []
        with _Spill() as spill:

            def tensor(array: np.ndarray) -> core.Tensor:
                if not array.flags.aligned and _mapping(array) is None:
                    array = array.copy()
                if any(stride < 0 or stride % array.itemsize for stride in array.strides):
                    array = np.array(array, order="C")
                file, start = self._locate(array)
                if file is None and self._needs_files:
                    array = np.ascontiguousarray(array)
                    file, start = spill.write(array)
                elif file is None:
                    alive.append(array)
                (rows, columns), (down, across) = array.shape, (stride // array.itemsize for stride in array.strides)
                return core.Tensor(core.DType[array.dtype.name], rows, columns, down, across, file, start)

            experts = [
                [
                    core.PartSource(tensor(matrices[expert]), None if biases is None else tensor(biases[expert]))
                    for matrices, biases in zip(layer.matrices, layer.biases, strict=True)
                ]
                for expert in range(layer.shape.experts)
            ]
        return experts, alive

    def _locate(self, array: np.ndarray) -> tuple[core.File | None, int]:
        mapping = _mapping(array)
        if mapping is None:
            return None, array.ctypes.data
        path = os.fspath(mapping.filename or "")
        key = path, os.stat(path).st_ino
        if key not in self._files:
            self._files[key] = core.File(path)
        return self._files[key], mapping.offset + array.ctypes.data - mapping.ctypes.data


def _mapping(array: np.ndarray) -> np.memmap | None:
    """The read-only map of a named file that `array` is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    mapped = isinstance(array, np.memmap) and array.mode == "r" and array.filename and os.path.exists(array.filename)
    return array if mapped else None  # type: ignore[return-value]


class _Spill:
    """A temporary file for arrays that a disk store was given in memory. It goes when the store closes it."""

    def __init__(self) -> None:
        self._writer: tempfile._TemporaryFileWrapper[bytes] | None = None

    def __enter__(self) -> "_Spill":
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def write(self, array: np.ndarray) -> tuple[core.File, int]:
        if self._writer is None:
            self._writer = tempfile.NamedTemporaryFile(prefix="jax-moe-offload-")  # noqa: SIM115
            self._file = core.File(self._writer.name)
        self._writer.write(bytes(-self._writer.tell() % 4))
        start = self._writer.tell()
        self._writer.write(array.reshape(-1).view(np.uint8).data)
        return self._file, start
