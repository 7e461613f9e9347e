"""Every family against GGUFs that llama.cpp's own converter writes."""

import gguf
import jax
import numpy as np
import pytest
import safetensors.numpy
from support import ggufs, quantizers
from support.checkpoints import (
    VOCABULARY,
    families,
    reference_logits,
    relative_error,
)
from support.convertible import LATENT, save

from jax_moe_offload import Packed, load
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.gguf.architectures import ARCHITECTURES
from jax_moe_offload.checkpoint.gguf.tensor_types import SUPPORTED, unsupported_name
from jax_moe_offload.checkpoint.tensors import EMBEDDING
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models import checkpoint_decoder
from jax_moe_offload.models.families import FAMILIES
from jax_moe_offload.models.weights import HostWeight
from jax_moe_offload.store import dequantize
from jax_moe_offload.store.formats import BLOCKED, FLOATS
from jax_moe_offload.store.spill import Spill

PROMPT = np.random.default_rng(2).integers(VOCABULARY, size=30)
OF_FLOATS = sorted(set(FAMILIES) - {"deepseek_v4"})  # The converter takes that one only with its published packing.
# The converter drops the settings that these change, so they are as llama.cpp assumes. Three value heads for each of
# two key heads tell a permutation from its inverse.
IN_BLOCKS = {
    **{
        family: dict(num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=64, qk_nope_head_dim=32, head_dim=8)
        for family in LATENT
    },
    "gemma4": dict(num_key_value_heads=4, global_head_dim=32),
    "glm5_next": dict(num_key_value_heads=4, linear_num_heads=4, linear_head_dim=32, q_lora_rank=32, v_head_dim=32),
    "granitemoehybrid": dict(mamba_n_heads=8, shared_intermediate_size=32, head_dim=64),
    "laguna": dict(mlp_layer_types=["sparse"] * 2),
    "mimo_v2_flash": dict(head_dim=24, mlp_layer_types=["sparse"] * 2),
    "mistral4": dict(
        num_key_value_heads=4,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        head_dim=40,
        moe_intermediate_size=256,
        num_hidden_layers=3,
    ),
    "nemotron_h": dict(hybrid_override_pattern="ME*E"),
    "qwen4_exp": dict(ple_embed_dim=128),
    "granitemoe": dict(head_dim=64),
    "olmoe": dict(head_dim=64),
    "qwen3_5_moe": dict(linear_value_head_dim=32, shared_expert_intermediate_size=32),
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
OTHER_SETTINGS = {
    "deepseek_v3": dict(q_lora_rank=None, norm_topk_prob=False, rope_parameters=YARN),
    "deepseek_v2": dict(topk_method="greedy", n_group=1, topk_group=1),
    "gemma4": dict(attention_k_eq_v=False, final_logit_softcapping=None),
    "nemotron_h": dict(use_conv_bias=False, tie_word_embeddings=False, moe_latent_size=24),
    "inkling2_loop": dict(tie_word_embeddings=False),
    "laguna": dict(gating="per-element"),
    "qwen4_exp": dict(ple_layer_ids=[]),
    "glm4_moe": dict(use_qk_norm=False, n_group=1, topk_group=1, first_k_dense_replace=2),
    "granitemoe": dict(attention_bias=True),
    "mixtral": dict(head_dim=12),
    "qwen3_5_moe": dict(linear_num_key_heads=6, layer_types=["full_attention", "linear_attention"]),
    "qwen3_moe": dict(attention_bias=True, rope_parameters=YARN | {"attention_factor": 1.5, "truncate": False}),
}


def stacked(experts, shape):
    if isinstance(experts, Packed):
        arrays = {name: array for name, array in vars(experts).items() if name != "packing" and array is not None}
        each = (dict(zip(arrays, expert, strict=True)) for expert in zip(*arrays.values(), strict=True))
        return np.stack([dequantize(Packed(experts.packing, **expert), shape) for expert in each])
    return np.float32(experts)


def read_as_the_kernels_do(source, name, shape):
    matrix = dequantize(source.read_packed(name, shape), shape)
    order = source.input_order(name) or (0,)
    return matrix.reshape(shape[0], len(order), -1)[:, np.argsort(order)].reshape(shape)


def assert_same_model(ours, theirs, tolerance=0.0):
    """The same blocks with the same weights, which needs nothing compiled."""
    decoder = checkpoint_decoder(theirs)
    assert checkpoint_decoder(ours).with_formats(None) == decoder.with_formats(None)
    for weight in jax.tree.leaves(decoder.weights()):
        if isinstance(weight, HostWeight):
            ngrams = np.stack([PROMPT, PROMPT[::-1], PROMPT // 2], axis=1)
            np.testing.assert_array_equal(*(weight.read(source.tensors, None)(ngrams) for source in (ours, theirs)))
        for name, shape in weight.parts:
            actual, expected = ours.tensors.read(name, shape), theirs.tensors.read(name, shape)
            assert (actual.shape, actual.dtype) == (shape, ours.tensors.check(name, shape))
            np.testing.assert_allclose(np.float32(actual), np.float32(expected), tolerance, 1e-6, err_msg=name)
            if len(shape) == 2 and ours.tensors.format(name, shape):
                np.testing.assert_array_equal(read_as_the_kernels_do(ours.tensors, name, shape), expected, name)
    for mlp in decoder.sparse_mlps:
        shapes = [(mlp.width, mlp.hidden)] * 2 + [(mlp.hidden, mlp.width)] + [None] * 3
        parts = zip(mlp.expert_tensors(ours.tensors), mlp.expert_tensors(theirs.tensors), shapes, strict=True)
        for actual, expected, shape in parts:
            assert (actual is None) == (expected is None)
            if expected is not None:
                np.testing.assert_allclose(stacked(actual, shape), stacked(expected, shape), tolerance, 1e-6)


def test_every_family_and_format_has_its_gguf():
    assert {architecture.model_type for architecture in ARCHITECTURES.values()} | {*LATENT} == set(FAMILIES)
    assert {kind.packing for kind in SUPPORTED.values()} == {*FLOATS, *BLOCKED}
    for name, (number, *sizes) in ggufs.TYPES.items():
        if kind := SUPPORTED.get(number):
            assert (kind.name, kind.block, kind.block_bytes) == (name, *sizes)
        else:
            assert unsupported_name(number) == name


@pytest.mark.parametrize("family", [family for family in families() if family in OF_FLOATS])
def test_a_converted_family_has_transformers_logits(family, convert, tmp_path):
    reference = save(family, tmp_path)
    path = convert(tmp_path, tmp_path / "model.gguf", pre="qwen2")
    assert_same_model(Checkpoint.open(path), Checkpoint.open(tmp_path))
    with load(path, resident=0.5, max_context=32) as llm:
        assert llm.plan.dtype == "float32"
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4


@pytest.mark.parametrize("family", OF_FLOATS)
def test_fused_split_and_tied_files_with_other_settings(family, convert, tmp_path):
    changes = {"tie_word_embeddings": True, "attention_bias": False} | OTHER_SETTINGS.get(family, {})
    save(family, tmp_path, **changes)
    options = ["--fuse-qkv"] * (family != "gemma4") + ["--split-max-tensors=12", "--no-tensor-first-split"]
    options += ["--fuse-gate-up-exps"] * (family == "qwen3_5_moe")  # the one family that has a name for them
    convert(tmp_path, tmp_path / "model.gguf", *options, pre="qwen2")
    first, *others = sorted(tmp_path.glob("*.gguf"))
    names = {tensor.name for part in others for tensor in gguf.GGUFReader(part).tensors}
    assert any(name.endswith("attn_qkv.weight") for name in names) == (
        family not in (*LATENT, "gemma4", "glm5_next", "inkling2_loop", "laguna", "mistral4")
    )
    assert ("blk.0.ffn_gate_up_exps.weight" in names) == (family in ("qwen3_5_moe", "gemma4", "inkling2_loop"))
    assert_same_model(Checkpoint.open(others[-1] if len(family) % 2 else first), Checkpoint.open(tmp_path))


@pytest.mark.parametrize(("kind", "dtype", "tolerance"), [("f16", "float16", 2**-11), ("bf16", "bfloat16", 2**-8)])
def test_half_precision_files_keep_their_dtype(kind, dtype, tolerance, convert, tmp_path):
    save("deepseek_v3", tmp_path)
    ours = Checkpoint.open(convert(tmp_path, tmp_path / "model.gguf", f"--outtype={kind}", pre="qwen2"))
    assert ours.config.text("dtype") == ours.tensors.check("lm_head.weight", (VOCABULARY + 16, 48)).name == dtype
    assert_same_model(ours, Checkpoint.open(tmp_path), tolerance)


def test_deepseek_from_before_kv_b_proj_was_split(convert, tmp_path):
    save("deepseek_v3", tmp_path)
    metadata, tensors = ggufs.read(convert(tmp_path, tmp_path / "model.gguf", pre="qwen2"))
    for part in ("key", "value"):
        metadata[f"deepseek2.attention.{part}_length"] = metadata.pop(f"deepseek2.attention.{part}_length_mla")
    original = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for layer in range(2):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = original[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
    assert_same_model(Checkpoint.open(ggufs.write(tmp_path / "old.gguf", metadata, tensors)), Checkpoint.open(tmp_path))


def test_ngram_weights_without_their_layer_are_refused(convert, tmp_path):
    save("qwen4_exp", tmp_path)
    metadata, tensors = ggufs.read(convert(tmp_path, tmp_path / "model.gguf", pre="qwen2"))
    del metadata["qwen4exp.ple.layers"]
    with pytest.raises(CheckpointError, match=r"qwen4exp\.ple\.layers.*the layer that has"):
        Checkpoint.open(ggufs.write(tmp_path / "bad.gguf", metadata, tensors))


@pytest.mark.parametrize("kind", ggufs.QUANTISED)
def test_each_type_decodes_as_the_gguf_package_does(kind, tmp_path):
    packed, decoded = ggufs.quantised_twins(ggufs.write(tmp_path / "m.gguf", *ggufs.tiny_mixtral(256)), [kind])
    ours, packing = Checkpoint.open(packed), SUPPORTED[ggufs.TYPES[kind].number].packing
    assert checkpoint_decoder(ours).packing == str(ours.tensors.format(EMBEDDING, (8, 256))) == packing
    assert_same_model(ours, Checkpoint.open(decoded))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4"])
def test_nvfp4_takes_the_scale_of_each_matrix_and_expert(family, convert, tmp_path):
    """Gemma's router has the scales of down, so they count once. Powers of two leave the order of products free."""
    sizes = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=64, head_dim=16, num_attention_heads=4)
    save(family, tmp_path, **sizes | IN_BLOCKS.get(family, {}))
    metadata, decoded = ggufs.read(convert(tmp_path, tmp_path / "model.gguf", pre="qwen2"))
    rng, packed = np.random.default_rng(0), {}
    for name, like in decoded.items():
        if like.ndim > 1 and like.shape[-1] % 64 == 0 and "gate_inp" not in name:
            blocks, module = ggufs.random_blocks("NVFP4", like, rng), name.removesuffix(".weight")
            blocks[..., 0, :2] = 0x7F, 0xB8  # zero, and a sign that is ignored
            scales = np.exp2(rng.integers(1, 5, like.shape[:-2] or 1)).astype(np.float32)
            packed |= {name: ("NVFP4", blocks), f"{module}.input_scale": scales}
            decoded[name] = ggufs.dequantize(blocks, "NVFP4")
            if f"{module}.scale" not in decoded:
                packed[f"{module}.scale"] = scales
                decoded[name] *= scales.reshape(*like.shape[:-2], 1, 1)
    ours = Checkpoint.open(ggufs.write(tmp_path / "packed.gguf", metadata, decoded | packed))
    assert_same_model(ours, Checkpoint.open(ggufs.write(tmp_path / "decoded.gguf", metadata, decoded)))
    packed["blk.0.ffn_down_exps.scale"] = packed["output.scale" if "output.scale" in packed else "token_embd.scale"]
    with pytest.raises(CheckpointError, match=r"ffn_down_exps\.scale has shape \[1\]"):
        assert_same_model(Checkpoint.open(ggufs.write(tmp_path / "bad.gguf", metadata, decoded | packed)), ours)


def quantised(family, convert, folder, **changes):
    """Rows of 256 columns take any type, and shorter ones a type with blocks of 32."""
    sizes = dict(hidden_size=256, intermediate_size=32, moe_intermediate_size=32, head_dim=16, num_attention_heads=4)
    save(family, folder, **sizes | IN_BLOCKS.get(family, {}) | changes)
    return ggufs.quantised_twins(convert(folder, folder / "model.gguf", pre="qwen2"), ggufs.QUANTISED)


@pytest.mark.parametrize("family", OF_FLOATS)
def test_a_family_in_a_mixture_of_types_keeps_its_rows_and_columns(family, convert, tmp_path):
    ours, theirs = map(Checkpoint.open, quantised(family, convert, tmp_path))
    assert checkpoint_decoder(ours).packing.count("+") >= 2
    assert_same_model(ours, theirs)


def test_a_mixture_of_types_runs_packed_and_from_disk(convert, device, tmp_path, monkeypatch):
    """Value heads of 16 cut the blocks of the delta net's output matrix, so its input has to be reordered."""
    packed, decoded = quantised("qwen3_5_moe", convert, tmp_path, linear_value_head_dim=16)
    assert Checkpoint.open(packed).tensors.input_order("model.layers.0.linear_attn.out_proj.weight")
    options = dict(dtype="float32", resident=0.5, max_context=32, device=device)
    with load(decoded, **options) as llm:
        expected, plain = llm.logits(PROMPT), llm.plan
    monkeypatch.setattr(Spill, "append", lambda *_: pytest.fail("the experts were copied out of their file"))
    with load(packed, host="disk", activations="float", **options) as llm:
        assert relative_error(llm.logits(PROMPT), expected) < 1e-4
        assert llm.plan.dense_bytes < plain.dense_bytes / 3 and llm.plan.pool.record_bytes < plain.pool.record_bytes / 3
    with load(packed, **options) as llm:
        assert llm.pool.options.activations == "int8"
        errors = np.abs(llm.logits(PROMPT) - expected).max(axis=1) / np.abs(expected).max()
        assert 1e-4 < np.median(errors) < 0.05  # A few tokens may be routed otherwise.


def test_gpt_oss_keeps_its_mxfp4_weights_through_the_converter(convert, tmp_path):
    model = save("gpt_oss", tmp_path, hidden_size=96, intermediate_size=64)
    quantizers.write_packed(model, tmp_path, quantizers.gpt_oss_mxfp4(), {"quant_method": "mxfp4"})
    ours = Checkpoint.open(convert(tmp_path, tmp_path / "model.gguf", pre="gpt-4o"))
    assert checkpoint_decoder(ours).packing == "mxfp4_blocks"
    assert_same_model(ours, Checkpoint.open(tmp_path))
