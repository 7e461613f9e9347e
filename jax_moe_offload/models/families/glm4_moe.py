"""GLM-4.5: DeepSeek's experts under grouped-query attention, with RoPE on half of each head."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly, draft_assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_layer import DraftLayer

DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 1,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
}


def build(config: Config) -> Decoder:
    def blocks(index: int, layer: str) -> assembly.Blocks:
        return _attention(config, layer), assembly.deepseek_mlp(config, index, layer)

    return assembly.decoder(config, blocks)


def draft_layer(config: Config) -> DraftLayer:
    return draft_assembly.deepseek(
        config, lambda layer: (_attention(config, layer), assembly.sigmoid_mlp(config, layer))
    )


def _attention(config: Config, layer: str) -> Attention:
    bias, qk_norm = config.flag("attention_bias"), "head" if config.flag("use_qk_norm") else None
    return assembly.attention(config, layer, qkv_bias=bias, qk_norm=qk_norm, partial_rope=True)
