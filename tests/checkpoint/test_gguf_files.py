"""Finding a GGUF, and refusing one that is damaged or that no family runs."""

import os
import shutil
import struct
import time
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ggufs

from jax_moe_offload import CheckpointError
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.gguf import locate
from jax_moe_offload.checkpoint.gguf.architectures import ARCHITECTURES
from jax_moe_offload.checkpoint.gguf.header import MAX_HEADER_BYTES, MAX_ITEMS
from jax_moe_offload.models import checkpoint_decoder

METADATA, TENSORS = ggufs.tiny_mixtral()
TOKENS = METADATA["tokenizer.ggml.tokens"]
NORM = "model.norm.weight", (32,)


def write(path, metadata=(), tensors=(), **options):
    return ggufs.write(path, METADATA | dict(metadata), TENSORS | dict(tensors), **options)


def read_all(path):
    """What `load` asks of a checkpoint."""
    checkpoint = Checkpoint.open(path)
    decoder = checkpoint_decoder(checkpoint)
    for weight in jax.tree.leaves(decoder.weights()):
        weight.check(checkpoint.tensors)
        weight.read(checkpoint.tensors, np.dtype(np.float32))
    for mlp in decoder.sparse_mlps:
        mlp.expert_tensors(checkpoint.tensors)
    if checkpoint.tokenizer:
        checkpoint.tokenizer.decode(checkpoint.tokenizer.encode("ab c<|end|>"))
    return checkpoint


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("gguf") / "whole.gguf")
    assert read_all(path).tokenizer.encode("abc<|end|>") == [6, TOKENS.index("c"), 7]
    return path


REPOSITORY = (
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q5_K_XL.gguf",
    "m.iq4_xs.gguf",
    "m-F16.gguf",
    "mmproj-F16.gguf",
    "mmproj-m-F32.gguf",
    "mtp-m-Q6_K.gguf",
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "Q2_K/model.gguf",
    "m-BF16-Q3_K_S.gguf",
    "base-Q8_0.gguf",
    "chat-Q8_0.gguf",
)


