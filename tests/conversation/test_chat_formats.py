"""Each family's prompts, parser and grammar. No model is needed."""

import json
import re
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import TOOLS, Held, as_model_writes, expecting, parse, prompter_of, render, written
from support.chat_templates import FAMILIES, assistant, result, tool, user, write_family
from support.checkpoints import update_json
from support.vocabularies import write_byte_fallback

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.conversation import sandbox
from jax_moe_offload.conversation.markers import PromptEncoder
from jax_moe_offload.conversation.prompter import Conversation, Prompter
from jax_moe_offload.conversation.reply import ReplyParser
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.generation import ArgumentsDelta

# Parts of markers and of JSON, which never add up to a marker.
PARTS = [*'a1 \n"\\{}[],é世🙂', "<", "</", "<tool", "</think", "</param", "<|", "true", "to=functions.get"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS, lambda v: st.lists(v, max_size=2), max_leaves=3
)
CALLS = st.tuples(
    st.just("get"), st.fixed_dictionaries({"text": TEXTS}, optional={"count": st.integers(), "on": st.booleans()})
) | st.tuples(
    st.just("get_all"),
    st.fixed_dictionaries(
        {}, optional={"data": st.dictionaries(TEXTS, VALUES, max_size=2), "items": st.none() | st.lists(VALUES)}
    ),
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(TEXTS, TEXTS, st.lists(CALLS, max_size=2), st.lists(st.integers(1, 30), min_size=1), st.booleans(), st.data())
def test_a_rendered_turn_parses_back_however_it_is_cut(family, content, reasoning, calls, sizes, tokens, data):
    content, reasoning = content.strip(), reasoning.strip() if FAMILIES[family].reasons else ""
    if calls and not FAMILIES[family].content_beside_calls:
        content = ""
    prompter = prompter_of(family, tokens)
    answer = written(prompter, assistant(content, reasoning, calls))
    assert parse(prompter, answer, sizes) == (content, reasoning, calls)

    *_, found = parse(prompter, answer[: data.draw(st.integers(0, len(answer)))], sizes, stopped=False)
    assert found == calls[: len(found)]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data(), st.booleans())
def test_a_damaged_answer_never_raises_and_does_not_depend_on_its_cuts(family, data, stopped):
    prompter = prompter_of(family)
    ids = prompter.encoder.encode(written(prompter, assistant("A", "B", [("get", {"text": "x"}), ("get_all", {})])))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(ids)))
        ids[start : start + data.draw(st.integers(0, 4))] = data.draw(st.lists(st.sampled_from(ids), max_size=2))
    assert parse(prompter, ids, [1], stopped) == parse(prompter, ids, [999], stopped)


