"""The `k` highest scores of each row: their ids, and their softmax. Ties go to the lower id."""

import functools

import jax
import jax.numpy as jnp

from jax_moe_offload import native
from jax_moe_offload.ops.mesh import sharded_like


def reference(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    best, ids = jax.lax.top_k(scores, k)
    return ids, jax.nn.softmax(best)


def supports(columns: int, k: int) -> bool:
    """On a GPU. A router may be in anybody's program, so the platform is known only when that is lowered."""
    return native.has_cuda() and columns <= 1024 and k <= 32


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def top_k_softmax(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    def kernel(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        results = [jax.ShapeDtypeStruct((*scores.shape[:-1], k), dtype) for dtype in (jnp.int32, jnp.float32)]
        ids, weights = jax.ffi.ffi_call("jmo_top_k", results, vmap_method="expand_dims")(scores)
        return sharded_like(ids, scores), sharded_like(weights, scores)

    if not (scores.size and supports(scores.shape[-1], k)):
        return reference(scores, k)
    native.register_handlers()
    return jax.lax.platform_dependent(scores, cuda=kernel, default=functools.partial(reference, k=k))


@top_k_softmax.defjvp
def _top_k_softmax_jvp(k: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[tuple, tuple]:
    ids, weights = top_k_softmax(primals[0], k)
    chosen = jnp.take_along_axis(tangents[0], ids, axis=-1)
    change = weights * (chosen - (weights * chosen).sum(axis=-1, keepdims=True))
    return (ids, weights), (jax.custom_derivatives.zero_from_primal(ids), change)
