"""From a GGUF's metadata to the `config.json` that it was converted from.

The converter drops some settings. Those take the values of the architecture's published models.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import damaged
from jax_moe_offload.checkpoint.gguf import inkling, mixed_streams
from jax_moe_offload.checkpoint.gguf.files import Files
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel
from jax_moe_offload.checkpoint.gguf.published import expert_groups
from jax_moe_offload.errors import CheckpointError

Values = dict[str, Any]

_MAX_HEADS = 2**12
_SCORING = {1: "softmax", 2: "sigmoid"}
# Each changes what llama.cpp computes, in a way that no family does, unless it has this value.
_NEUTRAL = {
    "attention.causal": True,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window_pattern": 2,
    "attention.temperature_scale": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


def _attention(model: GgufModel) -> Values:
    size = model.head_size
    if size % 2:
        raise model.metadata.error(model.key("attention.key_length"), "even")
    model.metadata.require(model.key("attention.value_length"), size)
    rotated = model.integer("rope.dimension_count", size, most=size)
    return {
        "head_dim": size,
        "num_key_value_heads": model.integer("attention.head_count_kv", model.integer("attention.head_count")),
        "partial_rotary_factor": math.nextafter(rotated / size, 1),  # Families round its product with the size down.
        "attention_bias": model.has_qkv_bias,
    }


def _plain(model: GgufModel) -> Values:
    return _attention(model) | {"intermediate_size": model.integer("feed_forward_length")}


def _mixtral(model: GgufModel) -> Values:
    """The published Mixtral has no window, and the converter writes none."""
    return _plain(model) | {"sliding_window": model.integer("attention.sliding_window", 0, least=0)}


def _olmoe(model: GgufModel) -> Values:
    """The published OLMoE does not clip, and the converter writes no limit."""
    clip = model.metadata.number(model.key("attention.clamp_kqv"), 0, zero=True)
    return _plain(model) | {"clip_qkv": clip or None}


def _granite(model: GgufModel) -> Values:
    return _plain(model) | _granite_multipliers(model)


def _granite_hybrid(model: GgufModel) -> Values:
    kv_heads, heads = model.counts("attention.head_count_kv"), model.integer("ssm.time_step_rank")
    return _granite_multipliers(model) | {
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


def _granite_multipliers(model: GgufModel) -> Values:
    return {
        "attention_multiplier": model.number("attention.scale", model.head_size**-0.5),
        "embedding_multiplier": model.number("embedding_scale", 1),
        "residual_multiplier": model.number("residual_scale", 1),
        "logits_scaling": model.number("logit_scale"),
    }


def _gpt_oss(model: GgufModel) -> Values:
    return _attention(model) | {
        "intermediate_size": model.integer("expert_feed_forward_length"),
        "sliding_window": model.integer("attention.sliding_window"),
        "truncate": model.value("rope.scaling.yarn_truncate") or False,  # as published, for files older than the key
    }


def _qwen3(model: GgufModel) -> Values:
    width = model.integer("expert_feed_forward_length")
    return _attention(model) | {"moe_intermediate_size": width, "norm_topk_prob": True}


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


def _minimax(model: GgufModel) -> Values:
    scoring = model.integer("expert_gating_func", 2)
    return _plain(model) | {"scoring_func": _SCORING.get(scoring, scoring)}


def _gemma4(model: GgufModel) -> Values:
    """Only a tensor tells how much of a full layer's head RoPE turns. `GgufTensors` checks that it is a quarter."""
    sliding, kv_heads = model.by_layer("attention.sliding_window_pattern"), model.value("attention.head_count_kv")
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


