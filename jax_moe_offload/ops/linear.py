"""A dense layer: x `[..., in]` times a matrix `[out, in]`, summed and returned in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, on_fixed_rows, precision_for


def reference(x: jax.Array, matrix: jax.Array) -> jax.Array:
    dtype = jnp.promote_types(x.dtype, matrix.dtype)
    axes = ((x.ndim - 1,), (1,)), ((), ())
    return jax.lax.dot_general(x.astype(dtype), matrix.astype(dtype), axes, precision_for(dtype), jnp.float32)


def supports(runtime: Runtime, rows: int, dtype: np.dtype) -> bool:
    """The CPU workers take every call. On a GPU, cuBLAS is the quicker for a prompt."""
    return not runtime.gpu or (rows <= DECODE_ROWS and dtype != jnp.float32)


def linear(x: jax.Array, matrix: jax.Array, runtime: Runtime) -> jax.Array:
    """Rounds x to the matrix's dtype first."""
    rows = x.reshape(-1, x.shape[-1]).astype(matrix.dtype)
    if supports(runtime, len(rows), matrix.dtype):
        if missing := -matrix.shape[1] % core.ROW_MULTIPLE:  # No published model has such a size.
            rows, matrix = (jnp.pad(array, ((0, 0), (0, missing))) for array in (rows, matrix))
        y = runtime.call("jmo_linear", jax.ShapeDtypeStruct((len(rows), len(matrix)), jnp.float32), [rows], [matrix])
    else:
        y = on_fixed_rows(functools.partial(reference, matrix=matrix), rows)
    return y.reshape(*x.shape[:-1], -1)
