"""DeepSeek-V4 as it is published, as llama.cpp's converter writes it, and as ds4's files have it."""

import json
import math
import re
import shutil

import gguf
import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from support import ggufs, quantizers
from support.checkpoints import PROMPT, reference_logits, relative_error, update_json
from support.convertible import save
from support.drafting import draft_layer_outputs

from jax_moe_offload import load
from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.checkpoint.gguf.conversion import Conversion
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.models import build_decoder, checkpoint_decoder
from jax_moe_offload.stand_ins import find_stand_in
from jax_moe_offload.store import dequantize

SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
KEYS = dict(compress_ratios=[4, 128, 0], num_hash_layers=1, rope_scaling=YARN, expert_dtype="fp4")
SIZES = dict(hidden_size=160, moe_intermediate_size=32, q_lora_rank=32, o_lora_rank=32, compress_rates=None)
RENAMED = (
    (r"^model\.", ""),
    ("embed_tokens", "embed"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"attn\.norm", "attn.kv_norm"),
    ("weight_scale", "scale"),
)


def pack(name, tensor):
    """FP4 experts and FP8 blocks, both with powers of two as scales. The compressors and routers stay floats."""
    if not re.search(r"\.(w[123]|w[qo]_[ab]|attn\.wkv)\.weight", name):
        return quantizers.plain(name, tensor)
    is_expert, (rows, columns) = ".experts." in name, tensor.shape
    block = (1, 32) if is_expert else (128, 128)
    exponents = torch.randint(-6, -3, (math.ceil(rows / block[0]), math.ceil(columns / block[1])))
    scales = (2.0**exponents).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    if is_expert:
        codes = torch.randint(16, tensor.shape)
        stored, values = (
            (codes[:, 0::2] + 16 * codes[:, 1::2]).byte().view(torch.int8),
            torch.tensor(quantizers.E2M1)[codes],
        )
    else:
        values = stored = (tensor / scales).to(torch.float8_e4m3fn)
    return {name: stored, f"{name}_scale": (2.0**exponents).to(torch.float8_e8m0fnu)}, values.float() * scales


def as_published(name):
    for pattern, replacement in RENAMED:
        name = re.sub(pattern, replacement, name)
    return name


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    torch.manual_seed(0)
    model = save("deepseek_v4", folder := tmp_path_factory.mktemp("published"), swiglu_limit=1.25, **SIZES)
    reference = quantizers.write_packed(model, folder, pack, SETTINGS)
    quantizers.rewrite(folder, lambda tensors: {as_published(name): tensor for name, tensor in tensors.items()})
    saved = json.loads((folder / "config.json").read_text())
    newer = "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"
    (folder / "config.json").write_text(json.dumps({key: saved[key] for key in saved.keys() - newer} | KEYS))
    return folder, reference


def test_the_published_files_stay_packed_and_have_transformers_logits(published):
    (folder, reference), ids = published, np.resize(PROMPT, 150)
    with load(folder, dtype="float32", resident=0.5, max_context=192) as llm:
        assert (llm.plan.expert_format, llm.plan.dense_format) == ("mxfp4", "fp8")
        assert relative_error(llm.logits(ids), reference_logits(reference, ids)) < 1e-4


def test_a_config_alone_tells_the_formats_that_the_files_have(published):
    checkpoint = Checkpoint.open(published[0])
    assert build_decoder(checkpoint.config).weights() == checkpoint_decoder(checkpoint).weights()


@pytest.mark.parametrize("writer", ["llama.cpp", "ds4"])
def test_a_gguf_has_the_same_model(published, convert, writer, tmp_path):
    """ds4's files declare a block for multi-token prediction, which they neither hold nor count."""
    path, theirs = convert(published[0], tmp_path / "model.gguf", pre="joyai-llm"), Checkpoint.open(published[0])
    if writer == "ds4":
        reader = gguf.GGUFReader(path)
        fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        kinds = {own.name: own.tensor_type.name for own in reader.tensors if own.data.dtype == np.uint8}
        tensors = {own.name: (kinds[own.name], own.data) if own.name in kinds else own.data for own in reader.tensors}
        path = ggufs.write(tmp_path / "ds4.gguf", fields | {"deepseek4.nextn_predict_layers": 1}, tensors)
    ours, decoder = Checkpoint.open(path), checkpoint_decoder(theirs)
    assert checkpoint_decoder(ours).packing == "mxfp4_blocks"
    assert checkpoint_decoder(ours).with_formats(None) == decoder.with_formats(None)
    for name, shape in (part for weight in jax.tree.leaves(decoder.weights()) for part in weight.parts):
        tolerance = 5e-3 if len(shape) == 2 and ours.tensors.format(name, shape) else 1e-7  # FP8 became Q8_0.
        assert relative_error(ours.tensors.read(name, shape), theirs.tensors.read(name, shape)) < tolerance, name
    downs = (decoder.sparse_mlps[1].expert_tensors(source.tensors).down for source in (ours, theirs))
    lasts = (type(own)(own.packing, own.codes[-1], own.scales and own.scales[-1]) for own in downs)
    np.testing.assert_array_equal(*(dequantize(last, (160, 32)) for last in lasts))


