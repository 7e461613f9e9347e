"""Qwen3.5 MoE: gated delta nets with gated attention at every fourth layer, and norms that scale by 1 + w."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly, draft_assembly
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_layer import DraftLayer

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
    linear, routing = assembly.linear_layers(config), assembly.routing(config)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        mixer = assembly.delta_net(config, layer) if linear[index] else assembly.gated_attention(config, layer)
        return mixer, assembly.gated_shared_mlp(config, layer, routing)

    return assembly.decoder(config, blocks, norm_offset=1)


def draft_layer(config: Config) -> DraftLayer:
    routing = assembly.routing(config, renormalize=config.flag("norm_topk_prob", True))

    def blocks(layer: str) -> assembly.Blocks:
        return assembly.gated_attention(config, layer), assembly.gated_shared_mlp(config, layer, routing)

    return draft_assembly.qwen(config, blocks)
