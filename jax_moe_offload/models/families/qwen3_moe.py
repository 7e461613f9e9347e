"""Qwen3 MoE: each head's queries and keys are normalised, and there is no shared expert."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}


def build(config: Config) -> Decoder:
    window = config.optional_integer("sliding_window") if config.flag("use_sliding_window") else None
    bias, width = config.flag("attention_bias"), config.integer("moe_intermediate_size")
    routing = assembly.routing(config, renormalize=config.flag("norm_topk_prob"))

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention = assembly.attention(config, layer, qkv_bias=bias, out_bias=bias, qk_norm="head", window=window)
        dense = assembly.qwen_dense_mlp(config, index, layer)
        return attention, dense or assembly.sparse_mlp(config, f"{layer}.mlp", width, routing)

    return assembly.decoder(config, blocks)
