"""Conversations, on a model whose state cannot be rewound."""

import json
import shutil

import numpy as np
import pytest
import transformers
from checkpoints import small_model, update_json, write_byte_tokenizer
from jax_moe_offload.generation.sampling import Sampling

from jax_moe_offload import CheckpointError, load
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.generation.template import ChatTemplate, sampling_defaults

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}<assistant>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    small_model("qwen3_5_moe").save_pretrained(folder)
    write_byte_tokenizer(folder)
    update_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder, resident=0.5, max_context=256) as llm:
        yield llm


def template(folder, source, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **config}))
    return ChatTemplate(Folder(folder))


@pytest.mark.parametrize("ending", ["stop", "max_new_tokens"])
def test_a_turn_continues_the_cache_and_equals_reading_everything_again(llm, monkeypatch, ending):
    encode = llm.tokenizer.encode
    opening = encode("<user>Hi;<assistant>")
    whole = llm.generate(opening, 12).token_ids
    last = next(i for i in range(2, 8) if whole[i] not in whole[:i]) if ending == "stop" else 11
    if ending == "stop":
        monkeypatch.setattr(llm, "stop_ids", frozenset([whole[last]]))

    chat = llm.chat()
    first = chat.send("Hi", 12)
    assert (first.token_ids, first.finish_reason, first.cached_tokens) == (whole[: last + 1], ending, 0)
    before = llm.pool.stats()
    second = chat.send("Und?", 12)
    used = llm.pool.stats() - before

    history = opening + whole[: last + (ending != "stop")] + encode(";<user>Und?;<assistant>")
    assert (second.prompt_tokens, second.cached_tokens) == (len(history), len(opening) + last)
    assert second.token_ids == llm.generate(history, 12).token_ids
    routed = len(history) - second.cached_tokens + len(second.token_ids) - 1
    assert used.usage[0].sum() == routed * llm._decoder.sparse_mlps[0].routing.top_k
    assert [message["content"] for message in chat.messages] == ["Hi", first.text, "Und?", second.text]


def expect_from_scratch(llm, chat, text):
    rendered = "".join(f"<{m['role']}>{m['content']};" for m in chat.messages) + f"<user>{text};<assistant>"
    answer = chat.send(text, 6)
    assert answer.cached_tokens == 0
    assert answer.token_ids == llm.generate(rendered, 6).token_ids


def test_an_unfinished_answer_is_kept_as_far_as_it_was_read(llm):
    chat = llm.chat("Be brief")
    stream = chat.stream("Hi", 40)
    shown = next(stream) + next(stream)
    assert chat.messages[-1] == {"role": "assistant", "content": shown}
    expect_from_scratch(llm, chat, "Go on")


def test_an_edited_history_is_read_again(llm):
    chat = llm.chat()
    chat.send("Hi", 6)
    chat.messages[0]["content"] = "Ho"
    expect_from_scratch(llm, chat, "Go on")


def test_another_call_between_turns_changes_nothing(llm):
    undisturbed, disturbed = llm.chat(), llm.chat()
    expected = [undisturbed.send(text, 6).token_ids for text in ("Hi", "Go on")]
    first = disturbed.send("Hi", 6)
    llm.logits(np.arange(9))
    assert [first.token_ids, disturbed.send("Go on", 6).token_ids] == expected


def test_a_refused_turn_leaves_the_conversation_as_it_was(llm):
    chat = llm.chat()
    chat.send("Hi", 6)
    with pytest.raises(ValueError, match="max_context is 256"):
        chat.send("word " * 60)
    with pytest.raises(TypeError, match="give a string"):
        chat.send(["Hi"])
    assert len(chat.messages) == 2
    assert chat.send("Go on", 6).cached_tokens > 0


def test_sampling_follows_the_checkpoint_unless_told_otherwise(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    update_json(tmp_path / "generation_config.json", do_sample=True, temperature=0.7, top_p=0.8)
    with load(tmp_path) as llm:
        assert llm.chat().sampling == Sampling(0.7, 50, 0.8)
        assert llm.chat(top_k=3, seed=1).sampling == Sampling(0.7, 3, 0.8, 1)
    update_json(tmp_path / "generation_config.json", do_sample=False, top_k=0)
    assert sampling_defaults(Folder(tmp_path)) == Sampling(0.0, None, 0.8)
    update_json(tmp_path / "generation_config.json", top_p=7)
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*top_p=7"):
        sampling_defaults(Folder(tmp_path))


def test_a_template_renders_as_in_transformers(tmp_path):
    source = """{{ bos_token }}{{ strftime_now("%Y") }}
    {% for message in messages %}
        {% if message.role == "system" and not verbose %}{% continue %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
    {% endfor %}
    {% if add_generation_prompt and tools is none %}go{% endif %}"""
    write_byte_tokenizer(tmp_path)
    ours = template(tmp_path, source, bos_token="<s>", eos_token={"content": "</s>"})
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "<é> & 世界"}]
    for variables in ({}, {"verbose": True}):
        expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
        assert ours.render(messages, variables) == expected


def test_a_template_is_found_in_each_of_its_places(tmp_path):
    with pytest.raises(CheckpointError, match="no chat template"):
        ChatTemplate(Folder(tmp_path))
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    assert template(tmp_path, named).render([], {}) == "named"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert template(tmp_path, "config").render([], {}) == "file"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception.__globals__['json'] }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'tokenizer_config.json' %}", "failed"),
        ("{% for %}", "not a Jinja template"),
        ("{{ raise_exception('roles must alternate') }}", "refuses this conversation: roles must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_by_name(tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        template(tmp_path, source).render([{"role": "user", "content": "Hi"}], {})