@torch.no_grad()
def test_the_draft_layer_has_llama_cpps_definition(published, convert, tmp_path):
    """transformers has none. A model of one layer lends its blocks, and gets the streams that llama.cpp would make."""
    folder, size, ids = shutil.copytree(published[0], tmp_path / "model"), SIZES["hidden_size"], np.resize(PROMPT, 30)
    one = dict(num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"], swiglu_limit=1.25)
    donor = quantizers.write_packed(save("deepseek_v4", tmp_path, **one, **SIZES), tmp_path, pack, SETTINGS)
    lent = (
        (as_published(name), own) for name, own in safetensors.torch.load_file(tmp_path / "model.safetensors").items()
    )
    tensors = {
        f"mtp.0.{name.removeprefix('layers.0.')}": own for name, own in lent if re.match("layers|hc_|norm", name)
    }
    hidden, streams = torch.randn(len(ids), donor.config.hc_mult, size), 0
    for part, x in (("e", published[1].model.embed_tokens.weight[ids][:, None]), ("h", hidden)):
        scale = tensors[f"mtp.0.{part}norm.weight"] = 1 + 0.3 * torch.randn(size)
        stored, matrix = pack(".wq_a.weight", torch.randn(size, size) * size**-0.5)
        tensors[f"mtp.0.{part}_proj.weight"], tensors[f"mtp.0.{part}_proj.scale"] = stored.values()
        streams = streams + torch.nn.functional.rms_norm(x, [size], scale, donor.config.rms_norm_eps) @ matrix.T
    with donor.model.layers[0].register_forward_pre_hook(lambda _, given: (streams[None], *given[1:])):
        expected = published[1].lm_head(donor.model(torch.tensor(ids)[None]).last_hidden_state[0])
    quantizers.rewrite(folder, lambda own: own | tensors)
    update_json(folder / "config.json", num_nextn_predict_layers=1)

    path = convert(folder, tmp_path / "m.gguf", pre="joyai-llm")
    convert(folder, tmp_path / "mtp-m.gguf", "--mtp", pre="joyai-llm")
    theirs, ours = (Setup.of(source, None, "float32", 64, None, 1, {"resident": 1}) for source in (folder, path))
    (logits, _), _ = draft_layer_outputs(theirs, ids, hidden.flatten(1).numpy())
    assert relative_error(logits, expected.numpy()) < 1e-4
    assert ours.decoder.draft.layer == theirs.decoder.draft.layer and len(ours.decoder.expert_formats) == 3
    for part in (part for weight in jax.tree.leaves(theirs.decoder.draft_weights()) for part in weight.parts):
        read = (setup.checkpoint.tensors.read(*part) for setup in (ours, theirs))
        assert relative_error(*read) < 5e-3, part  # FP8 became Q8_0.


@pytest.mark.parametrize("wrong", [7, -1, 2**32])  # As an int32, the last would be expert 0.
def test_a_table_with_one_id_out_of_range_is_refused(published, wrong, tmp_path):
    def spoil(tensors):
        tensors["layers.0.ffn.gate.tid2eid"][-1, -1] = wrong
        return tensors

    quantizers.rewrite(folder := shutil.copytree(published[0], tmp_path / "model"), spoil)
    with pytest.raises(CheckpointError, match=rf"layers\.0\.mlp\.gate\.tid2eid has the expert id {wrong}, .* 0 to 6"):
        load(folder, max_context=16)


def test_a_ggufs_table_with_one_id_out_of_range_is_refused(published, convert, tmp_path):
    path = convert(published[0], tmp_path / "model.gguf", pre="joyai-llm")
    (table,) = (own.data for own in gguf.GGUFReader(path, "r+").tensors if "tid2eid" in own.name)
    for wrong in (7, -1):
        table[-1, -1] = wrong
        with pytest.raises(CheckpointError, match=rf"tid2eid has the expert id {wrong}, .* 0 to 6"):
            load(path, max_context=16)


def test_an_unknown_compress_ratio_is_refused():
    with pytest.raises(CheckpointError, match=r"compress_ratios=\[4, 64\]; it must be a list with 0, 4 or 128"):
        build_decoder(Config({"model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [4, 64]}))


def test_the_stand_in_has_the_bytes_of_ds4s_file():
    config, mixture = find_stand_in("deepseek-v4-flash:Q2")
    decoder, conversion = build_decoder(Config(config)), Conversion(Config(config), ())
    stored = [conversion.find(*part) for weight in jax.tree.leaves(decoder.weights()) for part in weight.parts]
    stored += [part for layer in range(43) for part in conversion.experts(f"blk.{layer}.", 256, 4096, 2048)]

    def nbytes(tensor):
        is_wide = len(tensor.shape) == 1 or "tid2eid" in tensor.name
        _, block, size = ggufs.TYPES["F32" if is_wide else mixture.packing(tensor.name).upper().replace("FLOAT", "F")]
        return math.ceil(math.prod(tensor.shape) // block * size / 32) * 32

    assert (len(stored), sum(map(nbytes, stored))) == (1328, 86_720_111_488 - 5_333_824)  # less the header
