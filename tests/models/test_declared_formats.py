"""The formats that a config alone gives to a model's matrices, and the settings that are refused."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import JSON_VALUES

from jax_moe_offload import CheckpointError
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.quantization import declared_formats

MODULES = {
    "embedding": "model.embed_tokens",
    "query": "model.layers.1.self_attn.q_proj",
    "later query": "model.layers.10.self_attn.q_proj",
    "router": "model.layers.1.mlp.gate",
    "shared": "model.layers.1.mlp.shared_expert.gate_proj",
    "shared gate": "model.layers.1.mlp.shared_expert_gate",
    "head": "lm_head",
}
LAYERS = ("query", "later query", "shared", "experts")
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


def compressed(weights=INT4, **changes):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | changes


def packings(quantization, block="model.layers.1.mlp"):
    declared = declared_formats(Config({"quantization_config": quantization}))
    found = {role: declared.format(f"{module}.weight", (512, 1024)) for role, module in MODULES.items()}
    experts = declared.expert_formats(block, 8, 1024, 512)
    found["experts"] = experts and "/".join(dict.fromkeys(map(str, experts)))
    return {role: str(packing) for role, packing in found.items() if packing}


DECLARED = {
    "FP8": ({"quant_method": "fp8", "activation_scheme": "static"}, dict.fromkeys(LAYERS, "fp8")),
    "FP8 skips whole parts of a name": (
        {"quant_method": "fp8", "modules_to_not_convert": ["gate", "model.layers.1.self_attn"]},
        {"later query": "fp8", "shared": "fp8", "experts": "fp8"},
    ),
    "MXFP4": ({"quant_method": "mxfp4"}, {"experts": "mxfp4"}),
    "ModelOpt": ({"quant_algo": "NVFP4", "group_size": 16}, dict.fromkeys([*LAYERS, "head"], "nvfp4")),
    "ModelOpt skips globs": (
        {"quant_algo": "NVFP4", "ignore": ["lm_head", "model.language_model.layers.1.self_attn*", "*.shared_expert"]},
        {"later query": "nvfp4", "experts": "nvfp4"},
    ),
    "ModelOpt by layer": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.language_model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
                "model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                "lm_head": {"quant_algo": "NVFP4"},
            },
        },
        {"query": "fp8_groups", "experts": "nvfp4", "head": "nvfp4"},
    ),
    "compressed-tensors": (
        compressed(ignore=["lm_head", "re:.*self_attn", "model.layers.1.mlp"], sparsity_config={}, transform_config={}),
        {"shared": "uint4", "experts": "uint4"},
    ),
    "a name comes before a class": (
        compressed(
            format="mixed-precision",
            config_groups={
                "a": {"targets": ["Linear", "Embedding"], "weights": INT4, "format": "pack-quantized"},
                "b": {"targets": ["re:.*(q|down)_proj$"], "weights": {"type": "float"}, "format": "float-quantized"},
                "c": {"targets": ["re:.*"], "weights": None},
            },
        ),
        dict.fromkeys(["embedding", "shared", "head"], "uint4")
        | {"query": "fp8_groups", "later query": "fp8_groups", "experts": "uint4/fp8_groups"},
    ),
    "AWQ skips any piece of a name": (
        {"quant_method": "awq", "modules_to_not_convert": ["gate"]},
        {"query": "awq4", "later query": "awq4", "experts": "bfloat16/awq4"},
    ),
    "GPTQ": (GPTQ, dict.fromkeys(LAYERS, "gptq4")),
    "GPTQ by layer": (
        GPTQ | {"lm_head": True, "dynamic": {r"-:.*\.1\..*attn": {}, "+:.*shared": {"bits": 8}}},
        {"later query": "gptq4", "shared": "gptq8", "experts": "gptq4", "head": "gptq4"},
    ),
    "GPTQ lists modules": (
        GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]], "desc_act": True, "static_groups": True},
        {"query": "gptq4", "later query": "gptq4"},
    ),
}


@pytest.mark.parametrize(("quantization", "expected"), DECLARED.values(), ids=DECLARED)
def test_each_module_gets_its_format(quantization, expected):
    assert packings(quantization) == expected


def test_mixtrals_experts_go_by_their_own_names():
    quantization = {"quant_method": "awq", "modules_to_not_convert": ["gate"]}
    assert packings(quantization, "model.layers.1.block_sparse_moe")["experts"] == "awq4"


def test_an_unquantised_config_declares_nothing():
    assert declared_formats(Config({"quantization_config": None})) is None


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes weights are not supported"),
        ({"group_size": 64, "bits": 4}, "no quant_method.*as other methods' weights are not supported"),
        ({"quant_method": "fp8", "expert_dtype": "int2"}, "expert_dtype='int2'"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size=32.*16"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "MXFP8"}}}, "a.b in.*MXFP8"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "awq", "bits": 8}, "8-bit weights are not"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point=False"),
        (GPTQ | {"desc_act": True}, "desc_act=True"),
        (GPTQ | {"dynamic": {"+:.*attn": {"desc_act": True}}}, "attn in dynamic.*desc_act=True"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "dynamic=.*regular expressions"),
        (GPTQ | {"bits": 3}, "3-bit weights are not"),
        (GPTQ | {"group_size": 96}, "group_size=96"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format=True"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.*sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config="),
        (compressed(format="marlin-24"), "format='marlin-24'"),
        (compressed(INT4 | {"num_bits": 2}), "2-bit weights are not"),
        (compressed(INT4 | {"actorder": "group"}), "actorder='group'"),
        (compressed(INT4 | {"symmetric": False}, format="int-quantized"), "symmetric=False"),
        (compressed(INT4 | {"type": "float", "group_size": 64}), "group_size=64.*NVFP4"),
        (compressed({"type": "float", "strategy": "block", "block_structure": [64, 64]}), r"\[64, 64\].*\[128, 128\]"),
    ],
)
def test_unsupported_settings_are_refused_by_name(quantization, message):
    with pytest.raises(CheckpointError, match=message):
        declared_formats(Config({"quantization_config": quantization}))


def places(section):
    for key, value in section.items():
        yield section, key
        if isinstance(value, dict):
            yield from places(value)


@settings(deadline=None, max_examples=200)
@given(data=st.data(), value=JSON_VALUES)
def test_any_settings_are_read_or_refused(data, value):
    quantization = copy.deepcopy(DECLARED[data.draw(st.sampled_from(list(DECLARED)))][0])
    section, key = data.draw(st.sampled_from(list(places(quantization))))
    section[key] = value
    try:
        packings(quantization)
    except CheckpointError as error:
        assert "the config" in str(error)
