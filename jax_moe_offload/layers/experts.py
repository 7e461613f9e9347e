"""The layer call: one custom call that runs a layer's chosen experts, wherever they are."""

import functools
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jax_moe_offload.layers.keep_alive import keep_alive
from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.pool.pool import Binding
from jax_moe_offload.store.shape import float_dtype

# One jitted function for each pool, so that eager calls leave nothing in JAX's caches once the pool has gone.
_calls: weakref.WeakKeyDictionary[ExpertPool, Callable[..., jax.Array]] = weakref.WeakKeyDictionary()


def apply_experts(
    pool: ExpertPool,
    layer: ArrayLike,
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Returns the sum over each token's choices of `weight * expert(x)`, in the shape and dtype of x.

    Args:
        layer: the index from `add_layer`. It may be traced.
        x: [..., H].
        ids: integers [..., k]. One that is out of range, such as -1, contributes nothing.
        weights: [..., k].
        mask: bool [...], true for real tokens. The others give zeros, are not counted, and load nothing.
    """
    x, ids, weights = check_input(pool, x), jnp.asarray(ids), jnp.asarray(weights)
    layer = check_layer(pool, layer)
    if not jnp.issubdtype(ids.dtype, jnp.integer) or not jnp.issubdtype(weights.dtype, jnp.floating):
        raise TypeError(f"ids are {ids.dtype} and weights are {weights.dtype}; they must be integers and floats")
    if ids.shape != weights.shape or ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
        raise ValueError(f"ids {list(ids.shape)} and weights {list(weights.shape)} must both be [{wanted}], like x")
    if ids.dtype.itemsize > 4:
        ids = jnp.minimum(jnp.maximum(ids, 0) - (ids < 0).astype(ids.dtype), pool.shape.experts)
    ids = ids.astype(jnp.int32)
    if mask is not None:
        mask = jnp.asarray(mask)
        if mask.dtype != bool or mask.shape != x.shape[:-1]:
            raise ValueError(f"mask is {mask.dtype} {list(mask.shape)}; it must be bool {list(x.shape[:-1])}")
        ids = jnp.where(mask[..., None], ids, -1)
    binding = pool.binding()
    if pool not in _calls:
        _calls[pool] = jax.jit(_batchable(functools.partial(_call, binding)), inline=True)
    return _calls[pool](layer, x, ids, weights.astype(jnp.float32))


def check_input(pool: ExpertPool, x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    float_dtype("x", x.dtype)
    if x.shape[-1:] != (pool.shape.hidden,):
        raise ValueError(f"x has shape {list(x.shape)}; its last axis must be the hidden size, {pool.shape.hidden}")
    if not isinstance(x, jax.core.Tracer) and x.devices() != {pool.device}:
        if x.committed:
            raise ValueError(f"x is on {sorted(map(str, x.devices()))}; put it on the pool's one device, {pool.device}")
        x = jax.device_put(x, pool.device)
    return x


def check_layer(pool: ExpertPool, layer: ArrayLike) -> ArrayLike:
    """An index on the device is not read here: if it is out of range, the call fails the pool."""
    value = layer if isinstance(layer, jax.Array) else np.asarray(layer)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"layer is {value.dtype} {list(value.shape)}; pass the one integer that add_layer returned")
    if isinstance(value, np.ndarray) and not 0 <= value < pool.layers:
        raise ValueError(f"layer={layer} is not in this pool, which has {pool.layers}; pass what add_layer returned")
    return value.astype(np.int32)


def _batchable(call: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Under vmap, a batch becomes more tokens of one call, so that each expert is still read once."""
    batchable = custom_vmap(call)

    @batchable.def_vmap
    def rule(size: int, batched: list[bool], layer: jax.Array, *operands: jax.Array) -> tuple[jax.Array, bool]:
        stacked = [
            operand if has_axis else jnp.broadcast_to(operand, (size, *operand.shape))
            for operand, has_axis in zip(operands, batched[1:], strict=True)
        ]
        if batched[0]:
            return jax.lax.map(lambda row: batchable(*row), (layer, *stacked)), True
        return batchable(layer, *stacked), True

    return batchable


def _call(binding: Binding, layer: jax.Array, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    if ids.size == 0:
        return jnp.zeros_like(x)
    rows, top_k = x.reshape(-1, x.shape[-1]), ids.shape[-1]
    ids, weights = ids.reshape(-1, top_k), weights.reshape(-1, top_k)
    captured = binding.capturable and len(rows) <= core.EXACT_TOKENS and ids.size <= core.MAX_CHOICES
    results = (
        jax.ShapeDtypeStruct(rows.shape, jnp.float32 if binding.callback else x.dtype),
        jax.ShapeDtypeStruct(ids.shape, jnp.uint8),
        jax.ShapeDtypeStruct((binding.shape.scratch_bytes(len(rows), top_k) // 256 * binding.gpu, 256), jnp.uint8),
    )
    with jax.named_scope("experts"):
        y, routes, _ = jax.ffi.ffi_call("jmo_captured" if captured else "jmo_hosted", results)(
            rows, ids, weights, keep_alive(layer, binding.owner), pool=np.int64(binding.owner.pool.id)
        )
    if binding.callback:
        with jax.named_scope("host_callback"):
            missed = routes == core.ROUTE_CALLBACK
            on_host = functools.partial(
                jax.pure_callback, binding.callback, results[0], rows, ids, weights, missed, layer
            )
            y = jax.lax.cond(missed.any(), lambda: y + on_host(), lambda: y).astype(x.dtype)
    return y.reshape(x.shape)
