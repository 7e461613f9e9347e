"""GGUFs whose metadata is wrong or incomplete in ways that published files are."""

import pytest
from support import ggufs

from jax_moe_offload.checkpoint import Checkpoint

METADATA, TENSORS = ggufs.tiny_mixtral()
LETTERS = METADATA["tokenizer.ggml.tokens"][:7]
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def opened(tmp_path, metadata, architecture="llama"):
    usual = {key.replace("llama.", f"{architecture}."): value for key, value in METADATA.items()}
    tensors = {"token_embd.weight": TENSORS["token_embd.weight"].repeat(2, axis=0)}
    metadata = usual | {"general.architecture": architecture} | metadata
    return Checkpoint.open(ggufs.write(tmp_path / "m.gguf", metadata, tensors))


def with_tokens(tmp_path, types, template=None, **keys):
    """The first of `types` has id 8."""
    keys |= {"tokens": [*LETTERS, "<|endoftext|>", *types], "token_type": [NORMAL] * 7 + [CONTROL, *types.values()]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return opened(tmp_path, metadata | {"tokenizer.chat_template": template})


@pytest.mark.parametrize("stored_type", [NORMAL, USER_DEFINED, UNUSED])
@pytest.mark.parametrize(
    ("end", "keys"),
    [("<|im_end|>", {}), ("<turn|>", {"model": "gemma4"}), ("[e~[", {}), ("<|user|>", {"template": "[gMASK]<sop>"})],
)
def test_an_end_of_turn_is_one_token_and_a_stop_whatever_its_type(tmp_path, end, keys, stored_type):
    checkpoint = with_tokens(tmp_path, {end: stored_type}, **keys)
    assert checkpoint.tokenizer.encode(f"ab{end}") == [6, 8]
    assert checkpoint.tokenizer.decode([6, 8]) == "ab"
    assert checkpoint.stop_ids == {7, 8}


def test_the_markers_of_the_template_and_the_metadata_are_tokens_whatever_their_types(tmp_path):
    types = dict.fromkeys(("<|turn>", "<bos>", "<done>", "<think>", "<code>", "<|unused|>"), NORMAL)
    template = "{{ bos_token }}<|turn>Use <code> tags.<think>"
    checkpoint = with_tokens(tmp_path, types, template, bos_token_id=9, eot_token_id=10)
    assert checkpoint.tokenizer.added_tokens().keys() == {"<|endoftext|>", "<|turn>", "<bos>", "<done>", "<think>"}
    assert checkpoint.tokenizer.special_ids == {7, 8, 9, 10}
    assert checkpoint.stop_ids == {7, 10}


@pytest.mark.parametrize("kind", ["gpt2", "gemma4"])
def test_a_closing_html_tag_is_no_stop_unless_the_template_ends_turns_with_it(tmp_path, kind):
    checkpoint = with_tokens(tmp_path, {"</s>": NORMAL}, model=kind)
    assert checkpoint.stop_ids == {7} and "</s>" not in checkpoint.tokenizer.added_tokens()
    assert with_tokens(tmp_path, {"</s>": NORMAL}, "{{ messages }}</s>", model=kind).stop_ids == {7, 8}


SIGMOID, SOFTMAX = 2, 1
# The name, the scoring, the experts, those for a token, their scale, any groups in the file, and the groups to use.
DEEPSEEKS = {
    "V3 by its sizes": ("Snapshot", SIGMOID, 256, 8, 2.5, None, (8, 4)),
    "a pruned R1 by its name": ("DeepSeek R1 0528 pruned", SIGMOID, 192, 8, 2.5, None, (8, 4)),
    "V2 by its sizes": ("Snapshot", SOFTMAX, 160, 6, 16.0, None, (8, 3)),
    "a pruned V2 by its name": ("DeepSeek-Coder-V2-Instruct", SOFTMAX, 80, 6, 16.0, None, (8, 3)),
    "V2-Lite": ("DeepSeek-V2-Lite-Chat", SOFTMAX, 64, 6, 1.0, None, (1, 1)),
    "Kimi": ("Kimi K2 Instruct", SIGMOID, 384, 8, 2.827, None, (1, 1)),
    "a file that has the keys": ("DeepSeek V3", SIGMOID, 256, 8, 2.5, (1, 1), (1, 1)),
}


@pytest.mark.parametrize("case", DEEPSEEKS)
def test_a_deepseek_without_its_groups_gets_those_of_the_published_model(tmp_path, case):
    name, scoring, experts, used, scale, stated, expected = DEEPSEEKS[case]
    keys = {"expert_gating_func": scoring, "expert_count": experts, "expert_used_count": used}
    keys |= {"expert_weights_scale": scale, "expert_feed_forward_length": 8, "expert_shared_count": 0}
    keys |= {
        "rope.dimension_count": 4,
        **{f"attention.{key}": 8 for key in ("kv_lora_rank", "key_length", "value_length")},
    }
    keys |= dict(zip(("expert_group_count", "expert_group_used_count"), stated or (), strict=False))
    metadata = {f"deepseek2.{key}": value for key, value in keys.items()} | {"general.name": name}
    config = opened(tmp_path, metadata, "deepseek2").config
    assert (config.integer("n_group"), config.integer("topk_group")) == expected
    if scoring == SOFTMAX:
        assert (config.text("topk_method") == "greedy") == (expected == (1, 1))


@pytest.mark.parametrize(
    ("architecture", "key", "setting", "value"),
    [("llama", "sliding_window", "sliding_window", 9), ("olmoe", "clamp_kqv", "clip_qkv", 1.5)],
)
def test_a_window_or_a_clip_is_off_as_published_unless_the_file_has_one(tmp_path, architecture, key, setting, value):
    assert not opened(tmp_path, {}, architecture).config.value(setting)
    assert opened(tmp_path, {f"{architecture}.attention.{key}": value}, architecture).config.value(setting) == value
