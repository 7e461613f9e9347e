"""Mixtral: a plain decoder, with an optional sliding window on every layer."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
}


def build(config: Config) -> Decoder:
    window = config.optional_integer("sliding_window")
    width, routing = config.integer("intermediate_size"), assembly.routing(config)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention = assembly.attention(config, layer, window=window)
        return attention, assembly.sparse_mlp(config, f"{layer}.block_sparse_moe", width, routing)

    return assembly.decoder(config, blocks)
