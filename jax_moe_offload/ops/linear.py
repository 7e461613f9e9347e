"""A dense layer: x `[..., in]` times a matrix `[out, in]`, plus a bias, summed and returned in float32."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, on_fixed_rows, precision_for
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.ops.tiled import Matrix, Tiled, as_floats, describe_bands, stored

TILED_ROWS = 64  # For more, a GPU multiplies by a packed matrix in 16 bits.
_MOST_RUNS = 128
_GPU_RANK_STEP = 16
_CELL_COLUMNS = 256  # see ffi/formats/tiles.h
_SPLITS, _MOST_SPLIT_ROWS, _FEWEST_SPLIT_COLUMNS = (8, 4, 2), 8192, 512  # the rows of all splits; the columns of each


class LowRank(NamedTuple):
    """A LoRA adapter. It is not merged into the matrix, and is float32, since 16 bits would lose a training step."""

    down: jax.Array  # [rank, in]
    up: jax.Array  # [out, rank]

    @staticmethod
    def padded_rank(rank: int, gpu: bool) -> int:
        """The next rank that suits the kernels. A GPU takes no other, and the CPU would pad it at every call."""
        return rank + -rank % (_GPU_RANK_STEP if gpu else core.ROW_MULTIPLE)

    def __call__(self, x: jax.Array, runtime: Runtime) -> jax.Array:
        return linear(linear(x, self.down, runtime), self.up, runtime)


class Affine(NamedTuple):
    """A projection's weights. They are callable, so that a Flax module can stand in their place."""

    matrix: Any
    bias: Any
    adapter: LowRank | None = None

    def __call__(self, x: jax.Array, runtime: Runtime) -> jax.Array:
        return linear(x, self.matrix, runtime, self.bias, self.adapter)


def reference(x: jax.Array, matrix: jax.Array) -> jax.Array:
    dtype = jnp.promote_types(x.dtype, matrix.dtype)
    axes = ((x.ndim - 1,), (1,)), ((), ())
    return jax.lax.dot_general(x.astype(dtype), matrix.astype(dtype), axes, precision_for(dtype), jnp.float32)


def supports(runtime: Runtime, rows: int, matrix: Matrix) -> bool:
    """The CPU workers take every call. On a GPU, these kernels are for a few tokens."""
    if not runtime.gpu:
        return runtime.cpu
    return rows <= TILED_ROWS if isinstance(matrix, Tiled) else rows <= DECODE_ROWS and matrix.dtype != jnp.float32


def linear(
    x: jax.Array, matrix: Matrix, runtime: Runtime, bias: jax.Array | None = None, adapter: LowRank | None = None
) -> jax.Array:
    """Rounds x to a plain matrix's dtype first. The bias may be longer than the result."""
    count, (outputs, inputs), tiled = math.prod(x.shape[:-1]), matrix.shape, isinstance(matrix, Tiled)
    rows, in_kernel = x.reshape(count, -1), supports(runtime, count, matrix)
    order = matrix.input_order if isinstance(matrix, Tiled) else None
    reordered_here = order and not (in_kernel and _kernel_reorders(runtime, len(order), inputs))
    if adapter is not None and (reordered_here or not (in_kernel and runtime.gpu)):
        return linear(x, matrix, runtime, bias) + adapter(x, runtime)
    if order and reordered_here:
        rows, order = rows.reshape(count, len(order), -1)[:, np.array(order)].reshape(count, -1), None
    if not (in_kernel and (tiled or (runtime.gpu and rows.dtype == jnp.float32))):
        rows = rows.astype(matrix.dtype)
    counts = None if in_kernel else chunk_counts(runtime, count, matrix)
    if not in_kernel and counts is None:
        y = on_fixed_rows(functools.partial(reference, matrix=as_floats(matrix, runtime)), rows)
        return (y if bias is None else y + bias[None, :outputs].astype(jnp.float32)).reshape(*x.shape[:-1], -1)
    array, (down, up) = stored(matrix), adapter or (None, None)
    if missing := -inputs % core.ROW_MULTIPLE:  # No published model has such a size.
        rows, array = _padded(rows, missing), array if tiled else _padded(array, missing)
        down = None if down is None else _padded(down, missing)
    splits = 1 if in_kernel or bias is not None else _splits(outputs, inputs)
    y = runtime.call(
        "linear" if in_kernel else "chunk_linear",
        inputs={"x": rows},
        early={} if in_kernel else {"counts": counts},
        weights={"matrix": array, "bias": bias, "down": down, "up": up},
        results={"y": jax.ShapeDtypeStruct((splits * count, outputs), jnp.float32)},
        blanks={"inner": None if down is None else jax.ShapeDtypeStruct((count, len(down)), jnp.float32)},
        matrix_bands=describe_bands(matrix),
        int8_activations=isinstance(matrix, Tiled) and matrix.int8_activations,
        input_order=np.array(order or [0], np.int32),
    )["y"]
    return (y if splits == 1 else functools.reduce(jnp.add, jnp.split(y, splits))).reshape(*x.shape[:-1], -1)


def _splits(outputs: int, inputs: int) -> int:
    """Split-K for a chunk's kernel: a few long rows would leave most of a GPU idle, so their columns are divided."""
    whole = (own for own in _SPLITS if inputs % (own * _CELL_COLUMNS) == 0 and inputs >= own * _FEWEST_SPLIT_COLUMNS)
    return next((own for own in whole if own * outputs <= _MOST_SPLIT_ROWS), 1)


def chunk_counts(runtime: Runtime, rows: int, matrix: Matrix) -> jax.Array | None:
    """Each segment's real tokens, if the rows are a chunk's and a kernel takes them."""
    counts = runtime.segment_tokens
    is_chunk = counts is not None and rows == len(counts) * PAGE_TOKENS
    return counts if runtime.gpu and is_chunk and matrix.dtype != jnp.float32 else None


def _padded(array: jax.Array, columns: int) -> jax.Array:
    return jnp.pad(array, ((0, 0), (0, columns)))


def _kernel_reorders(runtime: Runtime, runs: int, columns: int) -> bool:
    length = columns // runs
    return runtime.gpu and runs <= _MOST_RUNS and length >= core.ROW_MULTIPLE and length.bit_count() == 1
