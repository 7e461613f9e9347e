"""A dense layer: x `[..., in]` times a matrix `[out, in]`, summed and returned in float32."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import DECODE_ROWS, on_fixed_rows, precision_for


def reference(x: jax.Array, matrix: jax.Array) -> jax.Array:
    dtype = jnp.promote_types(x.dtype, matrix.dtype)
    axes = ((x.ndim - 1,), (1,)), ((), ())
    return jax.lax.dot_general(x.astype(dtype), matrix.astype(dtype), axes, precision_for(dtype), jnp.float32)


def supports(runtime: Runtime, rows: int, dtype: np.dtype) -> bool:
    """The CPU workers take every call. On a GPU, cuBLAS is the quicker for a prompt."""
    return not runtime.gpu or (rows <= DECODE_ROWS and dtype != jnp.float32)


def linear(x: norm.Input, matrix: jax.Array, runtime: Runtime) -> jax.Array:
    """Rounds x to the matrix's dtype first."""
    count = math.prod(x.shape[:-1])
    result, missing = jax.ShapeDtypeStruct((count, len(matrix)), jnp.float32), -matrix.shape[1] % core.ROW_MULTIPLE
    in_kernel = supports(runtime, count, matrix.dtype)
    if in_kernel and not missing and isinstance(x, norm.Normed) and _follows_in_one_call(x, matrix):
        return x.run_kernel("jmo_norm_linear", [matrix], [result])[0].reshape(*x.shape[:-1], -1)
    rows = norm.as_array(x).reshape(count, -1).astype(matrix.dtype)
    if in_kernel:
        if missing:  # No published model has such a size.
            rows, matrix = (jnp.pad(array, ((0, 0), (0, missing))) for array in (rows, matrix))
        y = runtime.call("jmo_linear", result, [rows], [matrix])
    else:
        y = on_fixed_rows(functools.partial(reference, matrix=matrix), rows)
    return y.reshape(*x.shape[:-1], -1)


def _follows_in_one_call(x: norm.Normed, matrix: jax.Array) -> bool:
    """XLA lets no custom call start before the last has ended, so kernels overlap only within one."""
    return x.runtime.gpu and x.result is None and x.dtype == matrix.dtype and norm.supports(x.runtime, x.shape[-1])
