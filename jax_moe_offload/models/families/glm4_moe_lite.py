"""GLM-4.7-Flash: DeepSeek-V3's blocks, with a list that says which layers are dense."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.families import deepseek_v3

DEFAULTS = {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "n_shared_experts": 1,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
}

draft_layer = deepseek_v3.draft_layer


def build(config: Config) -> Decoder:
    dense = assembly.dense_layers(config, lambda index: index < config.integer("first_k_dense_replace", least=0))

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention = assembly.latent_attention(config, layer)
        if dense[index]:
            return attention, assembly.dense_mlp(config, f"{layer}.mlp", config.integer("intermediate_size"))
        return attention, assembly.sigmoid_mlp(config, layer)

    return assembly.decoder(config, blocks)
