"""OLMoE: queries and keys are normalised over all heads at once, and may be clipped along with the values."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 50304,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "intermediate_size": 2048,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
}


def build(config: Config) -> Decoder:
    config.require("sliding_window", None)
    bias, clip = config.flag("attention_bias"), config.number("clip_qkv") if "clip_qkv" in config else None
    width = config.integer("intermediate_size")
    routing = assembly.routing(config, renormalize=config.flag("norm_topk_prob"))

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention = assembly.attention(config, layer, qkv_bias=bias, out_bias=bias, qk_norm="projection", clip=clip)
        return attention, assembly.sparse_mlp(config, f"{layer}.mlp", width, routing)

    return assembly.decoder(config, blocks)
