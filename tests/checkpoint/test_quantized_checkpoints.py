"""NVFP4, compressed-tensors, AWQ and GPTQ: single matrices, whole models, and damaged files."""

import itertools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support import quantizers
from support.checkpoints import VOCABULARY, reference_logits, relative_error, small_model, update_json
from support.quantizers import WEIGHTS, awq, by_name, fp8, gptq, modelopt_nvfp4, rewrite, write_packed

from jax_moe_offload import CheckpointError, Packed, load
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.quantization import declared_formats
from jax_moe_offload.store import dequantize
from jax_moe_offload.store.formats import Format

BLOCK, QUERY = "model.layers.0.mlp", "model.layers.0.self_attn.q_proj"
HIDDEN, WIDTH, EXPERTS = 256, 192, 2
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=12)


def modelopt(algorithm, packer):
    return lambda: (packer, {"quant_method": "modelopt", "quant_algo": algorithm})


def with_gptq(bits, group, symmetric, version=1, quantizer=None):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric}
    settings["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    settings["meta"] = quantizer and {"quantizer": quantizer}
    return lambda: (gptq(bits, group, symmetric=symmetric, version=version, borrows=bool(quantizer)), settings)


def with_awq(group):
    return lambda: (awq(group), {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"})


def compressed(layout, bits, kind="int", **weights):
    return lambda: quantizers.compressed_tensors(f"{layout}-quantized", num_bits=bits, type=kind, **weights)


# Each kind's packer and settings, and the format of a matrix with HIDDEN columns.
KINDS = {
    "ModelOpt NVFP4": (modelopt("NVFP4", modelopt_nvfp4), Format("nvfp4")),
    "ModelOpt FP8": (modelopt("FP8", fp8()), Format("fp8_groups", 256, "float32")),
    "ModelOpt FP8 by row": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN", fp8(by_row=True)),
        Format("fp8_groups", 256, "float32"),
    ),
    "FP8 by tensor": (
        lambda: (fp8(suffix="_scale_inv"), {"quant_method": "fp8", "weight_block_size": None}),
        Format("fp8_groups", 256, "float32"),
    ),
    "AWQ": (with_awq(64), Format("awq4", 64, "float16", zeros=True)),
    "AWQ with a ragged group": (with_awq(128), Format("awq4", 128, "float16", zeros=True)),
    "GPTQ": (with_gptq(4, 32, True), Format("gptq4", 32, "float16")),
    "GPTQ with zero points": (with_gptq(4, 64, False), Format("gptq4", 64, "float16", zeros=True)),
    "GPTQ v2": (with_gptq(4, 16, False, version=2), Format("gptq4", 16, "float16", zeros=True)),
    "GPTQModel": (with_gptq(4, 64, False, 1, ["gptqmodel:5.0.0"]), Format("gptq4", 64, "float16", zeros=True)),
    "GPTQModel int8": (with_gptq(8, 32, False, 1, "gptqmodel:0.9.0"), Format("gptq8", 32, "float16", zeros=True)),
    "GPTQModel v2": (with_gptq(4, 64, False, 2, ["gptqmodel:5.0.0"]), Format("gptq4", 64, "float16", zeros=True)),
    "GPTQ int8 by row": (with_gptq(8, 0, False), Format("gptq8", 256, "float16", zeros=True)),
    "int4": (compressed("pack", 4, group_size=32), Format("uint4", 32, "bfloat16")),
    "int4 with zero points": (
        compressed("pack", 4, group_size=64, symmetric=False),
        Format("uint4", 64, "bfloat16", zeros=True),
    ),
    "int4 with one zero point": (
        compressed("pack", 4, strategy="tensor", symmetric=False),
        Format("uint4", 256, "bfloat16", zeros=True),
    ),
    "int8 in words": (
        compressed("pack", 8, strategy="channel", symmetric=False),
        Format("uint8", 256, "bfloat16", zeros=True),
    ),
    "int8": (compressed("int", 8, strategy="channel"), Format("int8_groups", 256, "bfloat16")),
    "FP8 by channel": (compressed("float", 8, "float", strategy="channel"), Format("fp8_groups", 256, "bfloat16")),
    "FP8 with one scale": (compressed("float", 8, "float", strategy="tensor"), Format("fp8_groups", 256, "bfloat16")),
    "FP8 by block": (compressed("float", 8, "float", strategy="block", block_structure=[128, 128]), Format("fp8")),
    "NVFP4": (compressed("nvfp4-pack", 4, "float", strategy="tensor_group", group_size=16), Format("nvfp4")),
    "MXFP4": (compressed("mxfp4-pack", 4, "float", group_size=32, scale_dtype=torch.uint8), Format("mxfp4")),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def write_matrices(folder, pack, settings, columns=HIDDEN):
    """One dense matrix and a layer's experts. Returns what each stands for."""
    shapes = {f"{BLOCK}.experts.{e}.{part}.weight": SHAPES[part] for e in range(EXPERTS) for part in SHAPES}
    stored, decoded = {}, {}
    for name, shape in (shapes | {f"{QUERY}.weight": (WIDTH, columns)}).items():
        tensors, values = pack(name, torch.randn(shape))
        stored.update(tensors)
        decoded[name] = values.float().numpy()
    safetensors.torch.save_file(stored, folder / WEIGHTS)
    update_json(folder / "config.json", quantization_config=settings, dtype="bfloat16")
    return decoded


def one_expert(part, expert):
    arrays = part.codes, part.scales, part.zeros, part.factors
    return Packed(part.packing, *(None if array is None else array[expert] for array in arrays))


@pytest.mark.parametrize("kind", KINDS)
def test_matrices_decode_as_their_quantiser_does(kind, tmp_path):
    writer, expected = KINDS[kind]
    decoded = write_matrices(tmp_path, *writer())
    checkpoint = Checkpoint.open(tmp_path)
    source, declared = checkpoint.tensors, declared_formats(checkpoint.config)
    tolerance = 2**-7 if kind == "NVFP4" else 2**-22  # compressed-tensors decodes NVFP4 in bfloat16.

    query = f"{QUERY}.weight", (WIDTH, HIDDEN)
    assert source.format(*query) == declared.format(*query) == source.read_packed(*query).format(HIDDEN) == expected
    np.testing.assert_allclose(source.read(*query), decoded[query[0]], rtol=tolerance)

    layer = BLOCK, EXPERTS, HIDDEN, WIDTH
    formats = source.expert_formats(*layer)
    assert formats == declared.expert_formats(*layer)
    for (name, shape), part, announced in zip(SHAPES.items(), source.experts(*layer)[:3], formats, strict=True):
        assert part.format(shape[1]) == announced
        views = [*part.codes, *([] if "ragged" in kind else part.scales)]
        assert all(isinstance(view, np.memmap) and view.filename for view in views)
        for expert in range(EXPERTS):
            values = decoded[f"{BLOCK}.experts.{expert}.{name}.weight"]
            np.testing.assert_allclose(dequantize(one_expert(part, expert), shape), values, rtol=tolerance)


def test_a_group_that_is_too_long_for_the_kernels_is_cut(tmp_path):
    decoded = write_matrices(tmp_path, *with_gptq(4, 512, False)(), columns=1024)
    source, query = Checkpoint.open(tmp_path).tensors, (f"{QUERY}.weight", (WIDTH, 1024))
    assert source.format(*query).group == 256
    np.testing.assert_array_equal(source.read(*query), decoded[query[0]])


def test_the_headers_overrule_the_config(tmp_path):
    packers = {"q_proj": fp8(), "up_proj": modelopt_nvfp4}
    write_matrices(tmp_path, by_name(packers), {"quant_algo": "NVFP4", "ignore": ["*.self_attn*"]})
    source = Checkpoint.open(tmp_path).tensors
    assert source.format(f"{QUERY}.weight", (WIDTH, HIDDEN)) == Format("fp8_groups", 256, "float32")
    assert source.format(f"{BLOCK}.experts.0.gate_proj.weight", (WIDTH, HIDDEN)) is None
    assert list(map(str, source.expert_formats(BLOCK, EXPERTS, HIDDEN, WIDTH))) == ["float32", "nvfp4", "float32"]


def test_a_plan_made_without_the_headers_is_checked_against_them(tmp_path):
    write_matrices(tmp_path, quantizers.plain, {"quant_algo": "NVFP4"})
    (tmp_path / WEIGHTS).rename(tmp_path / "on its way")
    source, query = Checkpoint.open(tmp_path).tensors, (f"{QUERY}.weight", (WIDTH, HIDDEN))
    assert source.format(*query) == Format("nvfp4")
    (tmp_path / "on its way").rename(tmp_path / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"q_proj.weight is not in the format that the config declares"):
        source.check(*query)
    with pytest.raises(CheckpointError, match=r"mlp.experts is not in the format that the config declares"):
        source.experts(BLOCK, EXPERTS, HIDDEN, WIDTH)


def write_modelopt(folder):
    """As Qwen3.6's release is mixed, and declared only in ModelOpt's own file."""
    sizes = dict(linear_key_head_dim=16, linear_value_head_dim=16, shared_expert_intermediate_size=32)
    model = small_model("qwen3_5_moe", hidden_size=64, moe_intermediate_size=32, **sizes)
    nvfp4 = ["mlp.experts", "mlp.shared_expert.", "lm_head"]
    by_tensor = ["in_proj_qkv", "in_proj_z", "out_proj", "self_attn"]
    packers = dict.fromkeys(nvfp4, modelopt_nvfp4) | dict.fromkeys(by_tensor, fp8())
    reference = write_packed(model, folder, by_name(packers), None)
    layers = {name.strip("."): {"quant_algo": "NVFP4" if name in nvfp4 else "FP8"} for name in packers}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return reference


def write_compressed(folder):
    """The first layer's down projections are floats, and the tied embedding is packed."""
    pack, settings = KINDS["int4 with zero points"][0]()
    model = small_model("qwen3_moe", hidden_size=128, head_dim=32, moe_intermediate_size=64, tie_word_embeddings=True)
    plain = {f"layers.0.mlp.experts.{expert}.down_proj": quantizers.plain for expert in range(7)}
    return write_packed(model, folder, by_name(plain | {"_proj": pack, "embed_tokens": pack}), settings)


def write_awq(folder):
    pack, settings = with_awq(32)()
    model = small_model("mixtral", num_hidden_layers=1, hidden_size=96, intermediate_size=64)
    return write_packed(model, folder, by_name({"_proj": pack, ".experts.": pack}), settings)


def write_gptq(folder):
    """Latent attention reads one of its matrices as floats."""
    pack, settings = with_gptq(4, 32, True)()
    sizes = dict(q_lora_rank=32, kv_lora_rank=64, qk_nope_head_dim=16, v_head_dim=16, first_k_dense_replace=0)
    model = small_model("deepseek_v3", num_hidden_layers=1, hidden_size=64, moe_intermediate_size=32, **sizes)
    return write_packed(model, folder, by_name({"_proj": pack}), settings)


@pytest.mark.parametrize(
    ("write", "host"), [(write_modelopt, "disk"), (write_compressed, "all"), (write_awq, "disk"), (write_gptq, "disk")]
)
def test_models_match_their_decoded_weights(write, host, device, tmp_path):
    reference = write(tmp_path)
    with load(tmp_path, resident=0.5, host=host, max_context=16, device=device) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4


def test_a_packed_head_is_used_even_if_the_config_ties_it(tmp_path):
    pack, settings = with_gptq(4, 32, True)()
    tensors = pack("lm_head.weight", torch.randn(64, 32))[0] | {"model.embed_tokens.weight": torch.randn(64, 32)}
    safetensors.torch.save_file(tensors, tmp_path / WEIGHTS)
    update_json(tmp_path / "config.json", quantization_config=settings, tie_word_embeddings=True)
    assert Checkpoint.open(tmp_path).tensors.has_own_head()


LAST = f"{BLOCK}.experts.{EXPERTS - 1}.down_proj"
SCATTERED = (torch.arange(WIDTH) % (WIDTH // 32)).int()
# The kind, one tensor's new value (None removes it), and the error.
DAMAGE = {
    "no global scale": ("ModelOpt NVFP4", "weight_scale_2", None, "no tensor {}.weight_scale_2"),
    "no divisor": ("NVFP4", "weight_global_scale", None, "no tensor {}.weight_global_scale"),
    "no scales": ("int4", "weight_scale", None, "no tensor {}.weight_scale"),
    "no zero points": ("int4 with zero points", "weight_zero_point", None, "no tensor {}.weight_zero_point"),
    "no codes": ("AWQ", "qweight", None, "no tensor {}.qweight"),
    "short codes": ("GPTQ", "qweight", torch.zeros(20, HIDDEN).int(), r"{}.qweight.*\[20, 256\].*\[24, 256\]"),
    "integer scales": ("AWQ", "scales", torch.zeros(3, HIDDEN).int(), "{}.scales.*dtype I32"),
    "not symmetric": ("GPTQ", "qzeros", torch.zeros(6, HIDDEN // 8).int(), "{}.qzeros.*other than 8.*sym"),
    "desc_act": ("GPTQ", "g_idx", SCATTERED, "{}.g_idx.*desc_act"),
    "actorder": ("int4", "weight_g_idx", SCATTERED, "{}.weight_g_idx.*actorder"),
    "scaled inputs": ("ModelOpt NVFP4", "pre_quant_scale", torch.ones(WIDTH), "{}.pre_quant_scale.*not supported"),
}


@pytest.mark.parametrize(("kind", "tensor", "value", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(kind, tensor, value, message, tmp_path):
    def damaged(tensors):
        changed = tensors | {f"{LAST}.{tensor}": value}
        return {name: array for name, array in changed.items() if array is not None}

    write_matrices(tmp_path, *KINDS[kind][0]())
    rewrite(tmp_path, damaged)
    source = Checkpoint.open(tmp_path).tensors
    with pytest.raises(CheckpointError, match=message.format(LAST)):
        source.experts(BLOCK, EXPERTS, HIDDEN, WIDTH)
    with pytest.raises(CheckpointError, match=message.format(LAST)):
        source.check(f"{LAST}.weight", SHAPES["down_proj"])


def test_another_methods_tensors_are_refused(tmp_path):
    write_matrices(tmp_path, awq(64), {"quant_method": "fp8"})
    with pytest.raises(CheckpointError, match="qweight is packed by AWQ or GPTQ, but the config says fp8"):
        Checkpoint.open(tmp_path).tensors.experts(BLOCK, EXPERTS, HIDDEN, WIDTH)


def test_fused_experts_in_four_bits_are_refused(tmp_path):
    fused = {f"{BLOCK}.experts.gate_up_proj": torch.zeros(EXPERTS, 2 * WIDTH, HIDDEN // 2, dtype=torch.uint8)}
    safetensors.torch.save_file(fused, tmp_path / WEIGHTS)
    update_json(tmp_path / "config.json", quantization_config={"quant_algo": "NVFP4"})
    with pytest.raises(CheckpointError, match="gate_up_proj holds all experts in one tensor"):
        Checkpoint.open(tmp_path).tensors.experts(BLOCK, EXPERTS, HIDDEN, WIDTH)


def stack_experts(tensors):
    """As compressed-tensors packs `gate_up_proj` and `down_proj`."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for first in (name for name in tensors if ".experts.0.down_proj.weight_" in name and "shape" not in name):
        prefix, suffix = first.split("0.down_proj.weight")
        count = sum(name.startswith(prefix) and name.endswith(f"down_proj.weight{suffix}") for name in tensors)
        for fused, parts in ("gate_up", ("gate", "up")), ("down", ("down",)):
            experts = [[tensors[f"{prefix}{e}.{part}_proj.weight{suffix}"] for part in parts] for e in range(count)]
            stacked[f"{prefix}{fused}_proj{suffix}"] = torch.stack([torch.cat(expert) for expert in experts])
    return stacked


def nest_experts(tensors):
    return {name.replace(".experts.", ".moe.experts."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", ["int4", "int4 with zero points", "int8 in words"])
def test_experts_that_are_packed_into_one_tensor_decode_in_place(kind, tmp_path):
    decoded = write_matrices(tmp_path, *KINDS[kind][0]())
    rewrite(tmp_path, stack_experts)
    source, layer = Checkpoint.open(tmp_path).tensors, (BLOCK, EXPERTS, HIDDEN, WIDTH)
    parts, formats = source.experts(*layer)[:3], source.expert_formats(*layer)
    for (name, shape), part, announced in zip(SHAPES.items(), parts, formats, strict=True):
        assert part.format(shape[1]) == announced
        assert all(isinstance(view, np.memmap) and view.filename for view in part.codes)
        for expert in range(EXPERTS):
            values = decoded[f"{BLOCK}.experts.{expert}.{name}.weight"]
            np.testing.assert_allclose(dequantize(one_expert(part, expert), shape), values, rtol=2**-22)


@pytest.mark.parametrize(("kind", "layout"), [("int4", stack_experts), ("ModelOpt NVFP4", nest_experts)])
def test_gemma_runs_in_its_published_layouts(kind, layout, tmp_path):
    (pack, settings), stored = KINDS[kind][0](), {}
    model = small_model("gemma4", hidden_size=64, moe_intermediate_size=64)
    for name, fused in model.named_parameters():
        prefix, _, projection = name.partition(".experts.")
        parts = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.get(projection, ())
        for expert, (index, part) in itertools.product(range(len(fused)), enumerate(parts)):
            matrix = fused.data[expert].chunk(len(parts))[index]
            tensors, matrix[:] = pack(f"{prefix}.experts.{expert}.{part}_proj.weight", matrix)
            stored |= tensors
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda saved: layout({name: saved[name] for name in saved if ".experts." not in name} | stored))
    update_json(tmp_path / "config.json", quantization_config=settings)
    with load(tmp_path, resident=0.5, host="disk", max_context=16) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(model, PROMPT)) < 1e-4


FP8_CODES = torch.zeros(EXPERTS, 2 * WIDTH, HIDDEN, dtype=torch.float8_e4m3fn)
BYTES = torch.zeros(EXPERTS, 2 * WIDTH, HIDDEN // 2, dtype=torch.uint8)
OTHER_LAYOUTS = {
    "fused NVFP4": ({"experts.gate_up_proj": BYTES}, "holds all experts in one tensor"),
    "fused FP8 by row": (
        {"experts.gate_up_proj": FP8_CODES, "experts.gate_up_proj_scale": torch.ones(EXPERTS, 2 * WIDTH, 1)},
        "holds all experts in one tensor",
    ),
    "blocks across gate and up": ({"experts.gate_up_proj": FP8_CODES}, "blocks that span gate and up"),
    "packed NVFP4": ({"experts.gate_up_proj_packed": BYTES}, "stored as .*gate_up_proj_packed"),
    "fused GPTQ": ({"experts.gate_up_proj.qweight": BYTES}, "stored as .*gate_up_proj.qweight"),
    "MLX": ({"switch_mlp.gate_proj.weight": BYTES}, "stored as .*switch_mlp.gate_proj.weight"),
}


@pytest.mark.parametrize(("tensors", "message"), OTHER_LAYOUTS.values(), ids=OTHER_LAYOUTS)
def test_another_layout_is_refused_from_the_headers_and_not_called_damaged(tensors, message, tmp_path):
    safetensors.torch.save_file({f"{BLOCK}.{name}": tensor for name, tensor in tensors.items()}, tmp_path / WEIGHTS)
    update_json(tmp_path / "config.json", quantization_config={"quant_algo": "NVFP4"})
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(tmp_path).tensors.expert_formats(BLOCK, EXPERTS, HIDDEN, WIDTH)