@pytest.fixture
def repository(tmp_path):
    for name in REPOSITORY:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_a_tag_picks_one_model(repository):
    for tag, *parts in [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q5_K_XL", "m-UD-Q5_K_XL.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("IQ4_XS", "m.iq4_xs.gguf"),
        ("F16", "m-F16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"),
        ("Q2_K", "Q2_K/model.gguf"),
        ("Q3_K_S", "m-BF16-Q3_K_S.gguf"),
        ("chat-Q8_0", "chat-Q8_0.gguf"),
        ("base-Q8_0.gguf", "base-Q8_0.gguf"),
    ]:
        assert locate(f"{repository}:{tag}", None).parts == tuple(parts)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "has 12 GGUFs; choose from BF16, Q2_K, base-Q8_0, chat-Q8_0, .*UD-Q5_K_XL"),
        (":Q8_0", "has 2 GGUFs for the tag 'Q8_0'; choose from base-Q8_0, chat-Q8_0, as in"),
        (":F32", "has no GGUF for the tag 'F32'; choose from BF16"),
        (":Q4_K", "has no GGUF for the tag 'Q4_K'"),
        ("/absent.gguf", "absent.gguf' is missing"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(repository, suffix, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(f"{repository}{suffix}")


def test_a_folder_gives_its_one_model_unless_it_has_safetensors(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=5)
    (tmp_path / "mmproj-F16.gguf").touch()
    (tmp_path / "config.json").write_text("{}")
    assert read_all(tmp_path).activations == "int8"
    (tmp_path / "model.safetensors").touch()
    assert Checkpoint.open(tmp_path).activations is None


def test_a_file_is_known_by_its_content_whatever_its_name(whole, tmp_path):
    assert read_all(shutil.copy(whole, tmp_path / "sha256-0123")).activations == "int8"


def test_a_revision_is_refused_for_a_file(whole):
    with pytest.raises(ValueError, match="revision='v2' is for a Hub id"):
        Checkpoint.open(whole, "v2")


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=5)
    write(tmp_path / "other.gguf", tensors={"output_norm.weight": None}, split_max_tensors=5)
    first, second, third, _, _, other_third = sorted(tmp_path.iterdir())
    with pytest.raises(CheckpointError, match="is part 1 of 3 by its header, but 1 of 1 by its name"):
        Checkpoint.open(shutil.copy(first, tmp_path / "renamed.gguf"))
    for replacement, message in (
        (second, "is part 2 of 3 by its header, but 3 of 3"),
        (other_third, "claims 12 tensors"),
    ):
        shutil.copy(replacement, third)
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(second)
    third.unlink()
    with pytest.raises(CheckpointError, match=r"00003-of-00003\.gguf is missing; a split GGUF needs all 3 parts"):
        Checkpoint.open(first)


SENTENCEPIECE = {"tokenizer.ggml.model": "llama"}
REFUSALS = {
    "architecture": ({"general.architecture": "jamba"}, {}, "architecture='jamba'.*deepseek2, deepseek4, gemma4"),
    "adapter": ({"general.type": "adapter"}, {}, "general.type='adapter'"),
    "dense model": ({"llama.expert_count": None}, {}, "llama model without experts"),
    "type": ({}, {"output.weight": ("TQ2_0", np.zeros((8, 66), np.uint8))}, "type TQ2_0, such as output.weight"),
    "RoPE": ({"llama.rope.scaling.type": "linear"}, {}, "rope.scaling.type='linear'"),
    "Llama 3's RoPE": ({}, {"rope_freqs.weight": np.ones(8, np.float32)}, "'rope_freqs.weight', which a mixtral"),
    "rotated weights": ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version=1"),
    "temperature": ({"llama.attention.temperature_scale": 0.1}, {}, "temperature_scale=0.1"),
    "unused bias": ({}, {"blk.0.attn_q.bias": np.ones(32, np.float32)}, "'blk.0.attn_q.bias', which a mixtral"),
    "scale of floats": ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "'blk.0.attn_q.scale', which a mixtral"),
    "extra layer": ({}, {"blk.1.attn_norm.weight": np.ones(32, np.float32)}, "'blk.1.attn_norm.weight'.*of 1 layers"),
    "no tensor": ({}, {"blk.0.attn_k.weight": None}, "no tensor blk.0.attn_k.weight"),
    "no key": ({"llama.embedding_length": None}, {}, "no llama.embedding_length"),
    "shape": ({"llama.feed_forward_length": 64}, {}, r"gate_exps.weight has shape \[2, 32, 32\].*\[2, 64, 32\]"),
    "alignment": ({"general.alignment": 24}, {}, "alignment=24 is not a power of two"),
    "tokenizer": ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model='t5'"),
    "pre-tokenizer": ({"tokenizer.ggml.pre": "bloom"}, {}, "pre='bloom'.*qwen2"),
    "too many tokens": ({"tokenizer.ggml.tokens": [*TOKENS, "z"]}, {}, "9 tokens for an embedding of 8 rows"),
    "too few types": ({"tokenizer.ggml.token_type": [1]}, {}, "a number for each of the 8 tokens"),
    "merge to nothing": ({"tokenizer.ggml.merges": ["ab ab"]}, {}, "merge 'ab ab' makes no token"),
    "merge of nothing": ({"tokenizer.ggml.merges": ["<| end|>"]}, {}, "merges do not fit its tokens"),
    "stop id": ({"tokenizer.ggml.eos_token_id": 8}, {}, "eos_token_id=8.*0 to 7"),
    "long added token": ({"tokenizer.ggml.tokens": [*TOKENS[:7], "x" * 2**19]}, {}, "the limit is 262,144"),
    "long piece": (SENTENCEPIECE | {"tokenizer.ggml.tokens": ["x" * 257, *TOKENS[1:]]}, {}, "256 characters each"),
}


