"""Runs a mixer as the engine does, and holds it to its own pass over a whole sequence, which is plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.drafts import Drafts
from jax_moe_offload.ops.pages import PAGE_TOKENS
from support.operations import exact, normal
from support.pages import allocate

_SEGMENTS, _ENTRIES, _ROW = 8, 2, 1


def errors_of_kernels(mixer, runtime, rng, prompt, steps):
    """Each token's, in bfloat16: for a prompt in chunks, and then for steps that each accept one draft."""
    dtype, length, pages = jnp.dtype("bfloat16"), prompt + steps, (prompt + steps) // PAGE_TOKENS + 2

    def draw(weight):
        spread = weight.shape[-1] ** -0.5 if len(weight.shape) == 2 else 0.3
        return (normal(rng, *weight.shape) * spread + (len(weight.shape) == 1)).astype(weight.dtype(dtype))

    weights, x = jax.device_put(jax.tree.map(draw, mixer.weights())), normal(rng, length, mixer.hidden, dtype=dtype)
    cache, _memories = allocate(mixer.cache(CacheSize(pages, 2, pages * PAGE_TOKENS, drafts=1), dtype))
    table = rng.permutation(pages).astype(np.int32)

    def call(runtime, weights, x, cache, positions, mask, rows, tables, **more):
        current = Pass(runtime, None, x.shape[1] == 1, positions, mask, rows, tables, None, **more)
        return mixer(weights, x, cache, current)

    @jax.jit
    def chunk(handle, weights, x, cache, positions):
        mask, places = positions < prompt, jnp.arange(_SEGMENTS, dtype=jnp.int32)
        counts = mask.sum(axis=1, dtype=jnp.int32)
        own = LayerCache(cache.paged, jax.tree.map(lambda array: array[jnp.full(_SEGMENTS, _ROW)], cache.rows))
        where = positions, mask, jnp.where(counts > 0, places, -1), jnp.tile(table, (_SEGMENTS, 1))
        on_chunk = Runtime(runtime.gpu, handle, segment_tokens=counts)
        y, own = call(on_chunk, weights, x, own, *where, continues=(places > 0) & (counts > 0))
        rows = jax.tree.map(lambda array, new: array.at[_ROW].set(new[(counts > 0).sum() - 1]), cache.rows, own.rows)
        return y, cache._replace(paged=own.paged, rows=rows)

    @jax.jit
    def step(handle, weights, x, cache, positions):
        drafts = Drafts.of(
            jnp.arange(_ENTRIES, dtype=jnp.int32), jnp.full(_ENTRIES, positions[0, 0] > prompt, jnp.int32)
        )
        where = positions, positions >= 0, jnp.full(_ENTRIES, _ROW, jnp.int32), jnp.tile(table, (_ENTRIES, 1))
        return call(Runtime(runtime.gpu, handle), weights, x, cache, *where, drafts=drafts)

    found = []
    for program, first, end, shape in (
        (chunk, 0, prompt, (_SEGMENTS, PAGE_TOKENS)),
        (step, prompt, length, (_ENTRIES, 1)),
    ):
        for start in range(first, end, np.prod(shape)):
            positions = start + np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
            y, cache = program(runtime.handle, weights, x.take(positions, axis=0, mode="clip"), cache, positions)
            found.append(exact(y)[positions < end])

    @jax.jit
    def whole(weights, x):
        positions = jnp.arange(length, dtype=jnp.int32)[None]
        return call(Runtime.differentiable(), weights, x[None], LayerCache(), positions, positions >= 0, None, None)[0][
            0
        ]

    expected = exact(whole(weights, x))
    errors = np.linalg.norm(np.concatenate(found) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return errors[:prompt], errors[prompt:]
