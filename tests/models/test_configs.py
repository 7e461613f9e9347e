"""What each family makes of a config: its defaults, its spellings, and what it refuses."""

import json

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import JSON_VALUES, SMALL_CONFIGS, reference_config

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models import build_decoder
from jax_moe_offload.models.families import FAMILIES, qwen3_moe
from jax_moe_offload.pool import Activation

BFLOAT16 = jnp.dtype("bfloat16")
WITHOUT_DEFAULTS = {
    "deepseek_v2": dict(num_experts_per_tok=6),
    "gemma4": dict(
        enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=8, hidden_size_per_layer_input=0
    ),
    "qwen4_exp": dict(
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=2048, indexer_compress_ratio=4
    ),
}


def build(family, **values):
    return build_decoder(Config({"model_type": family, **WITHOUT_DEFAULTS.get(family, {}), **values}))


def as_saved(family, **values):
    return json.loads(reference_config(family, **values).to_json_string(use_diff=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(family):
    needed = WITHOUT_DEFAULTS.get(family, {})
    assert build(family) == build_decoder(Config(as_saved(family, **needed)))


@pytest.mark.parametrize(("alias", "family"), [("kimi_k2", "deepseek_v3"), ("qwen4_moe", "qwen4_exp")])
def test_a_model_type_with_another_familys_layers(alias, family):
    outer = {"kimi_k2": "kimi_k25"}.get(alias, alias)
    nested = build(outer, text_config={"model_type": alias, "num_hidden_layers": 5})
    assert build(alias, num_hidden_layers=5) == nested == build(family, num_hidden_layers=5)


def test_the_default_qwen_is_the_35b_model():
    decoder = build("qwen3_5_moe")
    shape = decoder.expert_shape(BFLOAT16)
    assert len(decoder.sparse_mlps) * shape.experts * shape.record_bytes == 60 * 2**30
    dense = sum(weight.nbytes(BFLOAT16) for weight in jax.tree.leaves(decoder.weights()))
    assert dense / 2**30 == pytest.approx(4.56, abs=0.005)


YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
SPELLINGS = {
    "expert count": ("qwen3_moe", {"num_experts": 9}, {"num_local_experts": 9}),
    "routed expert count": ("glm4_moe", {"num_experts": 9}, {"n_routed_experts": 9}),
    "RoPE": (
        "qwen3_moe",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **YARN}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", **YARN}},
    ),
    "scaling added to a saved config": (
        "qwen3_moe",
        {"rope_parameters": {"rope_type": "yarn", **YARN}},
        {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn", **YARN}},
    ),
    "share of RoPE": ("glm4_moe", {"partial_rotary_factor": 1.0}, {"rope_parameters": {"partial_rotary_factor": 1.0}}),
    "kinds of layer": (
        "qwen3_5_moe",
        {"layer_types": ["linear_attention", "full_attention"] * 20},
        {"text_config": {"model_type": "qwen3_5_moe_text", "full_attention_interval": 2}},
    ),
    "keys outside text_config": (
        "qwen3_5_moe",
        {"rms_norm_eps": 0.5},
        {"rms_norm_eps": 0.1, "rope_theta": 9.0, "text_config": {"rms_norm_eps": 0.5}},
    ),
    "rotated columns": ("minimax_m2", {"rotary_dim": 64}, {"partial_rotary_factor": 0.5}),
    "MiMo's published keys": (
        "mimo_v2_flash",
        {"layer_types": ["sliding_attention"] * 48, "mlp_layer_types": ["sparse"] * 48, "sliding_window": 9},
        {"hybrid_layer_pattern": [1] * 48, "moe_layer_freq": [1] * 48, "sliding_window_size": 8, "sliding_window": 8},
    ),
    "nested null": ("deepseek_v3", {"q_lora_rank": None}, {"text_config": {"q_lora_rank": None}}),
}


@pytest.mark.parametrize(("family", "one", "other"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_agree(family, one, other):
    assert build(family, **one) == build(family, **other) != build(family)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("mixtral", {"head_dim": None, "sliding_window": None}),
        ("qwen2_moe", {"sliding_window": 0}),
        ("qwen3_moe", {"sliding_window": 128, "use_sliding_window": False}),
        ("gpt_oss", {"rope_scaling": None}),
        ("qwen3_5_moe", {"rope_parameters": {"mrope_section": [11, 11, 10], "mrope_interleaved": True}}),
        ("deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}),
    ],
)
def test_settings_that_change_nothing_are_accepted(family, values):
    assert build(family, **values) == build(family)


@pytest.mark.parametrize(
    ("values", "tokens"),
    [
        ({}, 1000),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 4000),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 800}}, 3200),
        ({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 100}}, 1000),
    ],
)
def test_the_trained_context_counts_rope_scaling(values, tokens):
    assert build("qwen3_moe", max_position_embeddings=1000, **values).trained_context == tokens