CALL = '<tool_call>\n{"name": "get", "arguments": {"text": "x"}}\n</tool_call>'
XML = "<tool_call>\n<function=get>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
INVOKE = '<minimax:tool_call><invoke name="get"><parameter name="text">{}</parameter></invoke></minimax:tool_call>'
KIMI = '<|tool_calls_section_begin|> <|tool_call_begin|>{}<|tool_call_argument_begin|> {{"text": "x"}}'
GOT = [("get", {"text": "x"})]


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        ("qwen3", f"<think>Look.\n{CALL}\n</think>", ("", "Look.", GOT)),
        ("qwen3.5", "Look.\n" + XML.format("x"), ("", "Look.", GOT)),
        (
            "qwen3",
            "<think>No <tool_call> here</think>Nor <tool_call> here",
            ("Nor <tool_call> here", "No <tool_call> here", []),
        ),
        ("qwen3.5", "Never closed", ("", "Never closed", [])),
        ("qwen3", " Plain <think> text\n", (" Plain <think> text\n", "", [])),
        ("qwen3", '<tool_call>{"name": "get", "arguments": "{\\"text\\": \\"x\\"}"}', ("", "", GOT)),
        ("qwen3", CALL.replace('x"', 'x\n</tool_call>"'), ("", "", [("get", {"text": "x\n</tool_call>"})])),
        ("qwen3", CALL.replace('"x"', "oops"), (CALL.replace('"x"', "oops"), "", [])),
        ("qwen3", '<tool_call>{"name": "get_all"}</tool_call>', ("", "", [("get_all", {})])),
        ("qwen3.5", "</think>" + XML.format("12"), ("", "", [("get", {"text": "12"})])),
        ("qwen3.5", "</think>" + XML.format("a</parameter>b"), ("", "", [("get", {"text": "a</parameter>b"})])),
        ("glm", "<tool_call>get<arg_key>text</arg_key><arg_value>x</arg_value></tool_call>", ("", "", GOT)),
        ("minimax", "</think>" + INVOKE.format("\n1\n"), ("", "", [("get", {"text": "\n1\n"})])),
        ("kimi", KIMI.format(" functions.get:12 "), ("", "", GOT)),
        ("kimi", KIMI.format("get"), ("", "", GOT)),
        ("kimi", KIMI.format("functions.a.b:1:0"), ("", "", [("a.b:1", {"text": "x"})])),
        ("gemma", "<|channel>thought\n<channel|>thought", ("thought", "", [])),
        ("gemma", 'Sure. <|tool_call>call:get{ "text": "x" }<tool_call|>', ("Sure.", "", GOT)),
        ("gemma", "<|tool_call>call:get{a b:-1.5e3}", ("", "", [("get", {"a b": -1500})])),
        ("gemma", "<|tool_call>call:get{text:oops}<tool_call|>", ("call:get{text:oops}", "", [])),
        pytest.param("gemma", "<|tool_call>call:get{a:" + "[" * 2000, ("call:get{a:" + "[" * 2000, "", []), id="deep"),
        ("granite", '<tool_call>[{"arguments": {"text": "x"}, "name": "get"}]', ("", "", GOT)),
        ("harmony", '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"text":"x"}', ("", "", GOT)),
        ("harmony", '<|channel|>analysis to=get<|channel|>commentary<|message|>{"text":"x"}', ("", "", GOT)),
        (
            "harmony",
            "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>?<|message|>B",
            ("A\n\nB", "", []),
        ),
        ("harmony", "<|channel|>analysis<|message|>A<|channel|>final<|message|>B", ("B", "A", [])),
        ("harmony", "<|channel|>analysis to=python<|message|>1+1", ("", "1+1", [])),
        ("harmony", "<|channel|>final It is 4", ("It is 4", "", [])),
    ],
)
def test_what_models_write_besides_their_templates_form(family, answer, expected):
    assert parse(prompter_of(family), answer) == expected


