"""IBM's Granite MoE, and Granite 4.0 H."""

from jax_moe_offload.checkpoint.gguf.architectures.common import BIASES, MAMBA, Architecture, Values, plain_decoder
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel


def _granite(model: GgufModel) -> Values:
    return plain_decoder(model) | _multipliers(model)


def _granite_hybrid(model: GgufModel) -> Values:
    kv_heads, heads = model.counts("attention.head_count_kv"), model.integer("ssm.time_step_rank")
    return _multipliers(model) | {
        "layer_types": ["attention" if count else "mamba" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "head_dim": model.head_size,
        "attention_bias": model.has_qkv_bias,
        "position_embedding_type": "rope" if model.metadata.flag(model.key("rope.scaling.finetuned"), True) else "nope",
        "intermediate_size": model.integer("feed_forward_length"),
        "shared_intermediate_size": model.integer("expert_shared_feed_forward_length"),
        "mamba_n_heads": heads,
        "mamba_d_head": model.integer("ssm.inner_size") // heads,
        "mamba_d_state": model.integer("ssm.state_size"),
        "mamba_n_groups": model.integer("ssm.group_count"),
        "mamba_d_conv": model.integer("ssm.conv_kernel"),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
    }


def _multipliers(model: GgufModel) -> Values:
    return {
        "attention_multiplier": model.number("attention.scale", model.head_size**-0.5),
        "embedding_multiplier": model.number("embedding_scale", 1),
        "residual_multiplier": model.number("residual_scale", 1),
        "logits_scaling": model.number("logit_scale"),
    }


ARCHITECTURES = {
    "granitehybrid": Architecture(
        "granitemoehybrid", _granite_hybrid, rf"{BIASES}|{MAMBA}|ffn_(gate|up|down)_shexp\.weight"
    ),
    "granitemoe": Architecture("granitemoe", _granite, BIASES),
}
