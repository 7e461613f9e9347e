"""Nemotron-H with experts."""

from jax_moe_offload.checkpoint.gguf.architectures.common import (
    MAMBA,
    QKV,
    Architecture,
    Values,
    epsilon,
    grouped_routing,
)
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_NEMOTRON = rf"{MAMBA}|ffn_((up|down)_shexp|latent_(up|down))\.weight|exp_probs_b\.bias"


def _nemotron(model: GgufModel) -> Values:
    kv_heads, widths = model.by_layer("attention.head_count_kv"), model.by_layer("feed_forward_length")
    heads = model.integer("ssm.time_step_rank")
    return grouped_routing(model) | {
        "hybrid_override_pattern": "".join(
            "E" if width else "*" if kv else "M" for kv, width in zip(kv_heads, widths, strict=True)
        ),
        "layer_norm_epsilon": epsilon(model),
        "num_key_value_heads": max(kv_heads),
        "head_dim": model.head_size,
        "mamba_num_heads": heads,
        "mamba_head_dim": model.integer("ssm.inner_size") // heads,
        "ssm_state_size": model.integer("ssm.state_size"),
        "n_groups": model.integer("ssm.group_count"),
        "moe_latent_size": model.value("moe_latent_size"),
        "conv_kernel": model.integer("ssm.conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "moe_shared_expert_intermediate_size": model.integer("expert_shared_feed_forward_length"),
    }


ARCHITECTURES = {"nemotron_h_moe": Architecture("nemotron_h", _nemotron, f"{QKV}|{_NEMOTRON}")}
