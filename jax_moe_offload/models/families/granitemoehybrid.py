"""Granite 4.0 H: Granite's multipliers, Mamba-2 with a few layers of attention, and a shared MLP beside the experts."""

import dataclasses

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.mamba import Mamba
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.families import granitemoe
from jax_moe_offload.ops.mamba import MambaHeads
from jax_moe_offload.ops.rope import NO_ROPE

DEFAULTS = granitemoe.DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


def build(config: Config) -> Decoder:
    assembly.check_time_steps(config)
    kinds = config.choices("layer_types", _MAMBA + _ATTENTION, ["mamba"] * assembly.layer_count(config))
    hidden, width = config.integer("hidden_size"), config.integer("intermediate_size")
    routing = assembly.routing(config)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        shared_width = config.integer("shared_intermediate_size")
        shared = DenseMlp(f"{layer}.shared_mlp", hidden, shared_width, down_name="output_linear")
        mlp = assembly.sparse_mlp(
            config, f"{layer}.block_sparse_moe", width, routing, router_name="router", shared=shared
        )
        return (_mamba if kinds[index] in _MAMBA else _attention)(config, layer), mlp

    return assembly.decoder(config, blocks, **granitemoe.multipliers(config))


def _mamba(config: Config, layer: str) -> Mamba:
    hidden, count = config.integer("hidden_size"), config.integer("mamba_n_heads")
    size = config.integer("mamba_expand") * hidden // count
    size = size if config.value("mamba_d_head") == "auto" else config.integer("mamba_d_head", size)
    groups, state_size, taps = (config.integer(f"mamba_{key}") for key in ("n_groups", "d_state", "d_conv"))
    heads = MambaHeads(count, size, groups, state_size, taps, config.number("rms_norm_eps"))
    return Mamba(f"{layer}.mamba", hidden, heads, config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias"))


def _attention(config: Config, layer: str) -> Attention:
    attention = granitemoe.attention(config, layer)
    if config.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope":
        return attention
    return dataclasses.replace(attention, heads=dataclasses.replace(attention.heads, rope=NO_ROPE))
