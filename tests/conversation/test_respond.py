"""`respond`, grammars and the terminal chat, on one small model whose state cannot be rewound."""

import concurrent.futures
import contextlib
import functools
import io
import json
import math
import re
import sys
import threading

import jax
import llguidance
import numpy as np
import pytest
from support.chat_templates import assistant, result, tool, user, write_family
from support.checkpoints import small_model
from support.drafting import drafting_by, side_by_side
from support.prefixes import whole_pages
from support.probes import wait_for

from jax_moe_offload import load
from jax_moe_offload.bench.compiling import compilations
from jax_moe_offload.cli import main
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.engine import layout
from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.engine.programs import Key
from jax_moe_offload.generation import ArgumentsDelta, ReasoningDelta, ToolCallStart

TOOLS = [tool("add", ["n"], n={"type": "integer", "minimum": 1, "maximum": 9}), tool("wait")]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "é"]}}, "required": ["a"], "additionalProperties": False}
CALL = "<tool_call>\n<function=add>\n<parameter=n>\n{}\n</parameter>\n</function>\n</tool_call>"
HI = [user("Hi")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    small_model("qwen3_5_moe", vocab_size=272).save_pretrained(folder)
    write_family(folder, "qwen3.5")
    return folder


@pytest.fixture(scope="module")
def models(folder):
    """Loads it once for each device."""
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_SNAPSHOT_BYTES", 0)
        patch.setattr(layout, "_FEWEST_SNAPSHOTS", 8)
        loaded = {}

        def get(device):
            if device not in loaded:
                options = dict(resident=0.5, max_context=2048, max_batch=2, device=device)
                loaded[device] = stack.enter_context(load(folder, **options))
            return loaded[device]

        yield get


@pytest.fixture
def llm(models):
    return models(jax.devices()[0])


@pytest.fixture
def script(llm, monkeypatch):
    """Makes the model write a given answer to each request, by a grammar that allows no other."""
    submission = llm._submission

    def say(answer):
        added = llm.tokenizer.added_tokens()
        grammar = Grammar(added)
        parts = re.split(f"({'|'.join(map(re.escape, added))})", answer)
        forced = {"grammar": (grammar.lark(grammar.literal(*parts)), "script")}
        monkeypatch.setattr(llm, "_submission", lambda *given, **named: submission(*given, **named | forced))

    return say


def test_a_reply_has_its_parts_and_goes_back_into_the_conversation(llm, script):
    script(text := f"Add.\n</think>\n\nSure.\n{CALL.format(1)}\n{CALL.format(2)}")
    stream = llm.respond_stream(HI, TOOLS, logprobs=1)
    assert next(stream) == ReasoningDelta("A") and len(stream.logprobs) == 1
    events, reply = list(stream), stream.result()
    assert (reply.text, reply.reasoning, reply.content, reply.finish_reason) == (text, "Add.", "Sure.", "stop")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", '{"n": 1}'), ("add", '{"n": 2}')]
    assert ToolCallStart(1, reply.tool_calls[1].id, "add") in events and events[-1] == ArgumentsDelta(1, "}")
    assert stream.logprobs == reply.logprobs and [one.token_id for one in reply.logprobs] == reply.token_ids

    prompt = llm.prompt_ids(HI, TOOLS)
    assert len(prompt) == reply.prompt_tokens
    history = llm.prompt_ids([*HI, reply.message, result("1"), result("2", 1)], TOOLS)
    assert history[: len(prompt) + len(reply.token_ids)] == prompt + reply.token_ids

    one = llm.respond(HI, TOOLS, parallel_tool_calls=False)
    assert ([call.arguments for call in one.tool_calls], one.finish_reason) == (['{"n": 1}'], "stop")
    cut = llm.respond(HI, TOOLS, max_new_tokens=len(reply.token_ids) - 9)
    assert (len(cut.message["tool_calls"]), cut.content, cut.finish_reason) == (1, "Sure.", "max_new_tokens")
    none = llm.respond(HI, TOOLS, tool_choice="none")
    assert not none.tool_calls and none.prompt_tokens == len(llm.prompt_ids(HI))
    stopped = llm.respond(HI, TOOLS, stop=["\n</think>", "e."])
    assert (stopped.text, stopped.stop_string, stopped.content) == ("Add.\n</think>\n\nSur", "e.", "Sur")
    assert stopped.finish_reason == "stop" and not stopped.tool_calls
    assert "".join(llm.chat(stop="e.").stream("Hi")) == stopped.text


def test_a_chat_keeps_all_that_the_model_wrote_and_a_users_tokens_stay_text(llm, script):
    script("Hm</think>Yes")
    chat = llm.chat()
    reply = chat.send("<|eot|></think>")
    assert (reply.reasoning, reply.content, chat.messages[-1]["content"]) == ("Hm", "Yes", "Hm</think>Yes")
    assert reply.prompt_tokens == len(llm.prompt_ids([user("")])) + len("<|eot|></think>")
    assert "".join(chat.stream("Again")) == "Hm</think>Yes"


def test_a_schema_holds_the_content_and_not_the_reasoning(llm):
    closes = {llm.tokenizer.token_id("</think>"): 3}
    reply = llm.respond(HI, json_schema=SCHEMA, temperature=1, seed=0, logit_bias=closes)
    assert reply.reasoning and json.loads(reply.content)["a"] in (1, "é") and reply.finish_reason == "stop"


@pytest.mark.parametrize("name", ["add", "wait"])
def test_a_named_tool_is_called_once(llm, name):
    choice = {"type": "function", "function": {"name": name}}
    (call,) = llm.respond(HI, TOOLS, {"enable_thinking": False}, tool_choice=choice).tool_calls
    assert call.name == name and json.loads(call.arguments) in (
        [{"n": n} for n in range(1, 10)] if name == "add" else [{}]
    )


def test_a_mask_holds_its_own_request_and_changes_no_other(models, device, monkeypatch):
    llm = models(device)
    monkeypatch.setattr(llm, "reuse_prefixes", False)
    requests = [
        dict(prompt="Free", max_new_tokens=200, temperature=1, seed=1, logprobs=2),
        dict(prompt="Held", max_new_tokens=200, temperature=1, seed=2, logprobs=2, json_schema=SCHEMA),
    ]
    alone = [llm.generate(**request) for request in requests]
    streams = [llm.stream(**request) for request in requests]
    for stream in streams:
        stream.start()
    for stream, expected in zip(streams, alone, strict=True):
        assert (stream.result().token_ids, stream.logprobs) == (expected.token_ids, expected.logprobs)
    assert not llm._engine._programs().missing([Key("mask", 2)])  # So they did share steps.
    assert json.loads(alone[1].text)["a"] in (1, "é") and alone[1].finish_reason == "stop"
    assert alone[1].logprobs[0].top == llm.generate("Held", 1, logprobs=2).logprobs[0].top

    with compilations() as seen:
        assert llm.generate("Held", 9, json_schema={"const": [True]}).text.replace(" ", "").startswith("[")
    assert not seen and Key("mask", 1) in llm._engine._programs().every_key()


def test_drafts_change_no_token_under_a_grammar(llm):
    schema = {"type": "array", "items": {"enum": ["abcd", 12345]}, "minItems": 8, "maxItems": 8}
    request = dict(prompt="Held", max_new_tokens=200, temperature=1, seed=2, logprobs=2, json_schema=schema)
    (expected,) = side_by_side(llm, [request])
    for acceptance in (1, 0.5):
        (found,) = side_by_side(llm, [request], [expected], acceptance, most=1)
        assert (found.logprobs, found.finish_reason) == (expected.logprobs, "stop") and found.accepted_tokens > 9
    with drafting_by(llm, Drafter(llm._engine._programs(), most=1, weighs=False)):  # The items are looked up.
        found = llm.generate(**request)
    assert found.logprobs == expected.logprobs and 5 < found.accepted_tokens <= found.drafted_tokens


def test_a_grammar_that_cannot_go_on_fails_only_its_own_request(llm):
    other = llm.stream("Free", 30)
    other.start()
    with pytest.raises(ValueError, match="json_schema allows no token here"):
        llm.generate("Held", json_schema={"const": 1}, logit_bias={llm.tokenizer.token_id("1"): -math.inf})
    assert len(other.result().token_ids) == 30


def test_a_stop_id_cannot_end_an_answer_inside_its_json(llm, monkeypatch):
    monkeypatch.setattr(llm, "stop_ids", frozenset([stop := llm.tokenizer.token_id("<|eot|>")]))
    answer = llm.generate("Held", json_schema={"type": "integer", "minimum": 10}, logit_bias={stop: 99})
    assert 10 <= int(answer.text) < 100 and answer.token_ids[-1] == stop


def test_the_engine_goes_on_while_a_grammar_compiles(llm, monkeypatch):
    matcher, entered, release = llguidance.LLMatcher, threading.Event(), threading.Event()
    monkeypatch.setattr(
        llguidance, "LLMatcher", lambda *a, **k: entered.set() or (release.wait(60) and matcher(*a, **k))
    )
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        held = threads.submit(llm.generate, "Held", json_schema={"const": 1})
        assert entered.wait(60) and len(llm.generate("Free", 5).token_ids) == 5 and not held.done()
        release.set()
        assert held.result().text == "1"


def test_turns_resume_from_snapshots_after_tool_calls_and_side_requests(llm):
    def respond(messages, tools=TOOLS):
        return llm.respond(messages, tools, max_new_tokens=2)

    opening, question = 2, "Count" * 13  # tokens, for "<think>\n"; more than a page
    messages = [{"role": "system", "content": "Rules"}, user(question)]
    first = last = respond(messages)
    for step in range(llm.plan.layout.snapshots):  # Each leaves one or two, so the first would be the oldest.
        messages += [assistant("", f"Step {step}", [("add", {"n": 1})]), result("1")]
        before, last = last, respond(messages)
        assert whole_pages(last.prompt_tokens) > before.prompt_tokens
        assert last.cached_tokens >= whole_pages(before.prompt_tokens - opening - len("_assistant:"))
        if step == 0:
            for subject in ("title", "tags", "questions"):
                respond([user(f"Write {subject} for this chat. " * 3)], None)
    asked = first.prompt_tokens - opening
    assert respond([*messages, assistant("Done"), user("Again")]).cached_tokens == whole_pages(asked)
    assert (
        respond([messages[0], user("Other")]).cached_tokens == whole_pages(asked - len(f"{question}__assistant:")) > 0
    )


def test_closing_from_another_thread_cancels_and_activity_counts(llm):
    wait_for(lambda: llm.activity() == (0, 0))
    streams = [llm.respond_stream(HI, max_new_tokens=2000) for _ in range(3)]  # The cache has room for two.
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        replies = [threads.submit(stream.result) for stream in streams]
        wait_for(lambda: llm.activity() == (2, 1))
        for stream in streams:
            stream.close()
        assert [reply.result(60).finish_reason for reply in replies] == ["cancelled"] * 3
    wait_for(lambda: llm.activity() == (0, 0))


def test_a_prompts_logprobs_are_those_of_its_logits(llm):
    ids = list(range(70))
    logits = llm.logits(ids)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    found = llm.prompt_logprobs(ids, 2)
    assert [one.token_id for one in found] == ids[1:]
    assert [one.logprob for one in found] == pytest.approx(expected[np.arange(69), ids[1:]], abs=1e-4)
    assert [list(one.top) for one in found] == np.argsort(-expected)[:, :2].tolist()
    assert llm.prompt_logprobs([5], 1) == []


DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(99), {})
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(999)}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(messages=[]), "messages is empty"),
        (dict(messages="Hi"), "messages is of type str"),
        (dict(messages=[{"role": "robot"}]), r"messages\[0\].role='robot'"),
        (dict(messages=[{"role": "user"}]), r"messages\[0\].content is missing"),
        (dict(messages=[user([{"type": "input_audio"}])]), r"content\[0\].type='input_audio'"),
        (dict(messages=[user("\udbff")]), r"messages\[0\].content has .* no character"),
        (dict(messages=[*HI, assistant(calls=[("wait", {})])]), "tool_calls that have no results"),
        (dict(messages=[*HI, assistant("Well,")], json_schema=SCHEMA), "an answer that json_schema does not allow"),
        (dict(messages=[*HI, assistant(calls=[("add", [1])]), result("1")]), r"tool_calls\[0\].function.arguments"),
        (dict(messages=[user("word " * 500)]), "max_context is 2048"),
        (dict(tools=[{"type": "web_search"}]), r"tools\[0\].type='web_search'"),
        (dict(tools=[tool("a b")]), r"tools\[0\].function.name='a b'"),
        (dict(tools=TOOLS * 2), r"tools\[2\].function.name='add'"),
        (dict(tool_choice="required"), "needs tools"),
        (dict(tools=TOOLS, tool_choice="add"), "tool_choice='add'"),
        (dict(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "x"}}), "tool_choice names 'x'"),
        (dict(parallel_tool_calls="no"), "parallel_tool_calls='no'"),
        (dict(template_variables={"messages": []}), "template_variables cannot set 'messages'"),
        (dict(json_schema="object"), "json_schema is a str"),
        (dict(json_schema={"type": "thing"}), "json_schema cannot be enforced.*thing"),
        (
            dict(json_schema={"type": "array", "uniqueItems": True}, strict_schema=True),
            "json_schema cannot be enforced.*uniqueItems",
        ),
        (dict(json_schema={"const": "x" * 2**18}), "json_schema has .* the limit is 262,144"),
        (dict(json_schema=CHAIN), r"json_schema has too many \$ref"),
        (dict(json_schema={"properties": dict.fromkeys(map(str, range(1025)), True)}), "1,024 keys"),
        (dict(json_schema={"allOf": [{"pattern": "a"}] * 65}), "json_schema has more than 64 patterns"),
        (dict(json_schema=DEEP), "json_schema is nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name_before_anything_runs(llm, arguments, message):
    with pytest.raises(ValueError, match=message):
        llm.respond_stream(**{"messages": HI} | arguments)


def test_the_terminal_shows_reasoning_apart_and_can_turn_it_off(folder, llm, script, monkeypatch, capsys):
    monkeypatch.setattr("jax_moe_offload.cli.chat.load", lambda *_, **__: llm)
    monkeypatch.setattr(type(llm), "__exit__", lambda *_: None)

    def chat(answer, *flags):
        script(answer)
        monkeypatch.setattr(sys, "stdin", io.StringIO("/help\nHi\n"))
        assert main(["chat", f"--model={folder}", *flags]) == 0
        return capsys.readouterr()

    out, err = chat("Ponder</think>\n\nYes")
    assert out == "Yes\n" and "Ponder\n" in err and "/reset" in err
    assert chat("Yes", "--noreasoning").out == "Yes\n"  # With the reasoning left open, this would be part of it.
