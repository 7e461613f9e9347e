"""The XLA custom calls of a layer, on one device and on arrays `[tokens, ...]`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.layers.keep_alive import keep_alive
from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.mesh import varying_together
from jax_moe_offload.pool.binding import Binding


def forward(
    binding: Binding,
    layer: jax.Array,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    y: jax.ShapeDtypeStruct,
    handle: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns y and each choice's route. If y is `[tokens, top_k, hidden]`, it has each choice apart and unweighted."""
    captured = binding.capturable and len(x) <= core.EXACT_TOKENS and ids.size <= core.MAX_CHOICES
    results = _results(binding, y, ids, backward=False)
    with jax.named_scope("experts"):
        if handle is None:
            found = _call(binding, "jmo_captured" if captured else "jmo_hosted", results, layer, x, ids, weights)
        elif captured:
            named = Runtime(binding.gpu, handle).call(
                "experts",
                inputs={"x": x, "ids": ids, "weights": weights},
                early={"layer": layer},
                results=dict(zip(("y", "routes", "scratch"), results, strict=True)),
            )
            found = named["y"], named["routes"]
        else:
            found = jax.ffi.ffi_call("jmo_hosted_by_handle", results)(handle, x, ids, weights, layer)
    return found[0], found[1]


def backward(
    binding: Binding,
    dtype: DTypeLike,
    layer: jax.Array,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    dy: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The gradients of x, in `dtype`, and of the weights."""
    results = _results(binding, jax.ShapeDtypeStruct(x.shape, dtype), ids, backward=True)
    with jax.named_scope("experts_backward"):
        dx, _, _, weight_grads = _call(binding, "jmo_backward", results, layer, x, ids, weights, dy)
    return dx, weight_grads


def add_callback(callback: Callable[..., np.ndarray], y: jax.Array, routes: jax.Array, *operands: Any) -> jax.Array:
    """Adds the choices that a call left to the host. The callback gets the mask of those, and then `operands`."""
    with jax.named_scope("host_callback"):
        missed, result = routes == core.ROUTE_CALLBACK, jax.ShapeDtypeStruct(y.shape, y.dtype)
        on_host = functools.partial(jax.pure_callback, callback, result, missed, *operands)
        return jax.lax.cond(missed.any(), lambda y: y + on_host(), lambda y: y, y)


def combine(rows: jax.Array, weights: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The weighted sum of float32 `[tokens, top_k, hidden]`, with the bits that one call would have given."""
    tokens, _, hidden = rows.shape
    rows = jnp.pad(rows, ((0, 0), (0, 0), (0, -hidden % core.ROW_MULTIPLE)))
    operands = varying_together(rows, weights, jnp.full(weights.shape, core.ROUTE_RESIDENT, jnp.uint8))
    return jax.ffi.ffi_call("jmo_combine", jax.ShapeDtypeStruct((tokens, hidden), dtype))(*operands)


def _results(binding: Binding, y: jax.ShapeDtypeStruct, ids: jax.Array, backward: bool) -> list[jax.ShapeDtypeStruct]:
    """y, each choice's route, the scratch and, in a backward call, the weights' gradient."""
    tokens, top_k = ids.shape
    scratch = binding.shape.scratch_bytes(tokens, top_k, backward) if binding.gpu else 0
    results = [y, jax.ShapeDtypeStruct(ids.shape, jnp.uint8), jax.ShapeDtypeStruct((scratch // 256, 256), jnp.uint8)]
    return [*results, jax.ShapeDtypeStruct(ids.shape, jnp.float32)] if backward else results


def _call(binding: Binding, target: str, results: Any, layer: jax.Array, *operands: jax.Array) -> Any:
    layer, x, ids, weights, *dy = varying_together(keep_alive(layer, binding), *operands)
    found = jax.ffi.ffi_call(target, results)(x, ids, weights, layer, *dy, pool=np.int64(binding.id))
    # On a GPU, XLA would make the call twice for a result that a `scan` both stacks and uses.
    return jax.lax.optimization_barrier(found)
