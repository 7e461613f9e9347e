"""DeepSeek-V3 and R1: latent attention, and experts chosen by sigmoids and groups."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.latent_attention import LatentAttention
from jax_moe_offload.models.blocks.rope import rope_from_config, yarn_gain
from jax_moe_offload.models.decoder import Decoder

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
        return _attention(config, layer), assembly.deepseek_mlp(config, index, layer)

    return assembly.decoder(config, blocks)


def _attention(config: Config, layer: str) -> LatentAttention:
    heads, plain_size = config.integer("num_attention_heads"), config.integer("qk_nope_head_dim")
    rotated_size = config.integer("qk_rope_head_dim", most=assembly.MAX_HEAD_SIZE)
    if rotated_size % 2:
        raise config.error("qk_rope_head_dim", "even")
    config.require("num_key_value_heads", heads)
    config.require("partial_rotary_factor", 1)
    gain = yarn_gain(config, "mscale_all_dim")
    return LatentAttention(
        f"{layer}.self_attn",
        hidden=config.integer("hidden_size"),
        heads=heads,
        query_rank=config.optional_integer("q_lora_rank"),
        rank=config.integer("kv_lora_rank"),
        plain_size=plain_size,
        rotated_size=rotated_size,
        value_size=config.integer("v_head_dim"),
        rope=rope_from_config(config, rotated_size),
        interleaved=config.flag("rope_interleave", True),
        scale=gain * gain * (plain_size + rotated_size) ** -0.5,
        bias=config.flag("attention_bias"),
    )
