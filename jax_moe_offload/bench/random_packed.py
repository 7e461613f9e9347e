"""Packed matrices of random codes, with scales that give them about the spread of trained weights."""

import functools
import math

import jax.numpy as jnp
import numpy as np

from jax_moe_offload.store import Packed, dequantize
from jax_moe_offload.store.formats import BLOCKED, NAMED, Format

# Where a GGUF block has its float16 scales, and their ratio, which centres the weights.
_HALVES: dict[str, dict[int, float]] = {
    "q4_1": {0: 1, 2: -7.5},
    "q5_1": {0: 1, 2: -15.5},
    "q2_k": {80: 1, 82: 1.5},
    "q3_k": {108: 1},
    "q4_k": {0: 1, 2: 7.5},
    "q5_k": {0: 1, 2: 15.5},
    "q6_k": {208: 1},
}


def random_packed(format: Format, rows: int, columns: int, experts: int | None = None) -> Packed:
    """With `experts`, they are overlapping windows on one array, since drawing each would take minutes."""
    unit = 2.0**-10
    spread = float(dequantize(_matrices(format, 64, columns, None, unit), (64, columns)).std())
    return _matrices(format, rows, columns, experts, unit * columns**-0.5 / spread)


def _matrices(format: Format, rows: int, columns: int, experts: int | None, scale: float) -> Packed:
    (code_rows, row_bytes), scale_shape = format.shapes(rows, columns)
    codes = _noise((code_rows + (experts or 0)) * row_bytes).reshape(-1, row_bytes).copy()
    if format.packing.startswith("fp8"):
        codes &= 0xFE  # No NaN.
    elif format.packing in BLOCKED:
        _set_scales(format.packing, codes.reshape(-1, NAMED[format.packing].block_bytes), scale)

    arrays = {}
    if format.packing == "nvfp4":
        arrays = {
            "scales": np.ones(scale_shape or (), jnp.float8_e4m3fn),
            "factors": np.full((1, 1), scale, np.float32),
        }
    elif format.packing == "nvfp4_blocks":
        arrays = {"factors": np.full((1, 1), scale, np.float32)}
    elif scale_shape and format.packing == "mxfp4":
        arrays = {"scales": np.full(scale_shape, _e8m0(scale), np.uint8)}
    elif scale_shape:
        arrays = {"scales": np.full(scale_shape, scale, jnp.dtype(format.scale_dtype or "bfloat16"))}
        arrays |= {"zeros": np.full(scale_shape, 128 if "8" in format.packing else 8, np.uint8)} if format.zeros else {}
    if experts is None:
        return Packed(format.packing, codes, **arrays)
    windows = [codes[expert : expert + code_rows] for expert in range(experts)]
    return Packed(format.packing, windows, **{name: [array] * experts for name, array in arrays.items()})


def _set_scales(packing: str, blocks: np.ndarray, scale: float) -> None:
    if packing == "mxfp4_blocks":
        blocks[:, 0] = _e8m0(scale)
    elif packing == "nvfp4_blocks":  # The matrix's factor sets the spread.
        blocks[:, :4] = np.ones(1, jnp.float8_e4m3fn).view(np.uint8)
    elif packing == "iq1_m":  # Its float16 is in the top nibbles of the last four 16-bit words.
        nibbles = np.array(scale, np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (nibbles << 4).astype(np.uint8)
    else:
        for at, ratio in _HALVES.get(packing, {0: 1}).items():
            blocks[:, at : at + 2] = np.array([scale * ratio], np.float16).view(np.uint8)


def _e8m0(scale: float) -> int:
    return round(math.log2(scale)) + 127


def _noise(size: int) -> np.ndarray:
    return np.resize(_drawn(), size)


@functools.cache
def _drawn() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, 4_000_037, np.uint8)
