"""On a GPU, every family's decode step is one chain, with adapters too. Tracing shows that without one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe_offload import native
from jax_moe_offload.bench.weights import RandomTensors
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import build_decoder
from jax_moe_offload.models.blocks.interface import CacheSize, Pass
from jax_moe_offload.models.families import FAMILIES
from jax_moe_offload.models.weights import HostWeight, TiledWeight
from jax_moe_offload.native.chain import chain_p
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.drafts import MOST_DRAFTS, Drafts
from jax_moe_offload.ops.fusion import fuse
from jax_moe_offload.ops.linear import Affine, LowRank
from jax_moe_offload.ops.tiled import Tiled
from jax_moe_offload.stand_ins import CONFIGS as STAND_INS

DTYPE, ROWS = jnp.dtype("bfloat16"), 2
CONFIGS = {family: {"model_type": family} for family in FAMILIES}
CONFIGS |= {config["model_type"]: config for config in STAND_INS.values()}
CONFIGS["glm4_moe"]["head_dim"] = 128  # as published. Its defaults leave it out.
CONFIGS["granitemoehybrid"] |= {"layer_types": ["mamba", "attention"] * 16, "mamba_d_state": 128}
CONFIGS["laguna"] |= {
    "layer_types": ["full_attention", "sliding_attention"] * 20,
    "num_attention_heads_per_layer": [48, 72] * 20,
}
CONFIGS["nemotron_h with latent experts"] = CONFIGS["nemotron_h"] | {"moe_latent_size": 1024}


def shape_of(weight):
    if isinstance(weight, HostWeight):
        return weight.read(RandomTensors(None), DTYPE)
    if isinstance(weight, TiledWeight):
        return Tiled(jax.ShapeDtypeStruct((1,), np.uint8), weight._bands(DTYPE), weight.shape[1], DTYPE, True)
    return jax.ShapeDtypeStruct(weight.shape, weight.dtype(DTYPE))


def with_adapter(node):
    if not isinstance(node, Affine):
        return node
    rows, columns = node.matrix.shape
    return node._replace(adapter=LowRank(*(jax.ShapeDtypeStruct(s, np.float32) for s in ((16, columns), (rows, 16)))))


@pytest.mark.parametrize(
    ("quantize_dense", "adapted", "kv_dtype"), [(None, False, None), ("int8", True, None), (None, False, "int8")]
)
@pytest.mark.parametrize("family", CONFIGS)
def test_a_step_is_one_chain_with_no_loop_and_no_python(family, quantize_dense, adapted, kv_dtype, monkeypatch):
    monkeypatch.setattr(native, "has_cuda", lambda: True)
    decoder = build_decoder(Config(CONFIGS[family]))
    decoder = dataclasses.replace(decoder, layers=decoder.layers[:7], quantize_dense=quantize_dense)
    weights = jax.tree.map(shape_of, decoder.weights())
    for layer in weights["layers"] if adapted else ():
        for part in {"mixer", "mlp"} & set(layer):
            layer[part] = jax.tree.map(with_adapter, layer[part], is_leaf=lambda node: isinstance(node, Affine))
    tables = {id(layer["ngrams"]["table"]): 0 for layer in weights["layers"] if "ngrams" in layer}

    def step(weights, cache, handle, token_ids, rows, pages, choices):
        runtime = Runtime(True, handle, tables)

        def experts(layer, x, ids, weights):
            return runtime.call("experts", inputs={"x": x, "ids": ids, "weights": weights}, results={"y": x})["y"]

        current = Pass(runtime, experts, True, token_ids, token_ids > 0, rows, pages, choices, token_ids)
        current = dataclasses.replace(current, drafts=Drafts.of(rows, rows))
        if family in ("qwen3_5_moe", "qwen4_exp"):  # as after an image
            current = dataclasses.replace(current, rope_offsets=rows[:, None, None] - 1)
        return decoder(weights, token_ids, cache, current)

    choices = ROWS, 1, len(decoder.sparse_mlps), decoder.sparse_mlps[0].routing.top_k
    integers = [np.zeros(shape, np.int32) for shape in (1, (ROWS, 1), ROWS, (ROWS, 2048), choices)]
    cache = decoder.cache(CacheSize(2048, ROWS, 131072, kv_dtype, MOST_DRAFTS), DTYPE)
    fused = fuse(jax.make_jaxpr(step)(weights, cache, *integers).jaxpr)
    assert sum(equation.primitive is chain_p for equation in fused.eqns) == 1
    ahead = fused.eqns[: [equation.primitive for equation in fused.eqns].index(chain_p)]
    assert not any(word in str(equation) for equation in ahead for word in ("while[", "scan[", "callback["))
