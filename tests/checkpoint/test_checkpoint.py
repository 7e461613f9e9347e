"""Checkpoints as people have them, whole and damaged."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import JSON_VALUES, small_model, update_json, write_byte_tokenizer

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.folder import INDEX, MAX_JSON_BYTES
from jax_moe_offload.checkpoint.safetensors import SafetensorsFile
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.generation import load

WEIGHTS = "model.safetensors"
LAST_NORM = "model.layers.2.input_layernorm.weight"
LAST_DOWN = "model.layers.2.block_sparse_moe.output_linear.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    small_model().save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


def rewrite_tensors(folder, change):
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(folder / WEIGHTS)), folder / WEIGHTS)


def drop(name):
    return lambda folder: rewrite_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if k != name})


def replace(name, array):
    return lambda folder: rewrite_tensors(folder, lambda tensors: tensors | {name: array})


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def configure(**changes):
    return lambda folder: update_json(folder / "config.json", **changes)


def index(weight_map):
    def shard(folder):
        drop(LAST_NORM)(folder)
        (folder / WEIGHTS).rename(folder / "rest.safetensors")
        update_json(folder / INDEX, weight_map=weight_map and {"model.norm.weight": "rest.safetensors"} | weight_map)

    return shard


def only(name):
    def leave(folder):
        shutil.rmtree(folder)
        (folder / name).parent.mkdir(parents=True)
        (folder / name).touch()

    return leave


def truncate(name, size):
    return lambda folder: os.truncate(folder / name, size)


def shard_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=(1,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


DAMAGE = {
    "dense tensor missing": (drop(LAST_NORM), f"no tensor {LAST_NORM}"),
    "experts missing": (drop(LAST_DOWN), f"no tensor .*{LAST_DOWN}"),
    "wrong shape": (
        replace(LAST_DOWN, np.zeros((7, 20, 48), np.float32)),
        rf"{LAST_DOWN}.*\[7, 20, 48\].*\[7, 48, 20\]",
    ),
    "integer weights": (replace(LAST_NORM, np.zeros(48, np.int8)), f"{LAST_NORM}.*I8"),
    "truncated data": (truncate(WEIGHTS, 100_000), f"{WEIGHTS}.*truncated, with 100000 of"),
    "truncated header": (truncate(WEIGHTS, 100), "truncated inside its header"),
    "empty shard": (truncate(WEIGHTS, 0), "truncated inside its header"),
    "huge header": (write(WEIGHTS, (2**40).to_bytes(8, "little")), "limit is 64MiB"),
    "overlap": (write(WEIGHTS, shard_bytes({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6))), "a and b overlap"),
    "wrong size": (write(WEIGHTS, shard_bytes({"a": entry(0, 4, [2])}, bytes(4))), "a has 4 bytes"),
    "LFS pointer": (write(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "no safetensors": (lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"), "saved as safetensors"),
    "index leads up": (index({LAST_NORM: f"../my model/{WEIGHTS}"}), "outside its folder"),
    "index is absolute": (index({LAST_NORM: f"/{WEIGHTS}"}), "outside its folder"),
    "index names no file": (index({LAST_NORM: "gone.safetensors"}), "gone.safetensors is missing"),
    "index names no tensor": (index({LAST_NORM: "rest.safetensors"}), f"rest.safetensors.*lacks {LAST_NORM}"),
    "index has no map": (index([]), "no weight_map"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "half a config": (truncate("config.json", 50), "config.json.*not JSON"),
    "deep config": (write("config.json", b"[" * 200_000), "config.json.*not JSON"),
    "huge config": (truncate("config.json", MAX_JSON_BYTES + 1), "limit is 64MiB"),
    "other family": (configure(model_type="llama"), "model_type='llama'.*granitemoe"),
    "quantised": (configure(quantization_config={"quant_method": "hqq"}), "hqq weights are not supported"),
    "scaled RoPE": (configure(rope_parameters=None, rope_scaling={"type": "linear"}), "type='linear'"),
    "other activation": (configure(hidden_act="gelu"), "hidden_act='gelu'"),
    "size as text": (configure(hidden_size="48"), "hidden_size='48'.*whole number"),
    "top-k above experts": (configure(num_experts_per_tok=8), "num_experts_per_tok=8.*1 to 7"),
    "uneven heads": (configure(num_key_value_heads=4), "must divide"),
    "only a GGUF": (only("q4.gguf"), "q4.gguf is damaged: it is truncated inside its header"),
    "a GGUF in name only": (lambda folder: (folder / WEIGHTS).rename(folder / "q4.gguf"), "a GGUF starts with"),
    "the parent folder": (only("step-9/config.json"), "holds step-9/config.json; give the subfolder"),
    "an adapter": (write("adapter_config.json", b"{}"), "adapter_config.json.*merge_and_unload"),
    "ModelOpt": (write("hf_quant_config.json", b'{"quant_algo": "W4A8_AWQ"}'), "json has quant_algo='W4A8_AWQ'"),
    "weights elsewhere": (configure(transformers_weights="../model.safetensors"), "outside its folder"),
    "huge stop id": (configure(eos_token_id=[1, 2**31]), r"config.json has eos_token_id=\[1, 2147483648\]"),
    "bad tokenizer": (write("tokenizer.json", b"{}"), "tokenizer.json.*not a tokenizer"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_before_loading_starts(folder, damage, message):
    damage(folder)
    stages = []
    with pytest.raises(CheckpointError, match=message):
        load(folder, resident=0.5, progress=lambda *stage: stages.append(stage))
    assert not stages


@pytest.mark.parametrize("stage", ["Loading dense weights", "Loading experts"])
@pytest.mark.parametrize("how", ["renamed over", "copied over with its mtime", "removed"])
def test_a_shard_that_changes_during_load_is_an_error(folder, stage, how):
    path, other = folder / WEIGHTS, folder / "other"
    safetensors.numpy.save_file({name: -array for name, array in safetensors.numpy.load_file(path).items()}, other)
    shutil.copystat(path, other)
    change = {"renamed over": os.replace, "removed": lambda _, path: path.unlink()}.get(how, shutil.copy2)

    def progress(current, done, total):
        if (current, done) == (stage, 1):
            change(other, path)

    with pytest.raises(CheckpointError, match=f"{WEIGHTS} changed after the checkpoint was opened"):
        load(folder, resident=0.5, progress=progress)


def test_weights_are_not_read_under_an_earlier_config(folder):
    checkpoint = Checkpoint.open(folder)
    configure(residual_multiplier=0.1)(folder)
    with pytest.raises(CheckpointError, match=r"config\.json changed"):
        load(checkpoint, resident=0.5)


def test_a_wrong_path_is_named(folder):
    with pytest.raises(CheckpointError, match=r"absent.*neither a folder nor a Hub id"):
        Checkpoint.open(str(folder / "absent"))
    with pytest.raises(CheckpointError, match="is a file; give the folder"):
        Checkpoint.open(folder / WEIGHTS)


@pytest.mark.parametrize("model", ["https://huggingface.co/owner/name", "/absent/run-12:30", "~absent-user/model"])
def test_what_is_no_model_is_named_whole(model):
    with pytest.raises(CheckpointError, match=f"model={model!r} is neither a folder nor a Hub id"):
        Checkpoint.open(model)


def test_other_spellings_give_the_same_model(original, folder, monkeypatch):
    config = json.loads((folder / "config.json").read_text())
    config["n_routed_experts"] = config.pop("num_local_experts")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    del config["dtype"]
    text = json.dumps({"model_type": config["model_type"], "text_config": config}, indent=1)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    rewrite_tensors(
        folder,
        lambda tensors: (
            {name.replace("model.", "model.language_model."): array for name, array in tensors.items()}
            | {"mtp.layers.0.input_layernorm.weight": np.zeros(3, np.int8)}
        ),
    )
    monkeypatch.setenv("HOME", str(folder.parent))
    with load("~/my model", resident=0) as respelt, load(original, resident=0) as plain:
        assert respelt.plan.dtype == np.float32
        np.testing.assert_array_equal(respelt.logits([1, 2, 3]), plain.logits([1, 2, 3]))


@pytest.mark.parametrize("token", ["(", {"content": "("}])
def test_stop_ids_come_from_all_three_sources(folder, token):
    write_byte_tokenizer(folder)
    update_json(folder / "config.json", eos_token_id=2)
    update_json(folder / "generation_config.json", eos_token_id=[5, 3])
    update_json(folder / "tokenizer_config.json", eos_token=token)
    assert Checkpoint.open(folder).stop_ids == {2, 3, 5, 7}


def test_experts_are_views_of_the_file(original):
    experts = Checkpoint.open(original).tensors.experts("model.layers.2.block_sparse_moe", 7, 48, 20)
    assert all(isinstance(view, np.memmap) and not view.flags.writeable for view in experts[:3])
    np.testing.assert_array_equal(experts.down, safetensors.numpy.load_file(original / WEIGHTS)[LAST_DOWN])


def test_reading_leaves_no_page_mapped(tmp_path):
    array = (np.arange(2**22) % 251).astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"a": array}, tmp_path / WEIGHTS)
    shard = SafetensorsFile(tmp_path / WEIGHTS)
    np.testing.assert_array_equal(shard.read("a"), array)
    with open("/proc/self/smaps") as maps:
        mapping = maps.read().partition(str(shard.path))[2]
    assert mapping.partition("Rss:")[2].split()[0] == "0"


@settings(deadline=None)
@given(field=st.sampled_from(["dtype", "shape", "data_offsets"]), value=JSON_VALUES | st.lists(st.integers(-1, 9)))
def test_any_header_is_read_or_refused(tmp_path_factory, field, value):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.write_bytes(shard_bytes({"a": entry(0, 4) | {field: value}}, bytes(8)))
    try:
        assert SafetensorsFile(path).read("a").nbytes == 4
    except CheckpointError as error:
        assert path.name in str(error)
