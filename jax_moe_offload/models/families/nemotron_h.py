"""Nemotron-H with experts: a layer is Mamba-2, attention without positions, or an MLP that has no gate."""

import dataclasses

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.connections import PreNorm
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.latent_mlp import LatentMlp
from jax_moe_offload.models.blocks.mamba import Mamba
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import MAX_LAYERS, Decoder
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.ops.attention import Softmax
from jax_moe_offload.ops.mamba import MambaHeads
from jax_moe_offload.ops.qkv import Heads
from jax_moe_offload.ops.rope import NO_ROPE

DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "hybrid_override_pattern": "ME*-",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "intermediate_size": 21504,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 4096,
}
_FIXED = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "mlp_bias": False,
    "sliding_window": None,
}
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E", "mlp": "-"}


def build(config: Config) -> Decoder:
    for key, value in _FIXED.items():
        config.require(key, value)
    assembly.check_time_steps(config)
    pattern, hidden, epsilon = _pattern(config), config.integer("hidden_size"), config.number("layer_norm_epsilon")

    def layer(index: int, name: str) -> Layer:
        connection, block = PreNorm(RmsNorm(f"{name}.norm", hidden, epsilon)), f"{name}.mixer"
        if pattern[index] in "M*":
            return Layer(connection, (_mamba if pattern[index] == "M" else _attention)(config, block))
        if pattern[index] == "E":
            return Layer(mlp_connection=connection, mlp=_experts(config, block))
        return Layer(
            mlp_connection=connection, mlp=DenseMlp(block, hidden, config.integer("intermediate_size"), "relu2")
        )

    return assembly.stack(config, layer, RmsNorm("model.norm", hidden, epsilon), len(pattern))


def _pattern(config: Config) -> str:
    """A letter for each layer."""
    key = next((key for key in ("layers_block_type", "layer_types") if key in config), "hybrid_override_pattern")
    kinds = list(config.text(key) or "") if key == "hybrid_override_pattern" else config.texts(key)
    letters = [_LETTERS.get(kind, kind) for kind in kinds]
    if not 0 < len(letters) <= MAX_LAYERS or not set(letters) <= set(_LETTERS.values()):
        raise config.error(key, f"1 to {MAX_LAYERS} layers, each Mamba (M), attention (*), experts (E) or an MLP (-)")
    return "".join(letters)


def _mamba(config: Config, name: str) -> Mamba:
    heads = MambaHeads(
        count=config.integer("mamba_num_heads"),
        size=config.integer("mamba_head_dim"),
        groups=config.integer("mamba_n_groups", config.integer("n_groups")),
        state_size=config.integer("ssm_state_size"),
        taps=config.integer("mamba_d_conv", config.integer("conv_kernel")),
        epsilon=config.number("layer_norm_epsilon"),
    )
    return Mamba(
        name,
        hidden=config.integer("hidden_size"),
        heads=heads,
        convolution_bias=config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
        bias=config.flag("use_bias"),
    )


def _attention(config: Config, name: str) -> Attention:
    count, size = config.integer("num_attention_heads"), config.integer("head_dim", most=assembly.MAX_HEAD_SIZE)
    kv_heads = config.optional_integer("num_key_value_heads") or count
    heads = Heads(count, kv_heads, size, NO_ROPE)
    return Attention(name, config.integer("hidden_size"), heads, Softmax(kv_heads, size, size**-0.5))


def _experts(config: Config, name: str) -> SparseMlp:
    hidden, width = config.integer("hidden_size"), config.integer("moe_shared_expert_intermediate_size")
    mlp = assembly.sparse_mlp(
        config,
        name,
        config.integer("moe_intermediate_size"),
        assembly.sigmoid_routing(config),
        activation="relu2",
        gated=False,
        choice_bias=assembly.choice_bias(config, f"{name}.gate"),
        shared=DenseMlp(f"{name}.shared_experts", hidden, width, "relu2"),
    )
    if latent := config.optional_integer("moe_latent_size"):
        return LatentMlp(**vars(dataclasses.replace(mlp, hidden=latent)), outer=hidden)
    return mlp
