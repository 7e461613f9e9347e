"""However a folder was saved or edited, it gives the logits and the stop ids that transformers reads from it."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from support.checkpoints import (
    PLAIN,
    SMALL_CONFIGS,
    VOCABULARY,
    reference_logits,
    relative_error,
    small_model,
    update_json,
)

from jax_moe_offload import load
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.folder import INDEX
from jax_moe_offload.checkpoint.tensors import EMBEDDING, HEAD
from jax_moe_offload.models import checkpoint_decoder

PROMPT = [5, 17, 200, 31, 9, 77, 140, 3]
WEIGHTS = "model.safetensors"
MTP = "mtp.layers.0.norm.weight"
YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture(scope="module")
def model():
    return small_model("mixtral", num_hidden_layers=1, head_dim=8)


def rewrite(path, change):
    safetensors.torch.save_file(change(safetensors.torch.load_file(path)), path, {"format": "pt"})


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def edited(change=dict, **config):
    def save(model, folder):
        model.save_pretrained(folder)
        rewrite(folder / WEIGHTS, change)
        update_json(folder / "config.json", **config)

    return save


def sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="60KB")
    return json.loads((folder / INDEX).read_text())["weight_map"]


def reindexed(change):
    return lambda model, folder: update_json(folder / INDEX, weight_map=change(sharded(model, folder)))


def whole_after_sharded(model, folder):
    sharded(model, folder)
    model.save_pretrained(folder)
    assert (folder / INDEX).exists()


def whole_beside_shards(model, folder):
    edited(lambda tensors: {name: -tensor for name, tensor in tensors.items()})(model, folder / "other")
    sharded(model, folder)
    (folder / "other" / WEIGHTS).rename(folder / WEIGHTS)


def in_two_shards(model, folder):
    last = max(sharded(model, folder).values())
    rewrite(folder / last, lambda tensors: tensors | {HEAD: -model.lm_head.weight.data})


def named_in_config(model, folder):
    edited(transformers_weights="tuned.safetensors")(model, folder)
    (folder / WEIGHTS).rename(folder / "tuned.safetensors")


def bare(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in without(HEAD)(tensors).items()}


WAYS = {
    "tied, with its own head": edited(tie_word_embeddings=True),
    "tied, with a copy": edited(lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()}, tie_word_embeddings=True),
    "tied, under the head's name": edited(without(EMBEDDING), tie_word_embeddings=True),
    "tied, from the base model": edited(bare, tie_word_embeddings=True),
    "whole, after a sharded save": whole_after_sharded,
    "whole, beside shards": whole_beside_shards,
    "an index with stripped tensors": reindexed(lambda files: files | {MTP: files[HEAD]}),
    "an index with the wrong files": reindexed(lambda files: dict(zip(files, reversed(files.values()), strict=True))),
    "a tensor in two shards": in_two_shards,
    "a file named in the config": named_in_config,
    "rope_theta twice": edited(rope_theta=9.0),
    "rope_scaling over rope_parameters": edited(rope_parameters=YARN | {"beta_slow": 8.0}, rope_scaling=YARN),
    "the original length twice": edited(rope_parameters=YARN, original_max_position_embeddings=16),
}


def assert_same_logits(folder, kind=transformers.AutoModelForCausalLM):
    reference = kind.from_pretrained(folder, **PLAIN)
    with load(folder, resident=0, max_context=16) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4
    tied = reference.lm_head.weight is reference.get_input_embeddings().weight
    assert checkpoint_decoder(Checkpoint.open(folder)).tied == tied
    return reference


@pytest.mark.parametrize("save", WAYS.values(), ids=WAYS)
def test_a_folder_gives_the_logits_of_transformers(model, tmp_path, save):
    save(model, tmp_path)
    assert_same_logits(tmp_path)


def test_a_deleted_shard_of_unused_tensors_is_not_missed(model, tmp_path):
    reindexed(lambda files: files | {MTP: "mtp.safetensors"})(model, tmp_path)
    with load(tmp_path, resident=0, max_context=16) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(model, PROMPT)) < 1e-4


def test_a_multimodal_config_is_resolved_as_in_transformers(tmp_path):
    text = SMALL_CONFIGS["qwen3_5_moe"] | dict(
        vocab_size=VOCABULARY, num_hidden_layers=1, layer_types=["full_attention"]
    )
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=48, patch_size=2)
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    kind = transformers.Qwen3_5MoeForConditionalGeneration
    torch.manual_seed(0)
    kind(config).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    rewrite(tmp_path / WEIGHTS, without(HEAD))
    nested = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del nested["hidden_act"]
    nested |= dict(eos_token_id=4, tie_word_embeddings=False, dtype="bfloat16")
    outer = dict(eos_token_id=[3], tie_word_embeddings=True, dtype="float32", hidden_act="gelu", rms_norm_eps=0.9)
    update_json(tmp_path / "config.json", text_config=nested, **outer)
    assert assert_same_logits(tmp_path, kind).generation_config.eos_token_id == [3]
    assert Checkpoint.open(tmp_path).stop_ids == {3, 4}