def test_a_family_need_not_know_its_trained_context(monkeypatch):
    monkeypatch.delitem(qwen3_moe.DEFAULTS, "max_position_embeddings")
    assert build("qwen3_moe").trained_context is None


def test_the_clamped_activation_follows_the_config():
    assert build("gpt_oss").expert_shape(BFLOAT16).activation == Activation.named("clamped_silu")
    changed = build("gpt_oss", swiglu_alpha=1.5, swiglu_limit=3.0)
    assert changed.expert_shape(BFLOAT16).activation == Activation(slope=1.5, offset=1.0, limit=3.0)


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method='noaux_tc'.*greedy"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func='sigmoid'.*softmax"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob=True"),
        ("gemma4", {"enable_moe_block": False}, "enable_moe_block=False.*with experts"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers=4"),
        ("gemma4", {"per_layer_config": {"05": {"intermediate_size": 4}}}, "05 in per_layer_config.*intermediate_size"),
        ("glm4_moe_lite", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("kimi_k2", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func='softmax'.*sigmoid"),
        ("nemotron_h", {"hybrid_override_pattern": "MEX"}, "hybrid_override_pattern='MEX'"),
        ("laguna", {"moe_router_logit_softcapping": 5.0}, "moe_router_logit_softcapping=5.0"),
        ("laguna", {"rope_parameters": {"rope_theta": 9.0}}, "full_attention in rope_parameters.*no rope_theta"),
        ("mimo_v2_flash", {"swa_head_dim": 64}, "swa_head_dim=64.*192"),
        ("mistral3", {"text_config": {"model_type": "ministral3"}}, "model_type='ministral3'"),
        ("nemotron_h", {"time_step_limit": [0.1, 2]}, "time_step_limit"),
        ("qwen4_exp", {"output_gate_type": "relu"}, "output_gate_type='relu'.*sigmoid"),
        ("qwen4_exp", {"ple_layer_ids": [2]}, "no eos_token_id"),
        ("qwen4_exp", {"ple_layer_ids": [41]}, "ple_layer_ids.*1 to 40"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'.*sigmoid"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads=8.*128"),
        ("deepseek_v3", {"qk_rope_head_dim": 63}, "qk_rope_head_dim=63.*even"),
        ("deepseek_v3", {"n_group": 7}, "n_group=7.*divisor of the 256"),
        ("deepseek_v3", {"n_group": 128, "topk_group": 2, "num_experts_per_tok": 5}, "num_experts_per_tok=5.*1 to 4"),
        ("glm4_moe", {"num_hidden_layers": 1}, "num_hidden_layers=1.*all dense"),
        ("glm4_moe", {"partial_rotary_factor": 1.5}, "partial_rotary_factor=1.5.*up to 1"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window.*sliding_attention"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types.*list of 36"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("mixtral", {"rope_scaling": {"rope_type": "llama3"}}, "rope_type='llama3'.*yarn"),
        ("olmoe", {"rope_parameters": {"rope_theta": 9.0}, "rope_scaling": YARN}, "merged into rope_parameters"),
        ("olmoe", {"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "rope_parameters=.*all layers"),
        ("qwen2_moe", {"mlp_only_layers": "0"}, "mlp_only_layers='0'"),
        ("qwen3_5_moe", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5_moe", {"layer_types": ["sliding_attention"] * 40}, "layer_types.*linear_attention"),
        ("qwen3_5_moe", {"linear_num_key_heads": 5}, "5 key heads.*must divide"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "hqq"}}, "hqq weights are not supported.*int4"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt='e5m2'.*e4m3"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, r"\[128, 128\]"),
    ],
)
def test_unsupported_settings_are_refused_by_name(family, values, message):
    with pytest.raises(CheckpointError, match=message):
        build(family, **values)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_config_is_read_or_refused(family):
    saved = as_saved(family, **SMALL_CONFIGS[family])
    rope = saved.get("rope_parameters") or {}
    keys = [*saved, *rope, "text_config", "quantization_config", "head_dim", "rope_scaling"]

    @settings(deadline=None, max_examples=300)
    @given(key=st.sampled_from(keys), value=JSON_VALUES)
    def check(key, value):
        change = {"rope_scaling": {key: value}} if key in rope else {key: value}
        try:
            assert build_decoder(Config(saved | change)).layers
        except CheckpointError as error:
            assert "the config" in str(error)

    check()
