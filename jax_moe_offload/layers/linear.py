"""The dense layers around the experts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload import native
from jax_moe_offload.layers.addressed import call_kernel
from jax_moe_offload.layers.keep_alive import keep_alive
from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertPool


def matmul(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix.T` in XLA, summed in true float32."""
    dtype = jnp.promote_types(x.dtype, matrix.dtype)
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
    axes = ((x.ndim - 1,), (1,)), ((), ())
    return jax.lax.dot_general(x.astype(dtype), matrix.astype(dtype), axes, precision, jnp.float32)


def linear(x: jax.Array, matrix: jax.Array, pool: ExpertPool, *, dtype: DTypeLike | None = None) -> jax.Array:
    """x [..., in] times `matrix` [out, in], in `dtype` or else that of x.

    Without a GPU the pool's workers compute it, and on a GPU one 16-bit token has a kernel of its own.
    """
    dtype = x.dtype if dtype is None else dtype
    rows, gpu = x.reshape(-1, x.shape[-1]), native.is_gpu(pool.device)
    has_kernel = (len(rows) == 1 and x.dtype == matrix.dtype != jnp.float32) if gpu else len(rows) > 0
    if not has_kernel or matrix.shape[1] % core.ROW_MULTIPLE or matrix.shape[1] != x.shape[-1]:
        return matmul(x, matrix).astype(dtype)
    owner, result = pool.binding().owner, jax.ShapeDtypeStruct((len(rows), matrix.shape[0]), dtype)
    if gpu:
        y = call_kernel("jmo_linear", result, pool, [rows], [matrix])
    else:
        y = jax.ffi.ffi_call("jmo_linear", result)(keep_alive(rows, owner), matrix, pool=np.int64(owner.pool.id))
    return y.reshape(*x.shape[:-1], -1)