@pytest.mark.parametrize(("metadata", "tensors", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_cannot_run_is_refused_by_name(tmp_path, metadata, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        read_all(write(tmp_path / "m.gguf", metadata, tensors))


def after(marker, skip, layout, *values):
    """Overwrites the field that is `skip` bytes after a name."""

    def change(data):
        struct.pack_into(f"<{layout}", data, data.index(marker) + len(marker) + skip, *values)

    return change


DAMAGE = {
    "old version": (after(b"GGUF", 0, "I", 1), "version 1 of GGUF"),
    "big-endian": (after(b"GGUF", 0, "I", 3 << 24), "is big-endian"),
    "tensor count": (after(b"GGUF", 4, "Q", 2**60), "tensors, and the limit is 65,536"),
    "key count": (after(b"GGUF", 12, "Q", 2**17), "keys, and the limit is 65,536"),
    "long key": (after(b"GGUF", 20, "Q", MAX_HEADER_BYTES), "the limit is 64MiB"),
    "long array": (after(b"ggml.tokens", 8, "Q", MAX_ITEMS + 1), "items of arrays, and the limit is 4,194,304"),
    "nested array": (after(b"ggml.tokens", 4, "I", 9), "a value of type 9"),
    "not UTF-8": (after(b"<|end", 0, "B", 255), "is not UTF-8"),
    "same name": (after(b"blk.0.attn_k", -1, "c", b"q"), "'blk.0.attn_q.weight' twice"),
    "dimensions": (after(b"output_norm.weight", 0, "I", 5), "a tensor of 5 dimensions"),
    "part of a block": (after(b"output_norm.weight", 12, "I", 12), "not whole blocks of Q4_K"),
    "unknown type": (after(b"output_norm.weight", 12, "I", 99), "type number 99"),
    "narrower type": (after(b"output_norm.weight", 12, "I", 1), "are 64 bytes apart"),
    "overlap": (after(b"output_norm.weight", 16, "Q", 32), "token_embd.weight and output_norm.weight overlap"),
    "unaligned": (after(b"output_norm.weight", 16, "Q", 1025), "not a multiple of 32"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(whole, tmp_path, damage, message):
    data, path = bytearray(whole.read_bytes()), tmp_path / "m.gguf"
    damage(data)
    path.write_bytes(data)
    os.truncate(path, 2**30)  # So that the file's size is not what stops the reader.
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(path)


def assert_read_or_refused_within_bounds(path):
    tracemalloc.start()
    started = time.thread_time()
    try:
        read_all(path)
    except CheckpointError:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**24 and time.thread_time() - started < 2


@settings(deadline=None)
@given(st.data())
def test_a_truncated_file_is_refused(whole, data):
    content, path = whole.read_bytes(), whole.with_name("cut.gguf")
    path.write_bytes(content[: data.draw(st.integers(0, 1500) | st.integers(0, len(content) - 1))])
    with pytest.raises(CheckpointError, match=r"cut\.gguf is damaged: it is truncated"):
        Checkpoint.open(path)


@settings(deadline=None, max_examples=300)
@given(st.data())
def test_any_bytes_in_a_header_are_read_or_refused(whole, data):
    content, path = bytearray(whole.read_bytes()), whole.with_name("bytes.gguf")
    header_bytes = len(content) - sum(tensor.nbytes for tensor in TENSORS.values())
    numbers = st.sampled_from([0, 1, 2**20, 2**31, 2**63, 2**64 - 1]).map(lambda number: number.to_bytes(8, "little"))
    patches = st.tuples(st.integers(0, header_bytes), st.binary(min_size=1, max_size=2) | numbers)
    for place, patch in data.draw(st.lists(patches, min_size=1, max_size=3)):
        content[place : place + len(patch)] = patch
    path.write_bytes(content)
    assert_read_or_refused_within_bounds(path)


SIZES = dict.fromkeys(
    (
        *("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count", "logit_scale"),
        *("attention.sliding_window", "attention.kv_lora_rank", "expert_gating_func", "full_attention_interval"),
        *("ssm.group_count", "ssm.time_step_rank", "ssm.inner_size", "ssm.state_size", "ssm.conv_kernel"),
    ),
    2,
) | {"attention.key_length": 16, "attention.value_length": 16}
OTHER_KEYS = (
    *("attention.head_count_kv", "attention.recurrent_layers", "attention.q_lora_rank", "nextn_predict_layers"),
    *("rope.dimension_count", "rope.freq_base", "rope.scaling.type", "expert_group_count", "expert_weights_norm"),
)
OTHER_GENERAL_KEYS = (
    *("general.alignment", "general.sampling.temp", "split.count", "split.no", "tokenizer.chat_template"),
    *("tokenizer.ggml.scores", "tokenizer.ggml.bos_token_id", "tokenizer.ggml.add_eos_token"),
)
SCALARS = (
    st.integers(-1, 40) | st.sampled_from([2**12, 2**24, 2**31 - 1]),
    st.floats(width=32),
    st.booleans(),
    st.sampled_from(["llama", "yarn", " ", "a b"]),
)
VALUES = st.one_of(st.none(), *SCALARS, *(st.lists(item, min_size=n, max_size=n) for item in SCALARS for n in (1, 8)))


@settings(deadline=None, max_examples=300)
@given(st.sampled_from(list(ARCHITECTURES)), st.data())
def test_any_metadata_is_read_or_refused(whole, architecture, data):
    metadata = {key.replace("llama.", f"{architecture}."): value for key, value in METADATA.items()}
    metadata |= {f"{architecture}.{key}": value for key, value in SIZES.items()}
    keys = [*metadata, *OTHER_GENERAL_KEYS, *(f"{architecture}.{key}" for key in OTHER_KEYS)]
    metadata |= data.draw(st.dictionaries(st.sampled_from(keys), VALUES, min_size=1, max_size=2))
    metadata["general.architecture"] = architecture
    assert_read_or_refused_within_bounds(ggufs.write(whole.with_name("values.gguf"), metadata, TENSORS))


@pytest.mark.parametrize("how", ["renamed over", "copied over with its mtime", "removed"])
def test_a_file_that_changes_after_it_is_opened_is_an_error(tmp_path, how):
    path = write(tmp_path / "m.gguf")
    other = write(tmp_path / "other.gguf", tensors={name: -tensor for name, tensor in TENSORS.items()})
    shutil.copystat(path, other)
    source = Checkpoint.open(path).tensors
    source.check_unchanged()
    time.sleep(0.02)  # past the tick of the file system's clock
    {"renamed over": os.replace, "removed": lambda _, path: path.unlink()}.get(how, shutil.copy2)(other, path)
    for use in (source.check_unchanged, lambda: source.read(*NORM)):
        with pytest.raises(CheckpointError, match=r"m\.gguf changed after the checkpoint was opened"):
            use()


SIDECARS = (
    *(f"{kind}-m-Q8_0.gguf" for kind in ("eagle3", "dflash", "DSpark", "mtp")),
    *("m-eagle3-Q8_0.gguf", "m.DFlash.Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf", "drafts/small-Q8_0.gguf"),
    *("m-imatrix.gguf", "m.imatrix.gguf", "m-BF16-imatrix.gguf", "imatrix_m.gguf"),
)


@pytest.mark.parametrize("sidecar", SIDECARS)
def test_a_draft_or_an_importance_matrix_is_neither_chosen_nor_advised(sidecar, tmp_path):
    (tmp_path / sidecar).parent.mkdir(exist_ok=True)
    (tmp_path / sidecar).touch()
    (tmp_path / "m-MXFP4.gguf").touch()
    assert locate(tmp_path, None).parts == ("m-MXFP4.gguf",)
    with pytest.raises(CheckpointError, match="no GGUF for the tag 'Q8_0'; choose from MXFP4, as in"):
        locate(f"{tmp_path}:Q8_0", None)


def test_a_model_may_be_named_after_its_draft_or_its_importance_matrix(tmp_path):
    (tmp_path / "m-MTP-Q8_0.gguf").touch()
    assert locate(f"{tmp_path}:Q8_0", None).parts == ("m-MTP-Q8_0.gguf",)
    (tmp_path / "m-IQ4_XS-imatrix.gguf").touch()
    assert locate(f"{tmp_path}:IQ4_XS", None).parts == ("m-IQ4_XS-imatrix.gguf",)
    assert locate(f"{tmp_path}:m-MTP-Q8_0", None).parts == ("m-MTP-Q8_0.gguf",)


def test_a_draft_that_is_given_by_its_path_is_refused_as_one(tmp_path):
    tensors = {name.replace("blk.0", "blk.1"): tensor for name, tensor in TENSORS.items()}
    path = ggufs.write(
        tmp_path / "m.gguf", METADATA | {"llama.block_count": 2, "llama.nextn_predict_layers": 1}, tensors
    )
    with pytest.raises(CheckpointError, match="is a draft for multi-token prediction"):
        Checkpoint.open(path)