def _nemotron(model: GgufModel) -> Values:
    kv_heads, widths = model.by_layer("attention.head_count_kv"), model.by_layer("feed_forward_length")
    heads = model.integer("ssm.time_step_rank")
    return _grouped_routing(model) | {
        "hybrid_override_pattern": "".join(
            "E" if width else "*" if kv else "M" for kv, width in zip(kv_heads, widths, strict=True)
        ),
        "layer_norm_epsilon": _epsilon(model),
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


def _deepseek_mlp(model: GgufModel) -> Values:
    return _grouped_routing(model) | {
        "first_k_dense_replace": model.integer("leading_dense_block_count", 0, least=0),
        "intermediate_size": model.integer("feed_forward_length"),
        "n_shared_experts": model.integer("expert_shared_count", least=int(model.has("ffn_up_shexp.weight"))),
    }


def _grouped_routing(model: GgufModel) -> Values:
    # transformers' own config names no scoring, so the converter may write none. Only sigmoids have a choice bias.
    scoring = model.integer("expert_gating_func", 2 if model.has("exp_probs_b.bias") else 1)
    return {
        "scoring_func": _SCORING.get(scoring, scoring),
        "moe_intermediate_size": model.integer("expert_feed_forward_length"),
        "n_group": model.integer("expert_group_count", 1, least=0) or 1,
        "topk_group": model.integer("expert_group_used_count", 1, least=0) or 1,
        "routed_scaling_factor": model.number("expert_weights_scale", 1),
        "norm_topk_prob": model.metadata.flag(model.key("expert_weights_norm")),
    }


def _glm4(model: GgufModel) -> Values:
    return _attention(model) | _deepseek_mlp(model) | {"use_qk_norm": model.has("attn_q_norm.weight")}


def _glm5(model: GgufModel) -> Values:
    return _deepseek_mlp(model) | mixed_streams.glm5(model)


def _deepseek(model: GgufModel) -> Values:
    # Files from before `kv_b_proj` was split have a head's sizes under the plain keys.
    suffix = "" if model.value("attention.key_length_mla") is None else "_mla"
    rotated = model.integer("rope.dimension_count")
    gain = model.metadata.number(model.key("rope.scaling.yarn_log_multiplier"), 0, zero=True, most=1e6)
    values = _deepseek_mlp(model)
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


def _mistral4(model: GgufModel) -> Values:
    """The converter drops how much the queries grow, so that is as published."""
    growth = model.metadata.number(model.key("attention.temperature_scale"), 0.1, zero=True)
    model.metadata.require(
        model.key("attention.temperature_length"), model.value("rope.scaling.original_context_length")
    )
    model.metadata.require(model.key("expert_gating_func"), 1)
    return _deepseek(model) | {"model_type": "mistral4", "llama_4_scaling_beta": growth}


def _laguna(model: GgufModel) -> Values:
    """The converter drops the kinds of layer. As published, every fourth has no window, from the first on."""
    heads, size = model.counts("attention.head_count"), model.head_size
    window, dense = (
        model.integer("attention.sliding_window", 0, least=0),
        model.integer("leading_dense_block_count", least=0),
    )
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
    sliding = [int(flag) for flag in model.by_layer("attention.sliding_window_pattern")]
    kv_heads = dict(zip(sliding, model.counts("attention.head_count_kv"), strict=True))
    return (
        _grouped_routing(model)
        | _ropes_by_kind(model, model.integer("rope.dimension_count"))
        | {
            "head_dim": model.head_size,
            "v_head_dim": model.integer("attention.value_length"),
            "hybrid_layer_pattern": sliding,
            "num_key_value_heads": kv_heads.get(0),
            "swa_num_key_value_heads": kv_heads.get(1),
            "sliding_window": model.integer("attention.sliding_window"),
            "attention_value_scale": model.number("attention.value_scale", 1),
            "moe_layer_freq": [
                int(f"blk.{index}.ffn_gate_inp.weight" in model.tensors) for index in range(model.layers)
            ],
            "intermediate_size": model.integer("feed_forward_length"),
            "norm_topk_prob": True,
        }
    )


def _ropes_by_kind(model: GgufModel, sliding_columns: int) -> Values:
    """Only the layers without a window are stretched."""

    def turning(columns: int) -> Values:
        return {"partial_rotary_factor": min(math.nextafter(columns / model.head_size, 2), 1)}

    full = _rope(model) | turning(model.integer("rope.dimension_count", model.head_size))
    sliding = {"rope_theta": model.number("rope.freq_base_swa", 10_000)} | turning(sliding_columns)
    return {"rope_type": "default", "rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


class _Architecture(NamedTuple):
    model_type: str
    values: Callable[[GgufModel], Values]
    tensors: str  # a pattern of the tensors that a layer may have, beside those of every architecture
    outside: str = "output_norm"  # a pattern of the modules outside the layers, beside the embedding and the head
    reads: tuple[str, ...] = ()  # keys of `_NEUTRAL` that it has a use for


_EVERY = r"(attn_norm|attn_output|ffn_norm|post_attention_norm|ffn_gate_inp|ffn_(gate|up|gate_up|down)_exps)\.weight"
_QKV = r"attn_(q|k|v|qkv)\.weight"
_QKV_BIASES = rf"{_QKV}|attn_(q|k|v|qkv)\.bias"
_BIASES = rf"{_QKV_BIASES}|attn_output\.bias"
_QK_NORMS = r"attn_[qk]_norm\.weight"
_GATED_SHARED = r"ffn_(gate|up|down|gate_inp)_shexp\.weight"
_DEEPSEEK_MLP = r"ffn_(gate|up|down)(_shexp)?\.weight|exp_probs_b\.bias"
_LATENT = r"attn_(q|q_a|q_a_norm|q_b|kv_a_mqa|kv_a_norm|kv_b|k_b|v_b)\.weight|attn_(q_a|kv_a_mqa|output)\.bias"
_DELTA_NET = r"attn_gate\.weight|ssm_(alpha|beta|conv1d|norm|out)\.weight|ssm_a|ssm_dt\.bias"
_GPT_OSS = r"attn_sinks\.weight|ffn_gate_inp\.bias|ffn_(gate|up|down)_exps\.bias"
_QWEN3_5 = f"{_BIASES}|{_QK_NORMS}|{_GATED_SHARED}|{_DELTA_NET}"
_QWEN4 = (
    r"(attn_qkv_gate|ssm_beta_alpha|hc_(attn|ffn)_(norm|up|down|inject|down_inject)|indexer\.[qk]_(proj|norm)"
    r"|ple_(conv1d|key|value|norm_(conv|key|query)))\.weight"
)
_GEMMA = (
    r"(attn_[qkv]|ffn_(gate|up|down)|post_ffw_norm(_[12])?|pre_ffw_norm_2|layer_output_scale)\.weight"
    r"|attn_(q|k|v|output)\.bias|ffn_(down_exps|gate_inp)\.scale"
)
_MAMBA = r"ssm_(in|out|norm|conv1d)\.weight|ssm_(conv1d|dt)\.bias|ssm_[ad]"
_NEMOTRON = rf"{_MAMBA}|ffn_((up|down)_shexp|latent_(up|down))\.weight|exp_probs_b\.bias"
_PATTERN = ("attention.sliding_window_pattern",)

ARCHITECTURES = {
    "deepseek2": _Architecture("deepseek_v3", _deepseek, f"{_LATENT}|{_DEEPSEEK_MLP}"),
    "deepseek4": _Architecture(
        "deepseek_v4", mixed_streams.deepseek4, mixed_streams.DEEPSEEK4_TENSORS, "output_(norm|hc_(fn|base|scale))"
    ),
    "gemma4": _Architecture("gemma4", _gemma4, f"{_QK_NORMS}|{_GEMMA}", "output_norm|rope_freqs", _PATTERN),
    "glm4moe": _Architecture("glm4_moe", _glm4, f"{_QKV_BIASES}|{_QK_NORMS}|{_DEEPSEEK_MLP}"),
    **dict.fromkeys(
        ("glm5-next", "glm5next"), _Architecture("glm5_next", _glm5, f"{_LATENT}|{mixed_streams.GLM5_TENSORS}")
    ),
    "gpt-oss": _Architecture("gpt_oss", _gpt_oss, f"{_BIASES}|{_GPT_OSS}"),
    "granitehybrid": _Architecture(
        "granitemoehybrid", _granite_hybrid, rf"{_BIASES}|{_MAMBA}|ffn_(gate|up|down)_shexp\.weight"
    ),
    "granitemoe": _Architecture("granitemoe", _granite, _BIASES),
    "inkling2_loop": _Architecture("inkling2_loop", inkling.values, inkling.TENSORS, inkling.OUTSIDE, _PATTERN),
    "laguna": _Architecture("laguna", _laguna, rf"attn_(q|k|v|gate)\.weight|{_QK_NORMS}|{_DEEPSEEK_MLP}"),
    "llama": _Architecture("mixtral", _mixtral, _QKV),
    "mimo2": _Architecture(
        "mimo_v2_flash", _mimo, rf"{_QKV}|(ffn_(gate|up|down)|attn_sinks)\.weight|exp_probs_b\.bias", reads=_PATTERN
    ),
    "minimax-m2": _Architecture("minimax_m2", _minimax, rf"{_QKV}|{_QK_NORMS}|exp_probs_b\.bias"),
    "mistral4": _Architecture(
        "mistral4", _mistral4, rf"{_LATENT}|ffn_(gate|up|down)(_shexp)?\.weight", reads=("attention.temperature_scale",)
    ),
    "nemotron_h_moe": _Architecture("nemotron_h", _nemotron, f"{_QKV}|{_NEMOTRON}"),
    "olmoe": _Architecture("olmoe", _olmoe, f"{_BIASES}|{_QK_NORMS}"),
    "qwen2moe": _Architecture("qwen2_moe", _qwen2, f"{_QKV_BIASES}|{_GATED_SHARED}"),
    "qwen35moe": _Architecture("qwen3_5_moe", _qwen3_5, _QWEN3_5),
    "qwen3moe": _Architecture("qwen3_moe", _qwen3, f"{_BIASES}|{_QK_NORMS}"),
    "qwen3next": _Architecture("qwen3_next", _qwen3_5, rf"{_QWEN3_5}|ssm_(in|ba)\.weight"),
    "qwen4exp": _Architecture(
        "qwen4_exp", _qwen4, f"{_QWEN3_5}|{_QWEN4}", "output_hc_(norm|up|down)|per_layer_token_embd"
    ),
}


def read_config(files: Files) -> Config:
    """Refuses another architecture, and any tensor or setting that the family would silently leave out."""
    files.metadata.require("general.type", "model")
    name = files.metadata.choice("general.architecture", tuple(ARCHITECTURES))
    architecture, model = ARCHITECTURES[name], GgufModel(files, name)
    if not model.value("expert_count"):
        raise CheckpointError(f"{files.origin} is a {name} model without experts; use a mixture of experts")
    if model.layers < model.blocks and not any(model.kinds.values()):
        raise CheckpointError(f"{files.origin} is a draft for multi-token prediction; use the model's own GGUF")
    _check_tensors(files, model, architecture)
    for key, value in _NEUTRAL.items():
        if key not in architecture.reads:
            files.metadata.require(model.key(key), value)
    files.metadata.require("prism.hadamard.version", None)  # Its weights are rotated.
    values = {
        "model_type": architecture.model_type,
        "dtype": _dtype(files),
        "vocab_size": files.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in files.tensors,
        "num_hidden_layers": model.layers,
        "hidden_size": model.integer("embedding_length"),
        "num_attention_heads": model.heads,
        "num_experts": model.integer("expert_count"),
        "num_experts_per_tok": model.integer("expert_used_count"),
        "rms_norm_eps": _epsilon(model),
        "max_position_embeddings": model.integer("context_length", most=2**31),
    }
    return Config(values | _rope(model) | architecture.values(model), f"the config in {files.origin}")


def _check_tensors(files: Files, model: GgufModel, architecture: _Architecture) -> None:
    if "token_embd.weight" not in files.tensors:
        raise damaged(files.origin, "it has no tensor token_embd.weight")
    known = re.compile(f"{_EVERY}|{architecture.tensors}")
    outside = re.compile(rf"(token_embd|output|{architecture.outside})\.weight")
    for name, kind in model.kinds.items():
        if _scales_nvfp4(files, name):
            continue
        if not (outside.fullmatch(name) if kind is None else known.fullmatch(kind)):
            raise CheckpointError(
                f"{files.origin} has the tensor {name!r:.100}, which a {architecture.model_type} of {model.layers}"
                " layers has no use for; it is a variant that this library does not run, or needs converting again"
            )


def _scales_nvfp4(files: Files, name: str) -> bool:
    """A `scale` multiplies its matrix. An `input_scale` serves only activations in FP4, which are not used here."""
    module, _, suffix = name.rpartition(".")
    matrix = files.tensors.get(f"{module}.weight")
    return suffix in ("scale", "input_scale") and matrix is not None and matrix.type.name == "NVFP4"


def _epsilon(model: GgufModel) -> float:
    """Nemotron's converter files it under the other kind of norm."""
    usual, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
    return model.number(other if model.value(usual) is None and model.value(other) else usual)


def _rope(model: GgufModel) -> Values:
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


def _dtype(files: Files) -> str:
    """Norms and routers are F32 in every file."""
    narrow = {tensor.type.packing for tensor in files.tensors.values()} - {"float32", "int32"}
    if not narrow:
        return "float32"
    return "float16" if narrow == {"float16"} else "bfloat16"
