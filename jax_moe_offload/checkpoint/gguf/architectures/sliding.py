"""Gemma 4, Laguna and MiMo, whose layers with a sliding window have their own heads and RoPE."""

import math

from jax_moe_offload.checkpoint.gguf.architectures.common import (
    DEEPSEEK_MLP,
    QK_NORMS,
    QKV,
    WINDOW_PATTERN,
    Architecture,
    Values,
    grouped_routing,
    rope,
)
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_GEMMA4 = (
    r"(attn_[qkv]|ffn_(gate|up|down)|post_ffw_norm(_[12])?|pre_ffw_norm_2|layer_output_scale)\.weight"
    r"|attn_(q|k|v|output)\.bias|ffn_(down_exps|gate_inp)\.scale"
)
_MIMO = r"(ffn_(gate|up|down)|attn_sinks)\.weight|exp_probs_b\.bias"


def _gemma4(model: GgufModel) -> Values:
    """It assumes that RoPE turns a quarter of a full layer's head. Only a tensor tells, which `GgufTensors` checks."""
    sliding, kv_heads = model.by_layer(WINDOW_PATTERN), model.value("attention.head_count_kv")
    kv_heads = model.by_layer("attention.head_count_kv") if isinstance(kv_heads, list) else [kv_heads] * model.layers
    sizes = [model.integer(f"attention.key_length{'_swa' if flag else ''}") for flag in sliding]
    kinds = list(model.kinds.values())
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": model.number("rope.freq_base")}
    return {
        "enable_moe_block": True,
        "hidden_size_per_layer_input": model.integer("embedding_length_per_layer_input", 0, least=0),
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in sliding],
        "per_layer_config": {
            str(index): {"head_dim": sizes[index], "num_key_value_heads": heads} for index, heads in enumerate(kv_heads)
        },
        "global_head_dim": model.head_size,
        "sliding_window": model.integer("attention.sliding_window"),
        "attention_k_eq_v": kinds.count("attn_k.weight") > kinds.count("attn_v.weight"),
        "attention_bias": model.has_qkv_bias,
        "intermediate_size": model.integer("feed_forward_length"),
        "moe_intermediate_size": model.integer("expert_feed_forward_length"),
        "final_logit_softcapping": model.value("final_logit_softcapping") or None,
        "rope_parameters": {
            "full_attention": full,
            "sliding_attention": {"rope_theta": model.number("rope.freq_base_swa")},
        },
    }


def _laguna(model: GgufModel) -> Values:
    """The converter drops the kinds of layer. As published, every fourth has no window, from the first on."""
    heads, size = model.counts("attention.head_count"), model.head_size
    window = model.integer("attention.sliding_window", 0, least=0)
    dense = model.integer("leading_dense_block_count", least=0)
    gate = model.tensors.get("blk.0.attn_gate.weight")
    model.metadata.require(model.key("expert_gating_func"), 2)
    return _ropes_by_kind(model, model.integer("rope.dimension_count_swa", size, most=size)) | {
        "head_dim": size,
        "num_attention_heads_per_layer": heads,
        "num_key_value_heads": model.integer("attention.head_count_kv"),
        "gating": "per-head" if gate and gate.shape[0] == heads[0] else "per-element",
        "sliding_window": window,
        "layer_types": [
            "sliding_attention" if window and index % 4 else "full_attention" for index in range(len(heads))
        ],
        "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(len(heads))],
        "intermediate_size": model.integer("feed_forward_length"),
        "moe_intermediate_size": model.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": model.integer("expert_shared_feed_forward_length"),
        "moe_routed_scaling_factor": model.number("expert_weights_scale", 1),
        "norm_topk_prob": model.value("expert_weights_norm"),
    }


def _mimo(model: GgufModel) -> Values:
    sliding = [int(flag) for flag in model.by_layer(WINDOW_PATTERN)]
    kv_heads = dict(zip(sliding, model.counts("attention.head_count_kv"), strict=True))
    values = grouped_routing(model) | _ropes_by_kind(model, model.integer("rope.dimension_count"))
    return values | {
        "head_dim": model.head_size,
        "v_head_dim": model.integer("attention.value_length"),
        "hybrid_layer_pattern": sliding,
        "num_key_value_heads": kv_heads.get(0),
        "swa_num_key_value_heads": kv_heads.get(1),
        "sliding_window": model.integer("attention.sliding_window"),
        "attention_value_scale": model.number("attention.value_scale", 1),
        "moe_layer_freq": [int(f"blk.{index}.ffn_gate_inp.weight" in model.tensors) for index in range(model.layers)],
        "intermediate_size": model.integer("feed_forward_length"),
        "norm_topk_prob": True,
    }


def _ropes_by_kind(model: GgufModel, sliding_columns: int) -> Values:
    """RoPE's settings for each kind of layer. YaRN applies only to those without a window."""

    def turning(columns: int) -> Values:
        return {"partial_rotary_factor": min(math.nextafter(columns / model.head_size, 2), 1)}

    full = rope(model) | turning(model.integer("rope.dimension_count", model.head_size))
    sliding = {"rope_theta": model.number("rope.freq_base_swa", 10_000)} | turning(sliding_columns)
    return {"rope_type": "default", "rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


ARCHITECTURES = {
    "gemma4": Architecture("gemma4", _gemma4, f"{QK_NORMS}|{_GEMMA4}", "output_norm|rope_freqs", (WINDOW_PATTERN,)),
    "laguna": Architecture("laguna", _laguna, rf"attn_(q|k|v|gate)\.weight|{QK_NORMS}|{DEEPSEEK_MLP}"),
    "mimo2": Architecture("mimo_v2_flash", _mimo, f"{QKV}|{_MIMO}", reads=(WINDOW_PATTERN,)),
}
