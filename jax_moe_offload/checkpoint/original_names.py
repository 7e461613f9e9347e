"""Renames tensors for the families whose published files do not use the names of transformers' modules."""

import re

# Each pattern is replaced in turn. transformers writes some names half converted, so any of them may be absent.
_STREAMS = ((r"\.hc_(attn|ffn)_(fn|base|scale)$", r".\1_hc.\2"),)
_DEEPSEEK_V4 = (
    (r"^embed\.", "model.embed_tokens."),
    (r"^(layers|norm)\.", r"model.\1."),
    (r"^head\.", "lm_head."),
    (r"^(model\.)?hc_head(_|\.hc_)", "model.hc_head.hc_"),
    (r"\.(w\w+|[eh]_proj)\.scale$", r".\1.weight_scale"),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"_attn\.indexer\.(compressor\.)?", "_attn.compressor.indexer."),
    (r"indexer\.weights_proj\.", "indexer.scorer.weights_proj."),
    (r"(_attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.w(q_a|q_b|o_a|o_b|kv|gate)\.", r".\1_proj."),
    (r"\.ape$", ".position_bias"),
    (r"\.attn_sink$", ".sinks"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    *(
        (rf"shared_experts\.w{number}\.", f"shared_experts.{part}_proj.")
        for number, part in enumerate(("gate", "down", "up"), 1)
    ),
    *_STREAMS,
)
_INKLING = (
    (r"^model\.llm\.unembed\.", "lm_head."),
    (r"^model\.llm\.", "model."),
    (r"^model\.embed\.", "model.embed_tokens."),
    (r"^model\.embed_norm\.", "model.embed_tokens.embed_norm."),
    (r"attn_res\.attn_queries\.(\d{1,9})$", lambda found: f"layers.{int(found[1]) + 1}.attention_input.query"),
    (r"attn_res\.mlp_queries\.(\d+)$", r"layers.\1.mlp_input.query"),
    (r"attn_res\.output_query$", "final_input.query"),
    (r"\.controllers\.attn\.", ".controllers.q."),
    (r"\.controllers\.(\w+)\.down_weight$", r".\1_message_gate.down_proj.weight"),
    (r"\.controllers\.(\w+)\.gain_weight$", r".\1_message_gate.message_gate_proj.weight"),
    (r"\.controllers\.(\w+)\.forget_weight$", r".\1_message_gate.forget_gate_proj.weight"),
    (r"\.attn\.", ".self_attn."),
    (r"\.w(q|k|v|o)_(du|dv|ud)\.", r".\1_proj.linear."),
    (r"\.wr_du\.", ".relative_position_bias.linear."),
    (r"\.rel_logits_proj\.", ".relative_position_bias."),
    (r"\.rel_l2_clip\.", ".relative_position_bias.norm."),
    (r"\.q_l2_clip\.", ".q_proj.norm."),
    (r"\.gate_attn\.", ".o_proj.gate_proj."),
    (r"\.attn_sink_proj\.", ".sink_proj."),
    (r"sconv\.weight$", "sconv.conv1d.weight"),
    (r"\.static_w$", ".static_weight"),
    (r"\.weight_proj$", ".weight_proj.weight"),
    (r"\.(k|v)_sconv\.", r".\1_proj.sconv."),
    (r"\.attn_sconv\.", ".post_attention_convolution."),
    (r"\.mlp_sconv\.", ".post_mlp_convolution."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"_input_norm\.", "_input_layernorm."),
    (r"\.mlp_norm\.", ".post_attention_layernorm."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
)
_GLM5_NEXT = (
    (r"_attn\.(f_[ab]_proj|dt_bias|A_log)", r"_attn.forget_gate.\1"),
    (r"_compress_gate$", "_compress_gate.weight"),  # It is no layer, but is fused with one.
    *_STREAMS,
)
_RULES = {
    family: [(re.compile(pattern), replacement) for pattern, replacement in rules]
    for family, rules in {
        "deepseek_v4": _DEEPSEEK_V4,
        "glm5_next": _GLM5_NEXT,
        "glm5_next_text": _GLM5_NEXT,
        "inkling2_loop": _INKLING,
        "inkling2_loop_text": _INKLING,
    }.items()
}


def module_name(model_type: object, stored: str) -> str:
    """A stored tensor's name as transformers' modules have it."""
    for pattern, replacement in _RULES.get(str(model_type), ()):
        stored = pattern.sub(replacement, stored)
    return stored
