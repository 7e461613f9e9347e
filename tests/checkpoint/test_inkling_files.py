"""Inkling's quantised experts, which llama.cpp's converter decodes by code of its own, and their slots."""

import json

import numpy as np
import pytest
import torch
from support import quantizers
from support.convertible import save

from jax_moe_offload import load
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models import build_decoder, checkpoint_decoder
from jax_moe_offload.store import Packed, dequantize

TRANSFORMS = "nvfp4_nearest", "mxfp8_nearest"  # of each layer
HIDDEN, WIDTH = 64, 32


def random_codes(name, experts, rows, columns):
    if ".layers.1." in name:
        scales = torch.randint(122, 126, (experts, rows, columns // 32), dtype=torch.uint8)
        return {name: torch.randn(experts, rows, columns).to(torch.float8_e4m3fn), f"{name}_scale": scales}
    return {
        name: torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8),
        f"{name}_scale": (448 * torch.rand(experts, rows, columns // 16)).to(torch.float8_e4m3fn),
        f"{name}_amax": torch.rand(experts),
        f"{name}_outer_scale_denominator": torch.tensor([6 * 448.0]),
    }


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(0)
    save("inkling2_loop", tmp_path, hidden_size=HIDDEN, moe_intermediate_size=WIDTH)
    groups = [{"weight_transform": own, "weight_scale_format": "amax_denominator", "tensors": []} for own in TRANSFORMS]

    def pack(tensors):
        for name in [name for name in tensors if name.endswith((".w13_weight", ".w2_weight"))]:
            groups[".layers.1." in name]["tensors"].append(name)
            tensors |= random_codes(name, *tensors[name].shape)
        return tensors

    quantizers.rewrite(tmp_path, pack)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"model": {"parameter_groups": groups}}))
    return tmp_path


def test_experts_stay_packed_and_have_the_values_that_the_converter_decodes(published, convert):
    ours = Checkpoint.open(published)
    decoder, theirs = checkpoint_decoder(ours), Checkpoint.open(convert(published, published / "m.gguf", pre="qwen2"))
    assert [layer[0].packing for layer in decoder.expert_formats] == ["nvfp4", "fp8_groups"]
    assert build_decoder(ours.config).expert_formats == decoder.expert_formats, "a config alone tells them"
    for mlp in decoder.sparse_mlps:
        found, expected = (mlp.expert_tensors(source.tensors)[:3] for source in (ours, theirs))
        for packed, floats in zip(found, expected, strict=True):
            arrays = {name: own[-1] for name, own in vars(packed).items() if isinstance(own, np.ndarray)}
            last = np.asarray(floats[-1])
            np.testing.assert_allclose(dequantize(Packed(packed.packing, **arrays), last.shape), last, rtol=1e-6)


def test_packed_experts_without_their_settings_are_refused(published):
    (published / "hf_quant_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"hf_quant_config\.json"):
        load(published, max_context=16)


def test_a_looped_layers_experts_have_one_slot_for_all_passes(published):
    with load(published, resident=1, max_context=16) as llm:
        llm.logits([1, 2, 3, 4, 5])
        stats = llm.pool.stats()
        assert (llm.pool.layers, llm.plan.pool.slots) == (2, 2 * 7)
        assert (stats.hits, stats.misses) == (5 * 3 * 3, 0), "five tokens choose three experts in each of three visits"
