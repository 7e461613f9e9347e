"""Ties a pool's life to the programs that call it, which hold only its id."""

import weakref
from collections.abc import Callable

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_moe_offload.native.lifetime import Owner

_keep_alive = Primitive("keep_pool_alive")
_keep_alive.def_impl(lambda value, owner: value)
_keep_alive.def_abstract_eval(lambda value, owner: value)


def _lower(
    context: mlir.LoweringRuleContext, value: mlir.ir.Value, *, owner: Callable[[], Owner | None]
) -> list[mlir.ir.Value]:
    axes = context.module_context.axis_context
    devices = axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1)
    if devices > 1:
        raise ValueError(f"an expert call is sharded over {devices} devices, but a pool has one; put x on pool.device")
    context.module_context.add_keepalive(owner())
    return [value]


mlir.register_lowering(_keep_alive, _lower)


def keep_alive(value: jax.Array, owner: Owner) -> jax.Array:
    """The identity. The reference is weak until lowering, because JAX's global caches hold on to parameters."""
    reference = weakref.ref(owner)
    return _keep_alive.bind(value, owner=lambda: reference())
