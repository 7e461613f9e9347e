"""Qwen1.5 and Qwen2 MoE: biases on queries, keys and values, and a shared expert with a sigmoid gate."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}


def build(config: Config) -> Decoder:
    window = config.optional_integer("sliding_window") if config.flag("use_sliding_window") else None
    limit = config.integer("max_window_layers", least=0) if window else 0
    windows = assembly.windows(config, window, lambda index: index % 2 == 0 and index < limit)
    routing = assembly.routing(config, renormalize=config.flag("norm_topk_prob"))

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention = assembly.attention(config, layer, qkv_bias=config.flag("qkv_bias", True), window=windows[index])
        dense = assembly.qwen_dense_mlp(config, index, layer)
        return attention, dense or assembly.gated_shared_mlp(config, layer, routing)

    return assembly.decoder(config, blocks)
