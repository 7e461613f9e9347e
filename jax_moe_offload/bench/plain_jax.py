"""A peer: the same decoder and loop, with every expert on the device and gathered by plain JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.stack import random_pool
from jax_moe_offload.bench.weights import RandomTensors
from jax_moe_offload.engine.layout import Layout
from jax_moe_offload.models import Model
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.pool import ExpertShape

_TOKENS = 64
_PROMPT = 16  # A gather copies each token's experts, so a long prompt would not fit.


class GatheredMlp(SparseMlp):
    """A gather, since `ragged_dot` runs dense and is several times slower at one token."""

    def routed(self, weights: Tree, x: jax.Array, ids: jax.Array, scores: jax.Array, current: Pass) -> jax.Array:
        gate, up, down = (matrices[ids] for matrices in weights["experts"])
        inner = jax.nn.silu(jnp.einsum("btkih,bth->btki", gate, x)) * jnp.einsum("btkih,bth->btki", up, x)
        return (jnp.einsum("btkhi,btki->btkh", down, inner) * scores[..., None]).sum(axis=-2).astype(x.dtype)


def time_plain_jax(settings: Settings) -> list[Row]:
    """Its weights are random and never packed. Their values do not change its speed."""
    work, dtype = settings.workload(), jnp.dtype(settings.dtype or "bfloat16")
    weights = jax.tree.map(lambda weight: jnp.asarray(weight.read(RandomTensors(None), dtype)), work.decoder.weights())
    layers = list(work.decoder.layers)
    for index, layer in enumerate(layers):
        if isinstance(mlp := layer.mlp, SparseMlp):
            fields = {field.name: getattr(mlp, field.name) for field in dataclasses.fields(mlp)}
            layers[index] = dataclasses.replace(layer, mlp=GatheredMlp(**fields))
            shapes = [(mlp.experts, mlp.width, mlp.hidden)] * 2 + [(mlp.experts, mlp.hidden, mlp.width)]
            weights["layers"][index]["mlp"]["experts"] = [_noise(index, shape, dtype) for shape in shapes]

    request = work.decode()[-1]
    request = dataclasses.replace(
        request, prompt=request.prompt[:_PROMPT], max_new_tokens=min(request.max_new_tokens, _TOKENS + 1)
    )
    with random_pool(ExpertShape(1, 64, 64, dtype), 1, resident=1) as pool:  # The loop needs one, which no layer calls.
        model = Model(dataclasses.replace(work.decoder, layers=tuple(layers)), dtype, weights, pool)
        driver = Driver(model, Layout.of(model.decoder, dtype, request.positions, 1, pool.binding().gpu))
        driver.step_seconds([dataclasses.replace(request, max_new_tokens=2)])
        times = driver.step_seconds([request])
    return [{"peer": "plain JAX experts", "resident": 1.0, "ms_per_token": 1e3 * times.mean(), "tokens": len(times)}]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _noise(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return jnp.broadcast_to(jax.random.normal(jax.random.key(seed), shape[1:], dtype) * shape[-1] ** -0.5, shape)
