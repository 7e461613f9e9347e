"""A block-diagonal dense layer: each group of x's columns is multiplied by its own share of the matrix's rows."""

import math

import jax
import jax.numpy as jnp

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import linear
from jax_moe_offload.ops.tiled import Matrix, Tiled, as_floats, describe_bands, stored

_CHUNK_ROWS = 128  # of a block of the kernel for a chunk


def reference(x: jax.Array, matrix: Matrix, runtime: Runtime) -> jax.Array:
    parts = zip(jnp.unstack(x, axis=-2), jnp.split(as_floats(matrix, runtime), x.shape[-2]), strict=True)
    return jnp.concatenate([linear.linear(own, rows, runtime) for own, rows in parts], axis=-1)


def supports(runtime: Runtime, tokens: int, groups: int, matrix: Matrix) -> bool:
    """The kernels take a matrix in one format."""
    rows, columns = matrix.shape
    if columns % core.ROW_MULTIPLE or (isinstance(matrix, Tiled) and len(matrix.bands) > 1):
        return False
    if linear.supports(runtime, tokens, matrix):
        return rows // groups % core.BAND_ROWS == 0
    return linear.chunk_counts(runtime, tokens, matrix) is not None and rows // groups % _CHUNK_ROWS == 0


def grouped_linear(x: jax.Array, matrix: Matrix, runtime: Runtime) -> jax.Array:
    """From `[..., groups, in]` in the model's dtype to float32 `[..., groups * out]`."""
    tokens, groups = math.prod(x.shape[:-2]), x.shape[-2]
    if not supports(runtime, tokens, groups, matrix):
        return reference(x, matrix, runtime)
    counts = None if linear.supports(runtime, tokens, matrix) else linear.chunk_counts(runtime, tokens, matrix)
    return runtime.call(
        "grouped_linear",
        inputs={"x": x.reshape(tokens, groups, -1)},
        early={"counts": counts},
        weights={"matrix": stored(matrix)},
        results={"y": jax.ShapeDtypeStruct((*x.shape[:-2], matrix.shape[0]), jnp.float32)},
        matrix_bands=describe_bands(matrix),
        int8_activations=isinstance(matrix, Tiled) and matrix.int8_activations,
    )["y"]
