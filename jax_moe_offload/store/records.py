"""Reads an expert back out of its record."""

from typing import NamedTuple

import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.store.shape import ExpertShape


class Expert(NamedTuple):
    """Gate, up and down in [out, in] order, and their float32 biases (zero if the pool has none)."""

    matrices: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]


def read_expert(pool: core.Pool, shape: ExpertShape, expert: int) -> Expert:
    """Copies the expert `layer * experts + id` from wherever it lives now."""
    layout = shape.native
    record = np.empty(shape.record_bytes, np.uint8)
    pool.read_record(expert, record.ctypes.data)
    matrices, biases = [], []
    for part, (rows, columns) in enumerate([(shape.width, shape.hidden)] * 2 + [(shape.hidden, shape.width)]):
        data = record[layout.part_offset(part) :]
        matrix = np.empty((layout.rows(part), layout.columns(part)), shape.dtype)
        if shape.packing:
            layout.dequantize(part, data.ctypes.data, matrix.ctypes.data)
        else:
            matrix = data[: matrix.nbytes].view(shape.dtype).reshape(matrix.shape)
        matrices.append(matrix[:rows, :columns])
        bias = data[layout.bias_offset(part) :][: 4 * rows]
        biases.append(bias.view(np.float32) if shape.biases else np.zeros(rows, np.float32))
    return Expert(tuple(matrices), tuple(biases))
