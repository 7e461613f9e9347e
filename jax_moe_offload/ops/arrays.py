"""Small tools that the operations share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_moe_offload.native import core

DECODE_ROWS = core.EXACT_TOKENS


def like(array: Any, dtype: DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype if dtype is None else dtype)


def precision_for(dtype: DTypeLike) -> str:
    """True float32 for a float32 model. A 16-bit model's values have fewer bits than TF32 keeps."""
    return "highest" if dtype == jnp.float32 else "default"


def on_fixed_rows(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Applies a function of arrays `[rows, ...]`, with a decode step's rows padded to one size.

    XLA chooses the order of a sum by the array's shape, so a row's bits would otherwise depend on the batch.
    """
    rows = len(arrays[0])
    if rows > DECODE_ROWS:
        return function(*arrays)
    padded = [jnp.pad(array, [(0, DECODE_ROWS - rows)] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
    results = jax.lax.optimization_barrier(function(*jax.lax.optimization_barrier(padded)))
    return jax.tree.map(lambda result: result[:rows], results)


def on_tokens(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Applies a function of arrays `[..., columns]` so that, in a step, a row's bits do not depend on the batch.

    It is for functions that read no large matrix, since on the CPU it takes the rows one at a time. Elsewhere it is
    `on_fixed_rows`.
    """
    flat, jitted = [array.reshape(-1, array.shape[-1]) for array in arrays], jax.jit(lambda *rows: function(*rows))

    def one_row(rows: tuple[jax.Array, ...]) -> jax.Array:
        # On the CPU, XLA fuses across a barrier, and what it fuses decides which sums become fused multiply-adds. It
        # cannot tell that this branch is always taken, and so compiles the function on its own.
        taken = jax.lax.bitcast_convert_type(rows[0][0, 0].astype(jnp.float32), jnp.uint32) | 1 > 0
        return jax.lax.cond(taken, jitted, lambda *rows: jnp.zeros_like(jitted(*rows)), *rows)[0]

    def in_turn(*flat: jax.Array) -> jax.Array:
        return jax.lax.map(one_row, tuple(array[:, None] for array in flat))

    if len(flat[0]) > DECODE_ROWS:
        result = function(*flat)
    else:
        result = jax.lax.platform_dependent(*flat, cpu=in_turn, default=functools.partial(on_fixed_rows, jitted))
    return result.reshape(*arrays[0].shape[:-1], -1)
