"""DeepSeek-V2 and V3, and the architectures that have their experts: GLM-4.5 and Mistral Small 4."""

from jax_moe_offload.checkpoint.gguf.architectures.common import (
    DEEPSEEK_MLP,
    LATENT,
    QK_NORMS,
    QKV_BIASES,
    Architecture,
    Values,
    attention,
    deepseek_mlp,
)
from jax_moe_offload.checkpoint.gguf.architectures.expert_groups import expert_groups
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel


def _deepseek(model: GgufModel) -> Values:
    # Files from before `kv_b_proj` was split have a head's sizes under the plain keys.
    suffix = "" if model.value("attention.key_length_mla") is None else "_mla"
    rotated = model.integer("rope.dimension_count")
    gain = model.metadata.number(model.key("rope.scaling.yarn_log_multiplier"), 0, zero=True, most=1e6)
    values = deepseek_mlp(model)
    if model.value("expert_group_count") is None and (groups := expert_groups(model, values["scoring_func"])):
        values["n_group"], values["topk_group"] = groups
    if values["scoring_func"] == "softmax" and not model.has("exp_probs_b.bias"):
        method = "greedy" if values["n_group"] == 1 else "group_limited_greedy"
        values |= {"model_type": "deepseek_v2", "topk_method": method}
    return values | {
        "q_lora_rank": model.value("attention.q_lora_rank"),
        "kv_lora_rank": model.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": model.integer(f"attention.key_length{suffix}", least=rotated + 1) - rotated,
        "v_head_dim": model.integer(f"attention.value_length{suffix}"),
        "attention_bias": model.has("attn_q_a.bias", "attn_kv_a_mqa.bias", "attn_output.bias"),
        **dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * gain, 6)),
    }


def _glm4(model: GgufModel) -> Values:
    return attention(model) | deepseek_mlp(model) | {"use_qk_norm": model.has("attn_q_norm.weight")}


def _mistral4(model: GgufModel) -> Values:
    """If the converter dropped `llama_4_scaling_beta`, it takes the published model's value."""
    growth = model.metadata.number(model.key("attention.temperature_scale"), 0.1, zero=True)
    model.metadata.require(
        model.key("attention.temperature_length"), model.value("rope.scaling.original_context_length")
    )
    model.metadata.require(model.key("expert_gating_func"), 1)
    return _deepseek(model) | {"model_type": "mistral4", "llama_4_scaling_beta": growth}


ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", _deepseek, f"{LATENT}|{DEEPSEEK_MLP}"),
    "glm4moe": Architecture("glm4_moe", _glm4, f"{QKV_BIASES}|{QK_NORMS}|{DEEPSEEK_MLP}"),
    "mistral4": Architecture(
        "mistral4", _mistral4, rf"{LATENT}|ffn_(gate|up|down)(_shexp)?\.weight", reads=("attention.temperature_scale",)
    ),
}
