"""Qwen3.5 MoE, for text: gated delta nets with gated attention at every fourth layer, and norms that scale by 1 + w."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.delta_net import DeltaNet
from jax_moe_offload.models.blocks.interface import Mixer
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.ops.delta_heads import DeltaHeads

# Qwen3.5-35B-A3B
DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}


def build(config: Config) -> Decoder:
    for key, value in (("attn_output_gate", True), ("norm_topk_prob", True), ("mlp_only_layers", [])):
        config.require(key, value)
    mixers = {"linear_attention": _delta_net, "full_attention": _attention}
    interval, count = config.integer("full_attention_interval"), assembly.layer_count(config)
    usual = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
    kinds = config.choices("layer_types", tuple(mixers), usual)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        return mixers[kinds[index]](config, layer), assembly.gated_shared_mlp(config, layer, assembly.routing(config))

    return assembly.decoder(config, blocks, norm_offset=1)


def _attention(config: Config, layer: str) -> Mixer:
    # The sections of multimodal RoPE all take the same position in text, so they are plain RoPE.
    bias = config.flag("attention_bias")
    return assembly.attention(
        config, layer, qkv_bias=bias, out_bias=bias, qk_norm="head", norm_offset=1, partial_rope=True, gated=True
    )


def _delta_net(config: Config, layer: str) -> Mixer:
    heads = DeltaHeads(
        key_heads=config.integer("linear_num_key_heads"),
        value_heads=config.integer("linear_num_value_heads"),
        key_size=config.integer("linear_key_head_dim"),
        value_size=config.integer("linear_value_head_dim"),
        taps=config.integer("linear_conv_kernel_dim"),
        epsilon=config.number("rms_norm_eps"),
    )
    return DeltaNet(f"{layer}.linear_attn", config.integer("hidden_size"), heads)
