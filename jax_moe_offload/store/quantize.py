"""Packs float weights as they load."""

import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.store.formats import Format
from jax_moe_offload.store.part import Part

QUANTIZE = ("int8", "int4")
QUANTIZE_DENSE = ("int8",)
_BITS_AND_GROUP = {"int8": (8, 64), "int4": (4, 32)}


def check_quantize(quantize: str | None, name: str = "quantize", known: tuple[str, ...] = QUANTIZE) -> None:
    if quantize is not None and quantize not in known:
        raise ValueError(f"{name}={quantize!r} is not available; use one of {list(known)}, or None")


def quantize_part(part: Part, weights: core.Tensor, format: Format) -> Part:
    """Packs a matrix of floats. `weights` describes `part.weights` to the native code."""
    (bits, group), (rows, columns) = _BITS_AND_GROUP[format.packing], part.weights.shape
    scales = np.empty((rows, -(-columns // group)), jnp.bfloat16)
    codes = np.empty((rows, scales.shape[1] * group * bits // 8), np.uint8)
    if not core.quantize(weights, bits, codes.ctypes.data, scales.ctypes.data):
        raise ValueError(f"quantize={format.packing!r} met a weight that is NaN or infinite; check the weights")
    return Part(codes[:, : format.shapes(rows, columns).codes[1]], part.bias, scales)
