"""Mistral Small 4: latent attention whose queries grow with their position, and experts chosen by a softmax."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1048576,
}
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def build(config: Config) -> Decoder:
    if "rope_parameters" not in config and "rope_type" not in config:
        config = config.with_defaults(_USUAL_ROPE)
    # Its config counts the rotated columns a second time, as their share of a whole query.
    rotated = config.integer("qk_rope_head_dim")
    config.require("partial_rotary_factor", rotated / (rotated + config.integer("qk_nope_head_dim")))
    config = config.with_values({"partial_rotary_factor": 1})
    growth = config.number("llama_4_scaling_beta", 0, zero=True)
    period = config.integer("original_max_position_embeddings") if growth else 1
    renormalize, scale = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor")
    routing = assembly.grouped_routing(config, renormalize=renormalize, scale=scale)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        mlp = assembly.leading_dense_mlp(config, index, layer) or assembly.shared_mlp(config, layer, routing)
        return assembly.latent_attention(config, layer, growth=growth, period=period), mlp

    return assembly.decoder(config, blocks)
