"""What an architecture declares, and the settings and tensors that several have in common."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

Values = dict[str, Any]  # by the keys of `config.json`

SCORING = {1: "softmax", 2: "sigmoid"}  # by llama.cpp's `expert_gating_func`
# Each setting changes what llama.cpp computes unless it has this value, so a file with another value is refused.
NEUTRAL_SETTINGS = {
    "attention.causal": True,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window_pattern": 2,
    "attention.temperature_scale": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
WINDOW_PATTERN = "attention.sliding_window_pattern"

# Parts of `Architecture.tensors`.
QKV = r"attn_(q|k|v|qkv)\.weight"
QKV_BIASES = rf"{QKV}|attn_(q|k|v|qkv)\.bias"
BIASES = rf"{QKV_BIASES}|attn_output\.bias"
QK_NORMS = r"attn_[qk]_norm\.weight"
DEEPSEEK_MLP = r"ffn_(gate|up|down)(_shexp)?\.weight|exp_probs_b\.bias"
MAMBA = r"ssm_(in|out|norm|conv1d)\.weight|ssm_(conv1d|dt)\.bias|ssm_[ad]"
LATENT = r"attn_(q|q_a|q_a_norm|q_b|kv_a_mqa|kv_a_norm|kv_b|k_b|v_b)\.weight|attn_(q_a|kv_a_mqa|output)\.bias"


class Architecture(NamedTuple):
    """One value of `general.architecture`. Its patterns list every tensor that a file may have."""

    model_type: str
    values: Callable[[GgufModel], Values]  # reads its own settings
    tensors: str  # a pattern of the tensors that a layer may have, beside those of every architecture
    outside: str = "output_norm"  # a pattern of the modules outside the layers, beside the embedding and the head
    reads: tuple[str, ...] = ()  # keys of `NEUTRAL_SETTINGS` that it supports, and so may have any value


def attention(model: GgufModel) -> Values:
    size = model.head_size
    if size % 2:
        raise model.metadata.error(model.key("attention.key_length"), "even")
    model.metadata.require(model.key("attention.value_length"), size)
    rotated = model.integer("rope.dimension_count", size, most=size)
    return {
        "head_dim": size,
        "num_key_value_heads": model.integer("attention.head_count_kv", model.integer("attention.head_count")),
        "partial_rotary_factor": math.nextafter(rotated / size, 1),  # Or `int(size * factor)` may lose a column.
        "attention_bias": model.has_qkv_bias,
    }


def plain_decoder(model: GgufModel) -> Values:
    return attention(model) | {"intermediate_size": model.integer("feed_forward_length")}


def grouped_routing(model: GgufModel) -> Values:
    # transformers' own config names no scoring, so the converter may write none. Only sigmoids have a choice bias.
    scoring = model.integer("expert_gating_func", 2 if model.has("exp_probs_b.bias") else 1)
    return {
        "scoring_func": SCORING.get(scoring, scoring),
        "moe_intermediate_size": model.integer("expert_feed_forward_length"),
        "n_group": model.integer("expert_group_count", 1, least=0) or 1,
        "topk_group": model.integer("expert_group_used_count", 1, least=0) or 1,
        "routed_scaling_factor": model.number("expert_weights_scale", 1),
        "norm_topk_prob": model.metadata.flag(model.key("expert_weights_norm")),
    }


def deepseek_mlp(model: GgufModel) -> Values:
    return grouped_routing(model) | {
        "first_k_dense_replace": model.integer("leading_dense_block_count", 0, least=0),
        "intermediate_size": model.integer("feed_forward_length"),
        "n_shared_experts": model.integer("expert_shared_count", least=int(model.has("ffn_up_shexp.weight"))),
    }


def epsilon(model: GgufModel) -> float:
    """Of the RMS norms. For Nemotron, the converter writes it under the key of a layer norm."""
    usual, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
    return model.number(other if model.value(usual) is None and model.value(other) else usual)


def rope(model: GgufModel) -> Values:
    kind = model.metadata.choice(model.key("rope.scaling.type"), ("none", "yarn"), "none")
    plain = {"rope_type": "default", "rope_theta": model.number("rope.freq_base", 10_000)}
    if kind == "none":
        return plain
    return plain | {
        "rope_type": "yarn",
        "factor": model.number("rope.scaling.factor"),
        "original_max_position_embeddings": model.value("rope.scaling.original_context_length"),
        "attention_factor": model.value("rope.scaling.yarn_attn_factor"),
        **{key: model.value(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")},
    }
