"""Architectures with grouped-query attention in every layer, and no shared expert."""

from jax_moe_offload.checkpoint.gguf.architectures.common import (
    BIASES,
    QK_NORMS,
    QKV,
    SCORING,
    Architecture,
    Values,
    attention,
    plain_decoder,
)
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_GPT_OSS = r"attn_sinks\.weight|ffn_gate_inp\.bias|ffn_(gate|up|down)_exps\.bias"


def _mixtral(model: GgufModel) -> Values:
    """The published Mixtral has no window, and the converter writes none."""
    return plain_decoder(model) | {"sliding_window": model.integer("attention.sliding_window", 0, least=0)}


def _olmoe(model: GgufModel) -> Values:
    """The published OLMoE does not clip, and the converter writes no limit."""
    clip = model.metadata.number(model.key("attention.clamp_kqv"), 0, zero=True)
    return plain_decoder(model) | {"clip_qkv": clip or None}


def _gpt_oss(model: GgufModel) -> Values:
    return attention(model) | {
        "intermediate_size": model.integer("expert_feed_forward_length"),
        "sliding_window": model.integer("attention.sliding_window"),
        "truncate": model.value("rope.scaling.yarn_truncate") or False,  # as published, for files older than the key
    }


def _minimax(model: GgufModel) -> Values:
    scoring = model.integer("expert_gating_func", 2)
    return plain_decoder(model) | {"scoring_func": SCORING.get(scoring, scoring)}


ARCHITECTURES = {
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, f"{BIASES}|{_GPT_OSS}"),
    "llama": Architecture("mixtral", _mixtral, QKV),
    "minimax-m2": Architecture("minimax_m2", _minimax, rf"{QKV}|{QK_NORMS}|exp_probs_b\.bias"),
    "olmoe": Architecture("olmoe", _olmoe, f"{BIASES}|{QK_NORMS}"),
}
