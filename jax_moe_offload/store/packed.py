"""Weights in 8 or 4 bits, which stay so in RAM, over PCIe and in the slots."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core

PACKINGS = ("int8", "int4", "fp8", "mxfp4")
QUANTIZE = ("int8", "int4")

# One array with the experts along its first axis, or an array for each expert.
Arrays = np.ndarray | jax.Array | Sequence[np.ndarray | jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """One of gate, up and down for all of a layer's experts, in "out_in" order. A weight is its code times its scale.

    | packing | codes [E, out, bytes of a row]       | scales [E, blocks down, blocks across] | block     |
    | "int8"  | two's complement                     | floats, kept as bfloat16               | 1 x 64    |
    | "int4"  | two's complement, low half first     | floats, kept as bfloat16               | 1 x 32    |
    | "fp8"   | e4m3                                 | floats, kept as float32                | 128 x 128 |
    | "mxfp4" | e2m1, low half first                 | uint8 s, standing for 2 ** (s - 127)   | 1 x 32    |

    Codes have any dtype of one byte. The last block of a row or column may be ragged.
    """

    packing: str
    codes: Arrays
    scales: Arrays

    def __post_init__(self) -> None:
        check_packing(self.packing)


class Encoding(NamedTuple):
    bits: int
    block_rows: int
    block_columns: int
    scale_bytes: int

    @staticmethod
    def of(packing: str) -> "Encoding":
        return Encoding(*core.encoding(core.Format[packing]))

    def code_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, -(-columns * self.bits // 8)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block_rows), -(-columns // self.block_columns)


def check_packing(packing: str) -> None:
    if packing not in PACKINGS:
        raise ValueError(f"packing={packing!r} is unknown; use one of {list(PACKINGS)}")


def check_quantize(quantize: str | None) -> None:
    if quantize is not None and quantize not in QUANTIZE:
        raise ValueError(f"quantize={quantize!r} is not available; use one of {list(QUANTIZE)}, or None")


def quantize_matrix(tensor: core.Tensor, shape: tuple[int, ...], packing: str) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales of a matrix of `shape`."""
    encoding = Encoding.of(packing)
    scales = np.empty(encoding.scale_shape(*shape), jnp.bfloat16)
    codes = np.empty(encoding.code_shape(shape[0], scales.shape[1] * encoding.block_columns), np.uint8)
    if not core.quantize(tensor, core.Format[packing], codes.ctypes.data, scales.ctypes.data):
        raise ValueError(f"quantize={packing!r} met a weight that is NaN or infinite; check the weights")
    return codes[:, : encoding.code_shape(*shape)[1]], scales
