"""Random matrices in every packing, with the float32 weights that they stand for by an account of the tests' own."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jax_moe_offload as jmo
from jax_moe_offload.ops.tiled import Tiled
from jax_moe_offload.store.formats import BLOCKED, Format
from jax_moe_offload.store.tiles import tiled_bytes, write_tiles
from support import ggufs

BLOCKS = {"int8": (1, 64), "int4": (1, 32), "fp8": (128, 128), "mxfp4": (1, 32), "nvfp4": (1, 16)}
# The columns of a group, or None for a whole row; the scales' dtype; and whether there are zero points.
GROUPS = {
    "uint4": (16, "bfloat16", False),
    "uint8": (32, "float32", True),
    "int8_groups": (None, "bfloat16", False),
    "fp8_groups": (None, "float32", False),
    "gptq4": (128, "float16", True),
    "gptq8": (64, "float16", False),
    "awq4": (64, "float16", True),
}
PACKINGS = [*BLOCKS, *GROUPS, *BLOCKED]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fitting(packing, size):
    """The nearest size at or above this that the packing can have."""
    step = _gguf_type(packing)[1] if packing in BLOCKED else (GROUPS[packing][0] or 1) if packing in GROUPS else 1
    return size + -size % step


def random_packed(rng, packing, experts, rows, columns):
    """Every code at random. The weights of a row have a norm of about one."""
    if packing in BLOCKED:
        return _gguf(rng, packing, experts, rows, columns)
    bits = 8 if "8" in packing else 4
    codes = rng.integers(0, 2**bits, (experts, rows, columns), np.uint8)
    group, dtype, has_zeros = GROUPS.get(packing, (None, "float32" if packing == "fp8" else "bfloat16", False))
    down, across = BLOCKS.get(packing, (1, group or columns))
    blocks = experts, -(-rows // down), -(-columns // across)

    def spread(array):
        return array.astype(np.float32).repeat(down, axis=1).repeat(across, axis=2)[:, :rows, :columns]

    others = {"zeros": rng.integers(2**bits // 4, 3 * 2**bits // 4, blocks, np.uint8)} if has_zeros else {}
    if packing.startswith("fp8"):
        codes[codes & 127 == 127] = 1  # The two NaNs.
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    elif packing.endswith("fp4"):
        values = E2M1[codes].astype(np.float32)
    elif packing.startswith("int"):
        values = (codes ^ 2 ** (bits - 1)).astype(np.float32) - 2 ** (bits - 1)
    else:
        values = codes - (spread(others["zeros"]) if has_zeros else np.float32(2 ** (bits - 1)))
    factors = (rng.uniform(0.5, 1.5, blocks) / values.std() / columns**0.5).astype(np.float32)
    if packing == "mxfp4":
        scales = (np.log2(factors).round() + 127).astype(np.uint8)
        factors = np.exp2(scales - 127.0)
    elif packing == "nvfp4":
        others["factors"] = factors.mean(axis=(1, 2), keepdims=True)
        scales = (factors / others["factors"]).astype(ml_dtypes.float8_e4m3fn)
        factors = scales.astype(np.float32) * others["factors"]
    else:
        # A zero point times its scale is exact in float32 only if the scale has bits to spare.
        scales = factors = (factors.astype(np.float16) if has_zeros else factors).astype(np.dtype(dtype))
    return jmo.Packed(packing, _stored(packing, codes, bits), scales, **others), values * spread(factors)


def first_of(packed):
    arrays = {name: value[0] for name, value in vars(packed).items() if isinstance(value, np.ndarray)}
    return jmo.Packed(packed.packing, **arrays)


def in_int8(x):
    """What activations stand for once they are quantized, in blocks of 32."""
    blocks = np.pad(x.astype(np.float32), ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    largest = np.abs(blocks).max(axis=-1, keepdims=True) + np.float32(1e-30)
    return (np.rint(blocks * (127 / largest)) * (largest.astype(np.float64) / 127)).reshape(len(x), -1)[:, : x.shape[1]]


def _stored(packing, codes, bits):
    def in_bytes(codes):
        codes = np.pad(codes, ((0, 0), (0, 0), (0, codes.shape[2] % 2 * (bits == 4))))
        return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4

    experts, rows, columns = codes.shape
    if packing == "awq4":
        words = codes.swapaxes(1, 2).reshape(experts, columns, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return in_bytes(words.reshape(experts, columns, rows))
    if packing.startswith("gptq"):
        return np.ascontiguousarray(in_bytes(codes).view(np.int32).swapaxes(1, 2)).view(np.uint8)
    return in_bytes(codes)


def _gguf_type(packing):
    kind = packing.removesuffix("_blocks").upper()
    return kind, ggufs.TYPES[kind].block, ggufs.TYPES[kind].block_bytes


def _gguf(rng, packing, experts, rows, columns):
    """These are held to the gguf package's dequantiser."""
    kind, block_columns, block_bytes = _gguf_type(packing)
    blocks = rng.integers(0, 256, (experts, rows, columns // block_columns, block_bytes), np.uint8)

    def with_scales(size):
        scales = size * rng.uniform(0.5, 1.5, blocks.shape[:3])
        ggufs.set_scales(blocks, kind, scales * rng.choice([-1, 1], scales.shape))
        return ggufs.dequantize(blocks.reshape(experts, rows, -1), kind)

    weights = with_scales(1 / with_scales(1).std() / columns**0.5)
    return jmo.Packed(packing, blocks.reshape(experts, rows, -1)), weights


def random_tiled(rng, bands, columns, dtype, **fields):
    """A matrix with so many rows in each packing, and its weights."""
    pieces, weights, formats = [], [], []
    for packing, rows in bands.items():
        if packing in PACKINGS:
            packed, decoded = random_packed(rng, packing, 1, rows, columns)
            given, format = first_of(packed), packed.format(columns)
        else:
            decoded = (rng.standard_normal((1, rows, columns), np.float32) / 32).astype(jnp.dtype(packing))
            given, format = decoded[0], Format(packing)
        pieces.append(np.empty(tiled_bytes(format, rows, columns), np.uint8))
        write_tiles(given, (rows, columns), format, pieces[-1])
        weights.append(decoded[0].astype(np.float64)), formats.append((format, rows))
    return Tiled(np.concatenate(pieces), tuple(formats), columns, jnp.dtype(dtype), **fields), weights
