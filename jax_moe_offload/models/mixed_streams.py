"""Assembles what DeepSeek-V4 and GLM-5.3 have in common: residual streams that mix, and clamped MLPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.sinkhorn_connection import SinkhornConnection
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.ops.router import Routing
from jax_moe_offload.ops.sinkhorn import Mixing
from jax_moe_offload.pool import Activation

DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "index_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "max_position_embeddings": 1048576,
}


def decoder(config: Config, blocks: Callable[[int, str], assembly.Blocks], head: str | None = None) -> Decoder:
    """As `assembly.decoder`. `head` names the gates that merge the streams at the end, if there are any."""
    config.choice("hidden_act", ("silu",), "silu")
    last, streams = connection(config, head, "model.norm"), config.integer("hc_mult", most=64)
    return assembly.stack(config, lambda index, name: layer(config, name, blocks(index, name)), last, streams=streams)


def layer(config: Config, name: str, blocks: assembly.Blocks) -> Layer:
    rounds = config.integer("hc_sinkhorn_iters", most=1024)
    before_mixer = connection(config, f"{name}.attn_hc.", f"{name}.input_layernorm", rounds)
    before_mlp = connection(config, f"{name}.ffn_hc.", f"{name}.post_attention_layernorm", rounds)
    return Layer(before_mixer, blocks[0], before_mlp, blocks[1])


def connection(config: Config, prefix: str | None, norm: str, rounds: int = 0) -> SinkhornConnection:
    hidden = config.integer("hidden_size")
    mixing = Mixing(config.integer("hc_mult", most=64), hidden, config.number("hc_eps"), rounds)
    return SinkhornConnection(prefix, mixing, RmsNorm(norm, hidden, config.number("rms_norm_eps")))


def clamped(config: Config, mlp: DenseMlp) -> DenseMlp:
    return dataclasses.replace(mlp, limit=config.number("swiglu_limit"))


def clamped_experts(config: Config, layer: str, routing: Routing, **options: Any) -> SparseMlp:
    """`assembly.shared_mlp`, with one limit on the gate and up of every expert."""
    mlp = assembly.shared_mlp(
        config, layer, routing, activation=Activation(limit=config.number("swiglu_limit")), **options
    )
    return dataclasses.replace(mlp, shared=mlp.shared and clamped(config, mlp.shared))
