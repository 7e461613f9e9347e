"""Families whose published files name nearly every tensor otherwise than transformers' modules do."""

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
_RULES = {
    family: [(re.compile(pattern), replacement) for pattern, replacement in rules]
    for family, rules in {"deepseek_v4": _DEEPSEEK_V4}.items()
}


def module_name(model_type: object, stored: str) -> str:
    """A stored tensor's name as transformers' modules have it."""
    for pattern, replacement in _RULES.get(str(model_type), ()):
        stored = pattern.sub(replacement, stored)
    return stored
