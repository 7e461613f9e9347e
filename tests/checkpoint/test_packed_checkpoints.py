"""FP8 and MXFP4 checkpoints against transformers on weights decoded here, and quantisation at load."""

import itertools
import json

import numpy as np
import pytest
import torch
from support.checkpoints import VOCABULARY, families, reference_logits, relative_error, small_model, update_json
from support.quantizers import gpt_oss_mxfp4, rewrite, write_packed

from jax_moe_offload import CheckpointError, Packed, load
from jax_moe_offload.checkpoint import Checkpoint, ExpertTensors
from jax_moe_offload.cli import main
from jax_moe_offload.models import build_decoder

PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=12)
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def write_fp8(folder, width, scale_dtype=torch.float32, by_expert=False, model=None, **saving):
    generator = torch.Generator().manual_seed(0)

    def pack(name, tensor):
        if "_proj" not in name or tensor.ndim == 1:
            return {name: tensor}, tensor
        blocks = (*tensor.shape[:-2], *(-(-size // 128) for size in tensor.shape[-2:]))
        scales = (2 ** (-10 + 3 * torch.rand(blocks, generator=generator))).to(scale_dtype)
        if by_expert and tensor.ndim == 3:
            scales = scales[:, :1, :1].clone()
            codes = (tensor / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
            return {name: codes, f"{name}_scale_inv": scales}, codes.float() * scales
        each = scales.float()[..., torch.arange(tensor.shape[-2]) // 128, :][..., torch.arange(tensor.shape[-1]) // 128]
        codes = (tensor / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each

    sizes = dict(num_hidden_layers=1, hidden_size=168, head_dim=24, moe_intermediate_size=width)
    model = model or small_model("qwen3_moe", **sizes)
    return write_packed(model, folder, pack, FP8, **saving)


def write_mxfp4(folder):
    model = small_model("gpt_oss", num_hidden_layers=1, hidden_size=96, intermediate_size=96)
    return write_packed(model, folder, gpt_oss_mxfp4(), {"quant_method": "mxfp4"})


WRITERS = {
    "fp8 with ragged blocks": lambda folder: write_fp8(folder, 136, torch.bfloat16),
    "fp8 fused": lambda folder: write_fp8(folder, 256, save_original_format=False),
    "fp8 with a scale for each expert": lambda folder: write_fp8(
        folder, 256, by_expert=True, save_original_format=False
    ),
    "mxfp4": write_mxfp4,
}


@pytest.mark.parametrize(
    ("kind", "host"),
    [
        ("fp8 with ragged blocks", "all"),
        ("fp8 fused", "disk"),
        ("fp8 with a scale for each expert", "disk"),
        ("mxfp4", "all"),
        ("mxfp4", "disk"),
    ],
)
def test_packed_checkpoints_match_their_decoded_weights(kind, host, device, tmp_path):
    reference = WRITERS[kind](tmp_path)
    with load(tmp_path, resident=0.5, host=host, max_context=16, device=device) as llm:
        assert llm.pool.shape.packing == kind.split()[0]
        assert llm.pool.shape == build_decoder(Checkpoint.open(tmp_path).config).expert_shape(np.dtype(np.float32))
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4


@pytest.mark.parametrize("kind", WRITERS)
def test_packed_experts_are_views_of_the_file(kind, tmp_path):
    WRITERS[kind](tmp_path)
    checkpoint = Checkpoint.open(tmp_path)
    for part in build_decoder(checkpoint.config).sparse_mlps[0].expert_tensors(checkpoint.tensors)[:3]:
        assert all(isinstance(view, np.memmap) and view.filename for view in itertools.chain(part.codes, part.scales))


def test_fp8_scales_may_be_bare_exponents(tmp_path):
    reference = write_fp8(tmp_path, 136, torch.float8_e8m0fnu)
    with load(tmp_path, resident=0, max_context=16) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4


@pytest.mark.skipif("glm5_next" not in families(), reason="CI has no time for it")
def test_glm5_in_fp8(tmp_path):
    reference = write_fp8(tmp_path, None, model=small_model("glm5_next"))
    with load(tmp_path, resident=0.5, max_context=16) as llm:
        assert llm.plan.expert_format == "fp8" and llm.plan.dense_format.startswith("fp8")
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4


def test_deepseek_v3_in_fp8_plans_within_30_gib(tmp_path):
    """The family's defaults are the published model's. Its dense weights alone would take 32 GiB in bfloat16."""
    update_json(tmp_path / "config.json", model_type="deepseek_v3", dtype="bfloat16", quantization_config=FP8)
    flags = f"--model={tmp_path}", "--gpu_memory=30GiB", "--ram=1024GiB", f"--json={tmp_path}/plan.json"
    assert main(["plan", *flags]) == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert (plan["dense_format"], plan["expert_format"], plan["pool"]["experts"]) == ("fp8", "fp8", 58 * 256)
    assert 17e9 < plan["dense_bytes"] < plan["device_bytes"] <= 30 * 2**30


QUERY, EXPERT = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.6.down_proj.weight"
DAMAGE = {
    "no dense scales": (lambda tensors: tensors.pop(f"{QUERY}_scale_inv"), f"no tensor {QUERY}_scale_inv"),
    "no expert scales": (lambda tensors: tensors.pop(f"{EXPERT}_scale_inv"), f"no tensor {EXPERT}_scale_inv"),
    "one scale": (lambda tensors: tensors.update({f"{EXPERT}_scale_inv": torch.ones(1, 1)}), r"\[1, 1\].*\[2, 2\]"),
    "a plain expert": (lambda tensors: tensors.update({EXPERT: torch.ones(168, 136)}), f"{EXPERT}.*F32.*F8_E4M3"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_before_loading_starts(damage, message, tmp_path):
    def damaged(tensors):
        damage(tensors)
        return tensors

    write_fp8(tmp_path, 136)
    rewrite(tmp_path, damaged)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path, resident=0, progress=lambda *stage: pytest.fail(f"{stage} began"))


def test_packed_checkpoints_that_cannot_run_are_refused(tmp_path):
    write_fp8(tmp_path, 136, save_original_format=False)
    with pytest.raises(CheckpointError, match="blocks that span gate and up"):
        load(tmp_path, resident=0)
    write_fp8(tmp_path / "separate", 136)
    with pytest.raises(ValueError, match=r"quantize='int4'.*already packed as fp8"):
        load(tmp_path / "separate", resident=0, quantize="int4")
    update_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match="has dtype F8_E4M3, but the config implies"):
        load(tmp_path, resident=0)


def test_gpt_oss_without_its_biases_is_not_read_as_another_layout(tmp_path):
    small_model("gpt_oss", intermediate_size=24).save_pretrained(tmp_path)

    def fused(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if not name.endswith("proj_bias")}
        return kept | {name: kept[name].mT.contiguous() for name in kept if name.endswith("down_proj")}

    rewrite(tmp_path, fused)
    with pytest.raises(CheckpointError, match="experts has no biases"):
        load(tmp_path, resident=0)


@pytest.mark.parametrize(("quantize", "levels"), [("int8", 127), ("int4", 7)])
def test_experts_are_quantised_at_load(quantize, levels, device, tmp_path):
    reference = small_model("gpt_oss", num_hidden_layers=1)
    reference.save_pretrained(tmp_path)
    experts = reference.model.layers[0].mlp.experts
    with load(tmp_path, quantize=quantize, resident=0.5, max_context=16, device=device) as llm:
        assert llm.pool.shape.packing == quantize
        for expert, (gate_up, down) in enumerate(zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True)):
            originals = gate_up.T[0::2], gate_up.T[1::2], down.T
            for original, decoded in zip(originals, llm.pool.expert_weights(0, expert), strict=True):
                assert 0 < relative_error(decoded, original.numpy()) < 1 / levels
                original.copy_(torch.tensor(decoded))
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4


def test_a_source_may_give_packed_experts(tmp_path):
    reference = small_model(num_hidden_layers=1, hidden_size=96, intermediate_size=32)
    random, experts = np.random.default_rng(0), reference.model.layers[0].block_sparse_moe.experts
    parts = []
    for tensor in (*experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data):
        codes = random.integers(-8, 8, tensor.shape)
        scales = 2.0 ** random.integers(-6, -3, (*tensor.shape[:2], tensor.shape[2] // 32))
        tensor.copy_(torch.tensor(codes * scales.repeat(32, axis=2)))
        parts.append(Packed("int4", (codes[..., 0::2] % 16 + codes[..., 1::2] % 16 * 16).astype(np.uint8), scales))
    reference.save_pretrained(tmp_path)
    checkpoint = Checkpoint.open(tmp_path)
    checkpoint.tensors.experts = lambda *_: ExpertTensors(*parts)
    with load(checkpoint, quantize="int4", resident=0.5, max_context=16) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4