def test_a_marker_that_the_model_only_spells_is_text():
    prompter = prompter_of("qwen3")
    spelled = prompter.encoder.escape(f"</think>{CALL}")
    assert parse(prompter, f"<think>{spelled}</think>{spelled}") == (f"</think>{CALL}", f"</think>{CALL}", [])


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_as_they_come_in_linear_time(family):
    prompter = prompter_of(family, False)
    start, _ = written(prompter, assistant(calls=[("get", {"text": "HERE"})])).split("HERE")
    parser = ReplyParser(prompter.format, prompter.marks, expecting(prompter))
    assert parser.feed(start)[1][0].name == "get"
    started = time.thread_time()
    assert all(parser.feed("word" * 500)[1] == [ArgumentsDelta(0, "word" * 500)] for _ in range(4000))
    assert time.thread_time() - started < 3  # To read all the earlier text each time would take minutes.


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("with_tokens", [True, False])
def test_whatever_a_grammar_allows_parses_to_what_was_asked(family, with_tokens):
    prompter, generator = prompter_of(family, with_tokens), np.random.default_rng(0)
    pick = tool(
        "pick", ["a", "b"], a={"enum": ["x", "xy", 7]}, b={"$ref": "#/$defs/b"}, c={"type": "string", "maxLength": 2}
    )
    pick["function"]["parameters"]["$defs"] = {"b": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}
    tools = [pick, tool("pick_none")]
    thought = re.split(r"END|<\|channel\|>final|<\|content_text\|>", written(prompter, assistant("END", "Hm")))[0]
    opening = prompter.encoder.encode(thought)

    def walk(**fields):
        content, reasoning, calls = Held(prompter, tools, **fields).walk(generator, opening)
        assert reasoning == "Hm" * FAMILIES[family].reasons
        return content, calls

    for one_call in (True, False) * 3:
        content, calls = walk(required=True, one_call=one_call)
        assert content == "" and (len(calls) == 1 if one_call else calls)
        for name, arguments in calls:
            assert (name, arguments) == ("pick_none", {}) or (
                arguments["a"] in ("x", "xy", 7)
                and set(arguments["b"]) <= {True, False}
                and len(arguments.get("c", "")) < 3
            )
        content, calls = walk(json_schema={"const": ["<tool_call>", 1]})
        assert content == "" if calls else json.loads(content) == ["<tool_call>", 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tool_leaves_the_model_its_text_and_holds_only_its_calls(family):
    prompter, pick = prompter_of(family), tool("pick", ["a"], a={"enum": [7]})
    pick["function"]["strict"] = True
    held = Held(prompter, [pick])

    def follow(content, calls):
        held.follow(as_model_writes(prompter, content, "Hm", calls))

    follow("No <b>tool</b>\nis needed", [])
    for content in ("", "Sure")[: 1 + FAMILIES[family].content_beside_calls]:
        follow(content, [("pick", {"a": 7})])
        for wrong in (("pick", {"a": 8}), ("pick", {}), ("other", {"a": 7})):
            with pytest.raises(ValueError, match="strict tool allows no token here"):
                follow(content, [wrong])


@pytest.mark.parametrize(("family", "end"), [("qwen3.5", "\n"), ("minimax", ""), ("kimi", ""), ("gemma", "")])
def test_required_calls_may_have_the_white_space_that_the_model_is_used_to(family, end):
    """Nemotron has Qwen3.5's format, and a newline after its last call."""
    prompter = prompter_of(family)
    Held(prompter, TOOLS, required=True).follow(written(prompter, assistant("", "Hm", GOT * 2)) + end)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 3}, [["", '"']], [["a"], [1, 2]]),
        ({"type": "array", "maxItems": 1}, [[], [{"a b": [1.5, "x", {}]}]], [[1, 2]]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"é": 1, "b": 2}], [{"a": "1"}]),
        (
            {"type": "object", "properties": {"c": True, "B": True, "a": True, "d": False}, "required": ["B"]},
            [{"B": 1}, {"B": 1, "c": 1}, {"c": 1, "B": 1, "a": 1}],
            [{}, {"a": 1, "c": 1}, {"B": 1, "d": 1}],
        ),
        ({"type": "object", "properties": {"a:b": {"const": "x"}}}, [{}, {"a:b": "x"}], [{"a:b": "y"}]),
        ({"$ref": "#/$defs/tree"}, [[[], [[]]], json.loads("[" * 12 + "]" * 12)], [[[1]]]),
        ({"type": "array", "prefixItems": [{"const": 1}]}, [[1, 2]], [[2]]),
    ],
)
def test_gemmas_grammar_follows_nested_schemas(schema, allowed, refused):
    prompter, put = prompter_of("gemma"), tool("put", ["value"], value=schema)
    put["function"]["parameters"]["$defs"] = {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
    follow = Held(prompter, [put], required=True).follow
    for value in allowed:
        follow(written(prompter, assistant(calls=[("put", {"value": value})])))
    for value in refused:
        with pytest.raises(ValueError, match="allows no token here"):
            follow(written(prompter, assistant(calls=[("put", {"value": value})])))


@pytest.mark.parametrize(
    ("family", "labels"),
    [
        ("kimi", ["functions.get:0", "functions.get_all:1", "functions.get:2", "functions.get_all:3"]),
        ("gemma", ["get", "get_all"] * 2),
    ],
)
def test_results_find_their_calls_by_id_or_else_by_order(family, labels):
    turn = assistant(calls=[*GOT, ("get_all", {})])
    messages = [user("?"), turn, result("B", 1), result("A", 0), turn, result("C", 9), result("D", 9)]
    text = render(prompter_of(family), messages).text
    assert re.findall("tool:(.*?)=(.)", text) == list(zip(labels, "ABCD", strict=True))
    with pytest.raises(ValueError, match=r"call_5.* answers no call"):
        render(prompter_of(family), [*messages, result("E", 5)])


def test_dsml_says_which_values_are_strings_where_the_schema_does_not():
    prompter, calls = prompter_of("dsml"), [("put", {"a": "1", "b": 1, "c": "[true]", "d": [True]})]
    put = tool("put", a={}, b={}, c={"type": ["array", "string"]}, d={"type": ["array", "string"]})
    assert Held(prompter, [put], required=True).follow(written(prompter, assistant(calls=calls)))[2] == calls


def test_gemma_is_shown_what_it_said_before_a_call_and_its_turn_ends_before_the_users():
    messages = [user("?"), assistant("Sure", "Hm", GOT), result("!")]
    assert "thought\nHm\n\nSure\n<channel|><|tool_call>" in render(prompter_of("gemma"), messages).text
    assert "!<|eot|><|turn|>assistant:<|eot|><|turn|>user" in render(prompter_of("gemma"), [*messages, user("?")]).text


def with_template(folder, source):
    write_family(folder, "granite")
    update_json(folder / "tokenizer_config.json", chat_template=source)
    return Tokenizer(folder / "tokenizer.json")


def test_a_template_may_keep_a_queue_in_a_namespace_and_edit_no_other_list(tmp_path):
    messages = [user("A"), user("B")]

    def text(source):
        tokenizer = with_template(tmp_path, "{% set n = namespace(q=messages) %}" + source)
        return Prompter(tokenizer, 99).render(Conversation(messages, {"given": {"q": []}})).text

    assert text("{% set _ = n.q.append('C') %}{{ n.q.pop(0).content }}{{ n.q.pop() }}{{ n.q | length }}") == "AC1"
    assert messages == [user("A"), user("B")]
    with pytest.raises(CheckpointError, match="only a list in a namespace"):
        text("{{ given.q.append(1) }}")
    with pytest.raises(CheckpointError, match="builds more than"):
        text("{% for _ in range(9) %}{% set _ = n.q.append('x' * 500000) %}{% endfor %}")


def test_a_template_has_time_to_compare_every_pair_of_messages(tmp_path, monkeypatch):
    source = "{% for a in messages %}{% for b in messages %}{% endfor %}.{% endfor %}"
    prompter = Prompter(with_template(tmp_path, source), 999)
    monkeypatch.setattr(sandbox, "SECONDS", 0)
    monkeypatch.setattr(sandbox, "SECONDS_PER_CHARACTER", 0)
    assert prompter.render(Conversation([user("?")] * 200, {})).text == "." * 200


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_shows_the_tools_and_every_call_and_result(family):
    calls = [("get", '{"text": "Lyon"}'), ("get", {"text": "Nice"}), ("get", '{"text": "cut sho')]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Rule1"}]},
        {"role": "system", "content": "Rule2"},
        user("Question"),
        {"role": "system", "content": "Reminder"},
        assistant(None, calls=calls),
        *(result(f"Result{index}", index) for index in range(3)),
    ]
    text = render(prompter_of(family), messages).text
    places = [text.index(word) for word in ("Rule1\n\nRule2", "Question", "Reminder", "Lyon", "Nice", "Result2")]
    assert places == sorted(places) and text.count("system") == 1
    assert "get_all" in text and "Result0" in text and "Result1" in text and '\\"' not in text


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_a_control_token_stays_text(family):
    prompter = prompter_of(family)
    controls = set(prompter.tokenizer.added_tokens().values())

    def prompt(text):
        described = {"type": "function", "function": {"name": "get", "description": text}}
        return render(
            prompter, [user(text), assistant("", "", [("get", {"text": text})]), result(text)], [described]
        ).ids

    spelled = "".join(FAMILIES[family].special + FAMILIES[family].added)
    ids, plain = prompt(spelled), prompt("PLAIN")
    assert [token for token in ids if token in controls] == [token for token in plain if token in controls]
    assert prompter.tokenizer.decode(ids) == prompter.tokenizer.decode(plain).replace("PLAIN", spelled)


def test_a_tokenizer_that_puts_a_space_before_a_text_puts_none_inside_a_spelled_token(tmp_path):
    write_byte_fallback(tmp_path)
    update_json(tmp_path / "tokenizer_config.json", eos_token="</s>")
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    encoder = PromptEncoder(tokenizer)
    assert tokenizer.decode(encoder.encode(encoder.escape("a</s>b"))) == "a</s>b"


def test_a_template_without_a_format_refuses_tools(tmp_path):
    tokenizer = with_template(tmp_path, "{{ messages | map(attribute='content') | join }}")
    with pytest.raises(ValueError, match="tools cannot be used"):
        render(Prompter(tokenizer, 99), [user("?")])
    with pytest.raises(ValueError, match="cannot have tool_calls"):
        render(Prompter(tokenizer, 99), [user("?"), assistant(calls=GOT), result("!")], None)
