"""Conversations, on a model whose state cannot be rewound."""

import concurrent.futures
import shutil

import numpy as np
import pytest
from support.checkpoints import small_model, update_json, write_byte_tokenizer
from support.prefixes import settle

from jax_moe_offload import CheckpointError, load
from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.conversation.sampling_defaults import sampling_defaults
from jax_moe_offload.engine.engine import Engine
from jax_moe_offload.engine.sampling import Sampling

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}<assistant>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    small_model("qwen3_5_moe").save_pretrained(folder)
    write_byte_tokenizer(folder)
    update_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    with load(folder, resident=0.5, max_context=512) as llm:
        yield llm


@pytest.fixture
def llm(loaded):
    settle(loaded)
    loaded._engine._worker.loop = None  # The next request finds an empty cache.
    return loaded


def from_scratch(llm, prompt, count):
    llm.reuse_prefixes = False
    try:
        return llm.generate(prompt, count).token_ids
    finally:
        llm.reuse_prefixes = True


@pytest.mark.parametrize("ending", ["stop", "max_new_tokens"])
def test_a_turn_continues_the_cache_and_equals_reading_everything_again(llm, monkeypatch, ending):
    encode, greeting = llm.tokenizer.encode, "Hi" * 22
    opening = encode(f"<user>{greeting};<assistant>")
    whole = from_scratch(llm, opening, 12)
    last = next(i for i in range(2, 8) if whole[i] not in whole[:i]) if ending == "stop" else 11
    if ending == "stop":
        monkeypatch.setattr(llm, "stop_ids", frozenset([whole[last]]))

    chat = llm.chat()
    first = chat.send(greeting, 12)
    assert (first.token_ids, first.finish_reason, first.cached_tokens) == (whole[: last + 1], ending, 0)
    settle(llm)
    before = llm.pool.stats()
    second = chat.send("Und?", 12)
    used = llm.pool.stats() - before

    history = opening + whole[: last + (ending != "stop")] + encode(";<user>Und?;<assistant>")
    assert second.prompt_tokens == len(history) and second.cached_tokens == 64 > len(
        opening
    )  # The answer filled the page.
    assert second.token_ids == from_scratch(llm, history, 12)
    routed = len(history) - second.cached_tokens + len(second.token_ids) - 1
    assert used.usage[0].sum() == routed * llm._decoder.sparse_mlps[0].routing.top_k
    assert [message["content"] for message in chat.messages] == [greeting, first.text, "Und?", second.text]


def cached_in_turn(llm, chat, text):
    rendered = "".join(f"<{m['role']}>{m['content']};" for m in chat.messages) + f"<user>{text};<assistant>"
    answer = chat.send(text, 6)
    assert answer.token_ids == from_scratch(llm, rendered, 6)
    return answer.cached_tokens


def test_an_unfinished_answer_is_kept_as_far_as_it_was_read(llm):
    chat = llm.chat("Be brief. " * 5)
    stream = chat.stream("Hi", 400)
    shown = next(stream) + next(stream)
    assert chat.messages[-1] == {"role": "assistant", "content": shown}
    assert cached_in_turn(llm, chat, "Go on") == 64
    assert (list(stream), stream.result().finish_reason) == ([], "cancelled")


def test_regenerated_and_edited_turns_and_new_chats_read_only_what_is_new(llm):
    chat = llm.chat("Rules. " * 20)  # It fills two pages, and the question a third.
    assert cached_in_turn(llm, chat, "Hi" * 20) == 0
    for _ in range(2):
        del chat.messages[-2:]
        assert cached_in_turn(llm, chat, "Hi" * 20) == 192
    chat.messages[1]["content"] = "Ho" * 20
    assert cached_in_turn(llm, chat, "Go on") == 128
    assert cached_in_turn(llm, llm.chat("Rules. " * 20), "Another") == 128


def test_a_template_that_drops_old_reasoning_rereads_only_the_last_answer(llm, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    update_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE + "<think></think>")
    monkeypatch.setattr(llm, "tokenizer", Tokenizer(tmp_path / "tokenizer.json"))  # A second load would compile again.
    monkeypatch.setattr(llm, "_prompter", None)
    chat = llm.chat()
    first, second = chat.send("A question of some length?" * 4, 4), chat.send("Go on", 4)
    assert first.prompt_tokens - len("<think></think>") < 128 < first.prompt_tokens and second.cached_tokens == 64


def test_chats_on_several_threads_get_their_own_answers(llm):
    def talk(name):
        chat = llm.chat()
        return [chat.send(text, 8).token_ids for text in (f"{name} here. " * 7, "Go on")]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(talk, "ABCD")) == list(map(talk, "ABCD"))


