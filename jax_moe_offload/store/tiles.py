"""Single matrices in tiles, the one layout in which the kernels read packed weights."""

import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.store.formats import Format
from jax_moe_offload.store.packed import Packed
from jax_moe_offload.store.part import Part, as_any_float, converters, packed_shapes, readable, tensor_at
from jax_moe_offload.store.quantize import quantize_part

_SLAB_ROWS = 4096  # Only so many rows are quantized at once, since that takes a float32 copy of them.


def padded(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % core.BAND_ROWS, columns + -columns % core.ROW_MULTIPLE


def tiled_bytes(format: Format, rows: int, columns: int) -> int:
    return format.native.nbytes(*padded(rows, columns))


def write_tiles(matrix: np.ndarray | Packed, shape: tuple[int, int], format: Format, to: np.ndarray) -> None:
    """Fills the start of the bytes `to`. Floats are converted or quantized to `format`; a `Packed` must have it."""
    rows, columns = shape
    if isinstance(matrix, Packed):
        if matrix.format(columns) != format:
            raise ValueError(f"a matrix that was planned as {format!r} is packed as {matrix.format(columns)!r}")
        return _write(_checked(matrix, shape), shape, format, to)
    for first in range(0, rows, _SLAB_ROWS):
        part = Part(readable(as_any_float("a matrix", matrix[first : first + _SLAB_ROWS])))
        slab = len(part.weights), columns
        if format.is_packed:
            part = quantize_part(part, _in_memory(part.weights), format)
        _write(part, slab, format, to[tiled_bytes(format, first, columns) :])


def dequantize(matrix: Packed, shape: tuple[int, int]) -> np.ndarray:
    """The float32 weights of one matrix of `shape`, as the kernels decode them."""
    format = matrix.format(shape[1])
    tiles, weights = np.empty(tiled_bytes(format, *shape), np.uint8), np.empty(padded(*shape), np.float32)
    write_tiles(matrix, shape, format, tiles)
    format.native.dequantize(*weights.shape, tiles.ctypes.data, weights.ctypes.data)
    return weights[: shape[0], : shape[1]]


def _checked(matrix: Packed, shape: tuple[int, int]) -> Part:
    arrays = {
        name: convert(name, np.asarray(getattr(matrix, name)))
        for name, convert in converters(matrix.packing).items()
        if getattr(matrix, name) is not None
    }
    needed = packed_shapes(matrix.format(shape[1]), *shape, arrays["scales"].shape[-1] if "scales" in arrays else 0)
    for name, array in arrays.items():
        if array.shape != needed[name]:
            raise ValueError(f"{name} has shape {list(array.shape)}; it needs {list(needed[name] or ())}")
    arrays = {name: readable(array) for name, array in arrays.items()}
    return Part(arrays.pop("codes"), **arrays)


def _write(part: Part, shape: tuple[int, int], format: Format, to: np.ndarray) -> None:
    assert len(to) >= tiled_bytes(format, *shape)
    part.source(format.native, _in_memory).write(*shape, *padded(*shape), to.ctypes.data)


def _in_memory(array: np.ndarray) -> core.Tensor:
    return tensor_at(array, None, array.ctypes.data)
