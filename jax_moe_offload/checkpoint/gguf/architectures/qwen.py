"""Qwen's architectures, from Qwen2 MoE to Qwen3.8-Flash-Next."""

from jax_moe_offload.checkpoint.gguf.architectures.common import (
    BIASES,
    QK_NORMS,
    QKV_BIASES,
    Architecture,
    Values,
    attention,
)
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_MAX_HEADS = 2**12
_GATED_SHARED = r"ffn_(gate|up|down|gate_inp)_shexp\.weight"
_DELTA_NET = r"attn_gate\.weight|ssm_(alpha|beta|conv1d|norm|out)\.weight|ssm_a|ssm_dt\.bias"
_QWEN3_5 = f"{BIASES}|{QK_NORMS}|{_GATED_SHARED}|{_DELTA_NET}"
_QWEN4 = (
    r"(attn_qkv_gate|ssm_beta_alpha|hc_(attn|ffn)_(norm|up|down|inject|down_inject)|indexer\.[qk]_(proj|norm)"
    r"|ple_(conv1d|key|value|norm_(conv|key|query)))\.weight"
)


def _qwen3(model: GgufModel) -> Values:
    width = model.integer("expert_feed_forward_length")
    return attention(model) | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _qwen2(model: GgufModel) -> Values:
    return _qwen3(model) | {
        "shared_expert_intermediate_size": model.integer("expert_shared_feed_forward_length"),
        "qkv_bias": model.has_qkv_bias,
        "norm_topk_prob": False,
    }


def _qwen3_5(model: GgufModel) -> Values:
    key_heads, value_heads = model.integer("ssm.group_count"), model.integer("ssm.time_step_rank", most=_MAX_HEADS)
    for name, divisor in ("ssm.time_step_rank", key_heads), ("ssm.inner_size", value_heads):
        if model.integer(name) % divisor:
            raise model.metadata.error(model.key(name), f"a multiple of the {divisor} heads")
    values = _qwen3(model) | {
        "shared_expert_intermediate_size": model.integer("expert_shared_feed_forward_length"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": model.integer("ssm.state_size"),
        "linear_value_head_dim": model.integer("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": model.integer("ssm.conv_kernel"),
        "full_attention_interval": model.integer("full_attention_interval", 4),
    }
    if model.value("attention.recurrent_layers") is not None:
        recurrent = model.by_layer("attention.recurrent_layers")
        values["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in recurrent]
    return values


def _qwen4(model: GgufModel) -> Values:
    # Under some versions of transformers, the converter gives a ratio only to the block for multi-token prediction.
    ratios = set(model.metadata.integers(model.key("attention.compress_ratios"))) - {0}
    if len(ratios) != 1:
        raise model.metadata.error(
            model.key("attention.compress_ratios"), "the same for all layers of attention, and not 0"
        )
    values = _qwen3_5(model) | {
        "output_gate_type": "sigmoid",
        "hc_count": model.integer("hyper_connection.count"),
        "hc_lowrank": model.integer("hyper_connection.low_rank"),
        "indexer_n_heads": model.integer("attention.indexer.head_count"),
        "indexer_head_dim": model.integer("attention.indexer.key_length"),
        "indexer_budget": model.integer("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }
    if not (layers := model.metadata.integers(model.key("ple.layers"))):
        if model.has("ple_value.weight"):
            raise model.metadata.error(model.key("ple.layers"), "the layer that has the file's weights for n-grams")
        return values
    if len(layers) > 1:
        raise model.metadata.error(model.key("ple.layers"), "one layer, as a file has one table")
    order, heads = model.integer("ple.ngram_size"), model.integer("ple.heads_per_ngram")
    return values | {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": order,
        "heads_per_ngram": heads,
        "ple_embed_dim": (order - 1) * heads * model.integer("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": model.integer("ple.conv_kernel"),
        "eos_token_id": model.integer("ple.eos_token_id", least=0),
    }


ARCHITECTURES = {
    "qwen2moe": Architecture("qwen2_moe", _qwen2, f"{QKV_BIASES}|{_GATED_SHARED}"),
    "qwen35moe": Architecture("qwen3_5_moe", _qwen3_5, _QWEN3_5),
    "qwen3moe": Architecture("qwen3_moe", _qwen3, f"{BIASES}|{QK_NORMS}"),
    "qwen3next": Architecture("qwen3_next", _qwen3_5, rf"{_QWEN3_5}|ssm_(in|ba)\.weight"),
    "qwen4exp": Architecture(
        "qwen4_exp", _qwen4, f"{_QWEN3_5}|{_QWEN4}", "output_hc_(norm|up|down)|per_layer_token_embd"
    ),
}
