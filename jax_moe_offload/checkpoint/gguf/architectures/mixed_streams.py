"""DeepSeek-V4 and GLM-5.3, whose residual streams mix."""

from jax_moe_offload.checkpoint.gguf.architectures.common import LATENT, Architecture, Values, deepseek_mlp
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_STREAMS = r"hc_(attn|ffn)_(fn|base|scale)\.weight|ffn_(gate|up|down)_shexp\.weight|exp_probs_b\.bias"
_DEEPSEEK4 = (
    r"(attn_(q_a|q_a_norm|q_b|kv|kv_a_norm|output_[ab]|sinks)|(attn|indexer)_compressor_(ape|kv|gate|norm)"
    rf"|indexer\.(attn_q_b|proj)|ffn_gate_tid2eid)\.weight|{_STREAMS}"
)
_GLM5 = (
    r"(attn_[kv]|ssm_(conv1d_[qkv]|[fg]_[ab]|beta|norm)|indexer\.(attn_q_b|attn_k|k_norm|proj)|ffn_(gate|up|down)"
    rf"|indexer_compressor_(ape|gate))\.weight|ssm_a|(ssm_dt|indexer\.k_norm)\.bias|{_STREAMS}"
)
_SQRT_SOFTPLUS = 4  # as `expert_gating_func`


def _deepseek4(model: GgufModel) -> Values:
    model.metadata.require(model.key("expert_gating_func"), _SQRT_SOFTPLUS)
    model.metadata.require(model.key("attention.value_length"), model.head_size)
    return _shared(model) | {
        "head_dim": model.head_size,
        "num_key_value_heads": model.integer("attention.head_count_kv", 1),
        "qk_rope_head_dim": model.integer("rope.dimension_count"),
        "sliding_window": model.integer("attention.sliding_window"),
        "o_groups": model.integer("attention.output_group_count"),
        "o_lora_rank": model.integer("attention.output_lora_rank"),
        "compress_ratios": model.metadata.integers(model.key("attention.compress_ratios")),
        "compress_rope_theta": model.number("attention.compress_rope_freq_base"),
        "num_hash_layers": model.integer("hash_layer_count", least=0),
    }


def _glm5(model: GgufModel) -> Values:
    dense, own_choices = model.integer("leading_dense_block_count", 0, least=0), "attention.indexer.types"
    if isinstance(kinds := model.value(own_choices), list) and not all(kinds):
        raise model.metadata.error(model.key(own_choices), "true for every layer, as none may share an indexer")
    model.metadata.require(model.key("attention.indexer.kpool_select_tail"), True)
    values = deepseek_mlp(model) | _shared(model)
    return values | {
        "layer_types": [
            "indexed_attention" if heads else "linear_attention" for heads in model.counts("attention.head_count_kv")
        ],
        "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(model.layers)],
        "linear_num_heads": model.heads,
        "linear_head_dim": model.integer("kda.head_dim"),
        "linear_conv_kernel_dim": model.integer("ssm.conv_kernel"),
        "linear_lower_bound": model.value("kda.gate_lower_bound"),
        "kv_lora_rank": model.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": model.value("rope.dimension_count"),
        "qk_nope_head_dim": model.integer("attention.key_length_mla"),
        "v_head_dim": model.integer("attention.value_length_mla"),
        "attention_bias": model.has("attn_q_a.bias"),
        "index_kpool": model.integer("attention.indexer.kpool"),
    }


def _shared(model: GgufModel) -> Values:
    return {
        "q_lora_rank": model.integer("attention.q_lora_rank"),
        "index_n_heads": model.integer("attention.indexer.head_count"),
        "index_head_dim": model.integer("attention.indexer.key_length"),
        "index_topk": model.integer("attention.indexer.top_k"),
        "hc_mult": model.integer("hyper_connection.count"),
        "hc_sinkhorn_iters": model.integer("hyper_connection.sinkhorn_iterations"),
        "hc_eps": model.number("hyper_connection.epsilon"),
        "moe_intermediate_size": model.integer("expert_feed_forward_length"),
        "n_shared_experts": model.integer("expert_shared_count"),
        "routed_scaling_factor": model.number("expert_weights_scale", 1),
        "norm_topk_prob": model.metadata.flag(model.key("expert_weights_norm")),
        "swiglu_limit": _limit(model),
    }


def _limit(model: GgufModel) -> object:
    """SwiGLU's clamp. A file has one for each layer's routed experts, and may have another for its shared one."""
    routed, shared = model.value("swiglu_clamp_exp"), model.value("swiglu_clamp_shexp")
    limits = [own[: model.layers] if isinstance(own, list) else [own] for own in (routed, shared or routed)]
    if not limits[0] or any(limit != limits[0][0] for own in limits for limit in own):
        raise model.metadata.error(model.key("swiglu_clamp_exp"), "one limit for every layer, and for shared experts")
    return limits[0][0]


ARCHITECTURES = {
    "deepseek4": Architecture("deepseek_v4", _deepseek4, _DEEPSEEK4, "output_(norm|hc_(fn|base|scale))"),
    **dict.fromkeys(("glm5-next", "glm5next"), Architecture("glm5_next", _glm5, f"{LATENT}|{_GLM5}")),
}
