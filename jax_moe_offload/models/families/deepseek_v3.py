"""DeepSeek-V3, R1 and Kimi-K2: latent attention, and experts chosen by sigmoids and groups."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly, draft_assembly
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_layer import DraftLayer

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
}


def build(config: Config) -> Decoder:
    def blocks(index: int, layer: str) -> assembly.Blocks:
        return assembly.latent_attention(config, layer), assembly.deepseek_mlp(config, index, layer)

    return assembly.decoder(config, blocks)


def draft_layer(config: Config) -> DraftLayer:
    def blocks(layer: str) -> assembly.Blocks:
        return assembly.latent_attention(config, layer), assembly.sigmoid_mlp(config, layer)

    return draft_assembly.deepseek(config, blocks)