def test_another_call_between_turns_changes_nothing(llm):
    undisturbed, disturbed = llm.chat(), llm.chat()
    expected = [undisturbed.send(text, 6).token_ids for text in ("Hi" * 30, "Go on")]
    first = disturbed.send("Hi" * 30, 6)
    llm.logits(np.arange(9))
    assert [first.token_ids, disturbed.send("Go on", 6).token_ids] == expected


def test_a_refused_turn_leaves_the_conversation_as_it_was(llm):
    chat = llm.chat()
    chat.send("Hi" * 30, 6)
    with pytest.raises(ValueError, match="max_context is 512"):
        chat.send("word " * 120)
    with pytest.raises(TypeError, match="give a string"):
        chat.send(["Hi"])
    assert len(chat.messages) == 2
    assert chat.send("Go on", 6).cached_tokens > 0


@pytest.mark.parametrize(
    ("answers", "text", "kept"),
    [
        ([50] * 5, "?", 5),  # It fits.
        ([50] * 6, "?", 3),  # Half of the context is freed.
        ([50, 50, 300], "?", 1),  # The latest turn stays, though it has more than half.
        ([50, 50, 300], "?" * 100, 0),
        ([50] * 6, "?" * 512, 6),  # No cut would help.
    ],
)
def test_making_room_removes_the_oldest_turns(llm, answers, text, kept):
    chat = llm.chat("Be brief")
    for index, length in enumerate(answers):
        chat.messages += [{"role": "user", "content": str(index)}, {"role": "assistant", "content": "a" * length}]
    system, *turns = chat.messages
    removed = chat.make_room(text, 100)
    assert (removed, chat.messages) == (turns[: len(turns) - 2 * kept], [system, *turns[len(turns) - 2 * kept :]])


def test_sampling_follows_the_checkpoint_unless_told_otherwise(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    update_json(tmp_path / "generation_config.json", do_sample=True, temperature=0.7, top_p=0.8)
    with load(tmp_path, max_context=512) as llm:
        assert llm.chat().sampling == Sampling(0.7, 50, 0.8)
        assert llm.chat(top_k=3, seed=1).sampling == Sampling(0.7, 3, 0.8, 1)
    update_json(tmp_path / "generation_config.json", do_sample=False, top_k=0)
    assert sampling_defaults(Folder(tmp_path)) == Sampling(0.0, None, 0.8)
    update_json(tmp_path / "generation_config.json", do_sample=True, top_k=-1)
    assert sampling_defaults(Folder(tmp_path)) == Sampling(0.7, None, 0.8)
    update_json(tmp_path / "generation_config.json", do_sample="false")
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*do_sample='false'"):
        sampling_defaults(Folder(tmp_path))
    update_json(tmp_path / "generation_config.json", do_sample=False, top_p=7)
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*top_p=7"):
        sampling_defaults(Folder(tmp_path))


@pytest.mark.parametrize(
    ("config", "temperatures"),
    [
        ({}, (0, 0.8)),
        ({"temperature": 0.6}, (0, 0.6)),
        ({"do_sample": False, "temperature": 0.6}, (0, 0)),
        ({"do_sample": True}, (1, 1)),
    ],
)
def test_only_an_interactive_default_samples_where_the_checkpoint_does_not_say(tmp_path, config, temperatures):
    others = dict(min_p=0.1, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25)
    update_json(tmp_path / "generation_config.json", **config, **others)
    found = [sampling_defaults(Folder(tmp_path), interactive) for interactive in (False, True)]
    assert found == [Sampling(temperature, 50, **others) for temperature in temperatures]


def test_an_answer_may_fill_the_context_and_the_template_may_be_the_users(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "prepare", lambda *_: None)  # Nothing runs, so nothing need compile.
    (own := tmp_path / "own.jinja").write_text("{{ 'x' * 500 }}")
    with load(folder, max_context=2048, chat_template=own) as llm:
        question = [{"role": "user", "content": "Hi"}]
        assert llm.count_tokens(question) == 500
        for stream in (llm.respond_stream(question), llm.chat().stream("Hi")):
            assert stream._sequence.request.positions == 2048
    with pytest.raises(ValueError, match=r"chat_template=.* is not a file"):
        load(folder, chat_template="{{ messages }}")


def test_a_huge_prompt_is_refused_before_it_is_tokenized_whole(llm, monkeypatch):
    encode, lengths = llm.tokenizer.encode, []
    monkeypatch.setattr(llm.tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how))
    for ask in (llm.generate, llm.chat().send):
        with pytest.raises(ValueError, match=r"about 99\d{4} tokens, and max_context is 512"):
            ask("word " * 200_000)
        with pytest.raises(ValueError, match="characters, and the limit is 1,048,576"):
            ask("word " * 2_000_000)
    assert sum(lengths) < 200_000
