"""A peer: the same decoder and loop, with every expert on the device and gathered by plain JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.weights import RandomTensors
from jax_moe_offload.checkpoint import TensorSource
from jax_moe_offload.engine.layout import Layout
from jax_moe_offload.models import Decoder, Model
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native import is_gpu
from jax_moe_offload.pool import Activation, ExpertPool
from jax_moe_offload.pool.pieces import Tenant
from jax_moe_offload.store import Packed

_TOKENS = 64
_PROMPT = 16  # A gather copies each token's experts, so a long prompt would not fit.


class GatheredMlp(SparseMlp):
    """A gather, since `ragged_dot` runs dense and is several times slower at one token."""

    def routed(self, weights: Tree, x: jax.Array, ids: jax.Array, scores: jax.Array, current: Pass) -> jax.Array:
        # Of a chunk, only the prompt is gathered for.
        whole, (x, ids, scores) = x, (array[:1, :_PROMPT] for array in (x, ids, scores))

        def project(part: int, subscripts: str, rows: jax.Array) -> jax.Array:
            y = jnp.einsum(subscripts, weights["experts"][part][ids], rows)
            return y + weights["experts"][3 + part][ids] if self.biases else y

        form = Activation.named(self.activation)
        gate = jnp.minimum(project(0, "btkih,bth->btki", x), form.limit)
        up = jnp.clip(project(1, "btkih,bth->btki", x), -form.limit, form.limit)
        bent = gate + form.cubic * gate**3 if form.cubic else gate
        inner = gate * jax.nn.sigmoid(form.slope * bent) * (up + form.offset)
        y = (project(2, "btkhi,btki->btkh", inner) * scores[..., None]).sum(axis=-2).astype(x.dtype)
        return jax.lax.dynamic_update_slice(jnp.zeros_like(whole), y, (0, 0, 0))


def can_gather(decoder: Decoder) -> bool:
    """Whether `GatheredMlp` can stand for each of its blocks of experts."""
    mlps = decoder.sparse_mlps
    return all(type(mlp) is SparseMlp and mlp.gated and not Activation.named(mlp.activation).caps for mlp in mlps)


def time_plain_jax(settings: Settings) -> list[Row]:
    """Its experts are never packed. A checkpoint's own are used if they are plain floats, and otherwise random ones."""
    work, checkpoint = settings.workload(), settings.open_checkpoint()
    source, dtype = checkpoint.tensors, jnp.dtype(settings.dtype or "bfloat16")
    decoder = work.decoder.with_formats(None)
    weights = jax.tree.map(lambda weight: jax.device_put(weight.read(source, dtype)), decoder.weights())
    layers = list(decoder.layers)
    for index, layer in enumerate(layers):
        if isinstance(mlp := layer.mlp, SparseMlp):
            fields = {field.name: getattr(mlp, field.name) for field in dataclasses.fields(mlp)}
            layers[index] = dataclasses.replace(layer, mlp=GatheredMlp(**fields))
            weights["layers"][index]["mlp"]["experts"] = _experts(mlp, source, dtype)

    request = work.decode()[-1]
    request = dataclasses.replace(
        request, prompt=request.prompt[:_PROMPT], max_new_tokens=min(request.max_new_tokens, _TOKENS + 1)
    )
    decoder = dataclasses.replace(decoder, layers=tuple(layers))
    with ExpertPool(resident=1) as pool:  # It holds the pages, and prefill calls each of its layers with no token.
        layout = Layout.of(decoder, dtype, request.positions, 1, is_gpu(pool.device))
        pool.tenant, matrix = Tenant(layout.page_bytes, layout.pages), np.zeros((1, 64, decoder.hidden), dtype)
        for _ in decoder.sparse_mlps:
            pool.add_layer(matrix, matrix, matrix.swapaxes(1, 2), layout="out_in")
        driver = Driver(Model(decoder, dtype, weights, pool), layout)
        driver.step_seconds([dataclasses.replace(request, max_new_tokens=2)])
        with driver.start([request]) as run:
            times = run.finish()
    speed = {"ms_per_token": 1e3 * times.mean(), "tokens": len(times)}
    output = {"prompt_ids": request.prompt.tolist(), "token_ids": run.sequences[0].token_ids}
    return [{"peer": "plain JAX experts", "resident": 1.0, **speed, **output}]


def _experts(mlp: SparseMlp, source: TensorSource, dtype: np.dtype) -> list[jax.Array]:
    """Gate, up and down, and then any biases. Random ones are made on the device, which saves uploading them."""
    gate, up, down, *biases = mlp.expert_tensors(source)
    if isinstance(source, RandomTensors) or any(isinstance(part, Packed) for part in (gate, up, down)):
        shapes = [(mlp.experts, mlp.width, mlp.hidden)] * 2 + [(mlp.experts, mlp.hidden, mlp.width)]
        matrices = [_noise(mlp.layer, shape, dtype) for shape in shapes]
    else:
        matrices = [jnp.asarray(np.asarray(part), dtype) for part in (gate, up, down)]
    return matrices + [jnp.asarray(bias, dtype) for bias in biases if bias is not None]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _noise(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return jnp.broadcast_to(jax.random.normal(jax.random.key(seed), shape[1:], dtype) * shape[-1] ** -0.5, shape)
