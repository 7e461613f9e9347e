"""A layer call, and how `vmap`, `grad` and `checkpoint` treat it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jax_moe_offload.layers import expert_parallel, native_call
from jax_moe_offload.layers.saved import saved
from jax_moe_offload.ops.mesh import batched_like, by_token, sharded_like, unsharded, varying_together
from jax_moe_offload.pool.binding import Binding


def layer_call(binding: Binding) -> Callable[..., jax.Array]:
    """`(layer, x, ids, weights) -> y`. Forward-mode and second derivatives raise."""
    forward, backward = (_batchable(functools.partial(call, binding)) for call in (_forward, _backward))

    @jax.custom_vjp
    def experts(layer: jax.Array, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        return forward(layer, x, ids, weights)

    def gradients(operands: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array | None, ...]:
        dx, weight_grads = backward(*operands, dy)
        return None, dx, None, weight_grads

    # A second forward call would move every missed expert again, and the policy would count its choices twice.
    experts.defvjp(lambda *operands: (saved(experts(*operands)), operands), gradients)
    return lambda *operands: experts(*varying_together(*operands))


def layer_call_by_handle(binding: Binding, handle: jax.Array) -> Callable[..., jax.Array]:
    """The forward call alone, for a program that takes the pool's handle as an argument and so holds no pool's id.

    Whoever runs that program keeps the pool alive. On a mesh, it runs whole on every device, under `shard_map`.
    """

    def call(layer: int | jax.Array, *tokens: jax.Array) -> jax.Array:
        layer = jnp.asarray(layer, jnp.int32)
        if binding.group is None:
            return _forward_alone(binding, layer, *tokens, handle=handle)
        return expert_parallel.forward_on_device(binding, binding.group, (), layer, *tokens, handle=handle)

    return call


def _batchable(call: Callable[..., Any]) -> Callable[..., Any]:
    """Under vmap, a batch becomes more tokens of one call, so that each expert is still read once."""
    batchable = custom_vmap(call)

    @batchable.def_vmap
    def rule(size: int, batched: list[bool], layer: jax.Array, *operands: jax.Array) -> tuple[Any, Any]:
        stacked = [
            operand if has_axis else jnp.broadcast_to(operand, (size, *operand.shape))
            for operand, has_axis in zip(operands, batched[1:], strict=True)
        ]
        if batched[0]:  # A call has one layer.
            layers = unsharded(layer)
            results = jax.lax.map(lambda row: batchable(*row), [batched_like(a, layers) for a in (layers, *stacked)])
        else:
            results = batchable(layer, *stacked)
        batch = (layer, *operands)[batched.index(True)]
        return jax.tree.map(lambda array: batched_like(array, batch), results), jax.tree.map(lambda _: True, results)

    return batchable


def _forward(binding: Binding, layer: jax.Array, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    if ids.size == 0:
        return jnp.zeros_like(x)
    if binding.group is None:
        return sharded_like(_forward_alone(binding, layer, x, ids, weights), x)
    return sharded_like(expert_parallel.forward(binding, binding.group, layer, x, ids, weights), x)


def _forward_alone(
    binding: Binding, layer: jax.Array, *tokens: jax.Array, handle: jax.Array | None = None
) -> jax.Array:
    x, ids, weights = by_token(*tokens)
    shape = jax.ShapeDtypeStruct(x.shape, jnp.float32 if binding.callback else x.dtype)
    y, routes = native_call.forward(binding, layer, x, ids, weights, shape, handle)
    if binding.callback:
        y = native_call.add_callback(binding.callback, y, routes, layer, x, ids, weights)
    return y.astype(x.dtype).reshape(tokens[0].shape)


def _backward(
    binding: Binding, layer: jax.Array, x: jax.Array, ids: jax.Array, weights: jax.Array, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if ids.size == 0:
        return jnp.zeros_like(x), jnp.zeros_like(weights)
    if binding.group is None:
        dx, weight_grads = native_call.backward(binding, x.dtype, layer, *by_token(x, ids, weights, dy))
    else:
        dx, weight_grads = expert_parallel.backward(binding, binding.group, layer, x, ids, weights, dy)
    return sharded_like(dx.reshape(x.shape), x), sharded_like(weight_grads.reshape(weights.shape), weights)
