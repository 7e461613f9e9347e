"""IBM's Granite MoE: a plain decoder with multipliers on the embedding, the scores, the residuals and the logits."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
}


def build(config: Config) -> Decoder:
    width, routing = config.integer("intermediate_size"), assembly.routing(config)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        mlp = assembly.sparse_mlp(config, f"{layer}.block_sparse_moe", width, routing, router_name="router")
        return attention(config, layer), mlp

    return assembly.decoder(config, blocks, **multipliers(config))


def attention(config: Config, layer: str) -> Attention:
    bias, scale = config.flag("attention_bias"), config.number("attention_multiplier", 1)
    return assembly.attention(config, layer, qkv_bias=bias, out_bias=bias, scale=scale)


def multipliers(config: Config) -> dict[str, float]:
    """As `assembly.decoder` takes them."""
    return {
        "residual_scale": config.number("residual_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "logit_scale": 1 / config.number("logits_scaling", 1),
    }
