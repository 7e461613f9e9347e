"""A call reaches the client as the model meant it, or as text, and never as another call."""

import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import FUNCTIONS, Held, as_model_writes, function, parse, prompter_of, run_parser
from support.chat_templates import FAMILIES, tool

from jax_moe_offload.conversation.messages import checked_tools

TAGGED, IN_MESSAGES = ("qwen3.5", "minimax", "dsml", "glm"), ("harmony", "inkling")
REASONING = [name for name, family in FAMILIES.items() if family.reasons and name not in IN_MESSAGES]
TAG = re.compile(r"<[^<>]+>|\[TOOL_CALLS\]")
# These hold a name, or keep two messages apart, so without one the call may be lost.
NEEDED = re.compile(r"<function=|<(.DSML.)?(invoke |parameter)|</?think>|<\|channel>|<channel\|>")

WORDS = st.lists(st.sampled_from(["oats", "12", " ", "a\nb", ", ", '"q"', "{x}", "é", "a < b"]), max_size=4)
TEXTS = WORDS.map(lambda words: "".join(words).strip())
CALLS = st.tuples(
    st.just("get"), st.fixed_dictionaries({"text": TEXTS}, optional={"count": st.integers(0, 99), "on": st.booleans()})
) | st.tuples(st.just("get_all"), st.fixed_dictionaries({}, optional={"items": st.lists(TEXTS, max_size=2)}))
SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=4)
TWO = [("get", {"text": "Buy oats.", "count": 2}), ("get_all", {"items": ["a", "b"]})]
GOT = [("get", {"text": "x"})]


def is_among(found, meant):
    rest = iter(meant)
    return all(call in rest for call in found)


def calls_in(family, answer, **fields):
    return parse(prompter_of(family), answer, **fields)[2]


def calling(family, calls):
    """Only the calls, without the reasoning that a template puts before them."""
    return as_model_writes(prompter_of(family), calls=calls).rpartition("</think>")[2].lstrip()


def after_reasoning(family, text):
    return "</think>" + text if family in ("qwen3.5", "minimax", "deepseek", "dsml") else text


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(CALLS, min_size=1, max_size=2), SIZES, st.data())
def test_damage_gives_the_calls_that_were_meant_or_text(family, calls, sizes, data):
    prompter = prompter_of(family, data.draw(st.booleans()))
    answer = as_model_writes(prompter, calls=calls)
    signs = [found.span() for found in re.finditer(rf'{TAG.pattern}|(?<!\\)"', answer)]
    start, end = data.draw(st.sampled_from(signs))
    answer = answer[:start] + answer[end:]
    if data.draw(st.booleans()):
        answer = re.sub(r"\n(?=<)", "\n  ", answer)
    is_cut = data.draw(st.booleans())
    answer = answer[: data.draw(st.integers(0, len(answer)))] if is_cut else answer

    content, reasoning, found = parse(prompter, answer, sizes, stopped=not is_cut)
    is_in_text = family in (*TAGGED, "gemma") and end - start == 1  # It was text.
    assert is_among(found, calls) or (is_in_text and len(found) <= len(calls))
    assert is_cut or content or reasoning or len(found) == len(calls)
    assert (content, reasoning, found) == parse(prompter, answer, [9999], stopped=not is_cut)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("with_tokens", [True, False])
def test_no_single_tag_is_needed_unless_it_holds_a_name(family, with_tokens):
    prompter = prompter_of(family, with_tokens)
    answer = as_model_writes(prompter, calls=TWO)
    for number, tag in enumerate(TAG.finditer(answer)):
        is_closing_quote = tag[0] == '<|"|>' and answer[: tag.start()].count(tag[0]) % 2
        for rest in {answer[tag.end() :], answer[tag.end() :].removeprefix("\n")}:
            content, _, calls = parse(prompter, answer[: tag.start()] + rest)
            if NEEDED.match(tag[0]) or is_closing_quote:
                assert is_among(calls, TWO), (number, tag[0])
            else:
                assert (content, calls) == ("", TWO), (number, tag[0])


@pytest.mark.parametrize("family", TAGGED)
def test_indented_tags_part_the_arguments(family):
    answer = re.sub(r"\n(?=<)", "\n\t  ", as_model_writes(prompter_of(family), calls=TWO))
    assert calls_in(family, answer) == TWO


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in IN_MESSAGES])
def test_a_call_without_its_opener_counts_unless_it_is_only_quoted(family):
    chat_format = prompter_of(family).format
    bare = re.sub("|".join(map(re.escape, chat_format.openers)), "", calling(family, GOT)).strip()
    assert parse(prompter_of(family), after_reasoning(family, f"I will look.\n\n{bare}")) == ("I will look.", "", GOT)
    quoted = "Write\n```\n" + re.sub("|".join(map(re.escape, chat_format.closers)), "", bare) + "\n```\nto get it."
    for text in (quoted, bare.replace("get", "other")):
        content, _, calls = parse(prompter_of(family, False), after_reasoning(family, text))
        assert (content, calls) == (text, [])


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in TAGGED])
@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("{'text': 'it's \"so\"', 'on': True,}", {"text": 'it\'s "so"', "on": True}),
        ("{text: \N{LEFT DOUBLE QUOTATION MARK}x\N{RIGHT DOUBLE QUOTATION MARK}}", {"text": "x"}),
        ("{'text': 'x', 'more': ('a\\'', None, {'k': [1,]})}", {"text": "x", "more": ["a'", None, {"k": [1]}]}),
        ('{"text": 12, "count": "3", "on": "true"}', {"text": "12", "count": 3, "on": True}),
        ('{"text": "", "count": "", "on": }', {"text": ""}),
        ('{"text": "C:\\dir\\new"}', None),
        ('{"text": "x", "text": "y"}', None),
    ],
)
def test_an_object_of_arguments_may_be_written_in_other_ways(family, arguments, meant):
    answer = calling(family, [("get", {})]).replace("{}", arguments)
    assert calls_in(family, after_reasoning(family, answer)) == ([] if meant is None else [("get", meant)])


@pytest.mark.parametrize("family", ["qwen3", "deepseek", "kimi", "gemma"])
def test_the_end_of_the_answer_shows_where_a_closing_quote_is_missing(family):
    def without_it(arguments):
        answer = calling(family, [("get", arguments)])
        return calls_in(family, after_reasoning(family, re.sub(r'f\{\}("|<\|"\|>)', "f{}", answer)))

    assert without_it({"text": "f{}"}) == [("get", {"text": "f{}"})]
    assert without_it({"text": "f{}", "zone": 1}) == []


def test_a_value_never_runs_on_into_the_next_call_or_the_next_value():
    calls = [("get", {"text": "x"}), ("get", {"text": "}"})]
    assert calls_in("gemma", calling("gemma", calls).replace('x<|"|>', "x")) == calls
    assert calls_in("glm", calling("glm", TWO[:1]).replace("</arg_value>\n<arg_key>", "")) == []


@pytest.mark.parametrize("family", ["gemma", "qwen3"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "'a"},
        {"text": " a"},
        {"text": " "},
        {"text": "12, k: v"},
        {"text": "12}]a"},
        {"text": ": a"},
        {"text": ": "},
        {"text": "{: a", "count": 2},
        {"text": "a", "zone": {"k": ": b"}},
        {"text": "a", "zones": ["}\nb"]},
        {"text": "a", "zones": [" b", "12, c"]},
        {"text": "a", "zones": ["b", ",,c"]},
        {"text": "a", "zone": {"k": "[1], j: v"}},
    ],
    ids=str,
)
def test_a_missing_quote_does_not_turn_a_strings_text_into_signs(family, arguments):
    answer = calling(family, calls := [("get", arguments)])
    assert calls_in(family, answer) == calls
    for quote in re.finditer(r'<\|"\|>|"', answer):
        assert calls_in(family, answer[: quote.start()] + answer[quote.end() :], sizes=[999]) in ([], calls)


NAMES = {"type": "array", "items": {"type": "string"}}
LEFT_OUT = object()


@pytest.mark.parametrize("family", [name for name in TAGGED if name != "dsml"])
@pytest.mark.parametrize(
    ("schema", "text", "meant"),
    [
        (NAMES, "['red', \"green\"]", ["red", "green"]),
        ({"type": "object"}, "{'a': (True, None)}", {"a": [True, None]}),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "integer"}, ' "7" ', 7),
        ({"type": "integer"}, "", LEFT_OUT),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer", "maximum": 1}, "7", 7),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, " ['a'] \n", " ['a'] \n"),
        ({"type": "str"}, "7", "7"),
        ({"enum": ["1", "b"]}, "1", "1"),
        ({"enum": ["1", "b"]}, "'b'", "b"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "none", "none"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 5}]}, "7", "7"),
        ({"allOf": [{"$ref": "#/properties/like"}, {"minLength": 1}]}, "7", "7"),
        ({}, "[1]", [1]),
        ({}, "['a']", "['a']"),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(family, schema, text, meant):
    tools = checked_tools([tool("put", value=schema, like={"type": "string"})])
    answer = as_model_writes(prompter_of(family), calls=[("put", {"value": text})])
    assert calls_in(family, answer, tools=tools) == [("put", {} if meant is LEFT_OUT else {"value": meant})]


@pytest.mark.parametrize("family", TAGGED)
@pytest.mark.parametrize("arguments", [{"code": "7", "by": "post"}, {"code": 7, "by": "van"}])
def test_a_later_argument_may_choose_the_branch_that_types_an_earlier_one(family, arguments):
    branches = [
        {"properties": {"by": {"const": by}, "code": {"type": kind}}, "required": ["by"]}
        for by, kind in (("post", "string"), ("van", "integer"))
    ]
    answer = as_model_writes(prompter_of(family), calls=[("put", arguments)])
    assert calls_in(family, answer, tools=checked_tools([function({"oneOf": branches})])) == [("put", arguments)]


@pytest.mark.parametrize("family", ["qwen3.5", "minimax"])
@pytest.mark.parametrize(
    "text",
    [
        '<config>\n<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n</config>',
        "<function>\n  <name>f</name>\n</function>\n<more/>",
        "Use <parameter=count> or </tool_call> here",
        "Like this:\nEXAMPLE\nand no more",
    ],
)
def test_a_value_may_hold_the_formats_own_tags(family, text):
    calls = [("get", {"text": text.replace("EXAMPLE", calling(family, GOT)), "count": 1})]
    assert calls_in(family, as_model_writes(prompter_of(family, False), calls=calls)) == calls


@pytest.mark.parametrize("label", ["=text>", '="text">', " name=text>", " name='text'>", ' name=text">', "=text\n"])
def test_a_tags_quotes_may_be_any_or_none(label):
    answer = f"</think><tool_call><function='get'><parameter{label}x</parameter></function></tool_call>"
    assert calls_in("qwen3.5", answer) == GOT


def test_a_required_call_recovers_too():
    answer = as_model_writes(prompter_of("qwen3.5"), calls=[("put", {"a": "x", "b": "y"})])
    held = Held(prompter_of("qwen3.5"), [tool("put", a={"type": "string"}, b={"type": "string"})], required=True)
    assert held.follow(answer.replace("</parameter>\n", "", 1))[2] == [("put", {"a": "x", "b": "y"})]


@pytest.mark.parametrize("text", ["a", "", "a\nb", "a\n"])
def test_line_breaks_around_a_value_may_be_crlf(text):
    answer = calling("qwen3.5", [("get", {"text": text, "count": 2})]).replace("\n", "\r\n")
    assert calls_in("qwen3.5", answer) == [("get", {"text": text.replace("\n", "\r\n"), "count": 2})]


@pytest.mark.parametrize("family", TAGGED)
def test_a_strict_tools_value_ends_without_its_closing_tag_but_may_mention_tags(family):
    prompter, text = prompter_of(family, False), {"type": "string"}
    parameters = tool("put", ["a"], a=text, b=text)["function"]["parameters"]
    held = Held(prompter, [function(parameters, strict=True)], required=True)
    calls = [("put", {"a": "x", "b": "y"}), ("put", {"a": "z"})]
    answer = as_model_writes(prompter, calls=calls)
    for closer in list(re.finditer(r"</(parameter|arg_value)>", answer))[:-1]:
        assert held.follow(answer[: closer.start()] + answer[closer.end() :])[2] == calls
    mention = {"a": 'Use <parameter=b> or\n<parameter name="c">\n<arg_key>b, and </tool_call><tool_call>', "b": ""}
    assert held.call(mention) == mention


@pytest.mark.parametrize("family", REASONING)
def test_a_call_in_the_reasoning_counts_only_if_nothing_follows(family):
    prompter, call = prompter_of(family, False), calling(family, [("get", {"text": "rm"})])

    def answer(reasoning, content="", calls=(), **fields):
        text = as_model_writes(prompter, content, "HERE", calls).replace("HERE", reasoning)
        return parse(prompter, text, **fields)

    for reasoning in (f"Maybe {call} or not", f"Maybe {call}", "Maybe " + call[: call.index("rm") + 2]):
        assert answer(reasoning, calls=GOT) == ("", reasoning, GOT)
        assert answer(reasoning, "No") == ("No", reasoning, [])
        assert answer(reasoning, stopped=False) == ("", reasoning, [])
    assert answer(f"So {call}") == ("", "So", [("get", {"text": "rm"})])
    assert answer(f"{call} No: {calling(family, TWO)}") == ("", f"{call} No:", TWO)
    assert answer(calling(family, TWO), one_call=True)[2] == TWO[:1]


def test_a_call_in_the_analysis_channel_is_tentative_too():
    call = '<|channel|>analysis to=functions.get<|message|>{"text": "x"}'
    assert parse(prompter_of("harmony"), call) == ("", "", GOT)
    later = "<|end|><|start|>assistant<|channel|>final<|message|>No"
    assert parse(prompter_of("harmony"), call + later) == ("No", '{"text": "x"}', [])


@pytest.mark.parametrize("frame", ["<think>{}</think>", "Sure. {}"])
def test_a_call_that_the_grammar_did_not_reach_must_fit_a_strict_tool(frame):
    held = Held(prompter_of("qwen3"), [function(tool("put", a={"enum": [7]})["function"]["parameters"], strict=True)])
    call = '{"name": "put", "arguments": {"a": 7}}\n</tool_call>'
    assert held.follow(frame.format(call))[2] == [("put", {"a": 7})]
    assert held.follow(frame.format(call.replace("7", "8")))[2] == []


def test_under_a_grammar_a_call_in_the_reasoning_may_end_the_answer_or_is_never_begun():
    prompter, tools = prompter_of("qwen3.5"), [function(FUNCTIONS["get"]["parameters"], "get", strict=True)]
    answer = "So\n" + calling("qwen3.5", GOT)
    assert Held(prompter, tools).follow(answer) == ("", "So", GOT)
    with pytest.raises(ValueError, match="allows no token here"):
        Held(prompter, tools, required=True).follow(f"{answer}</think>{calling('qwen3.5', GOT)}")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sizes", [[1], [999]])
def test_a_stop_string_ends_only_the_content(family, sizes):
    prompter, thought = prompter_of(family), "One.\n\nTwo." * FAMILIES[family].reasons
    parser = run_parser(prompter, as_model_writes(prompter, "Seven.\n\nMore", thought), sizes, stops=("\n\n", "Two"))
    assert (parser.turn.content.text, parser.turn.reasoning.text) == ("Seven.", thought)
    assert parser.turn.complete and parser.text.endswith("Seven.")

    content, calls = "Sure" * FAMILIES[family].content_beside_calls, [("get", {"text": "a\nSTOP"})] * 2
    answer = as_model_writes(prompter, content, calls=calls)
    assert parse(prompter, answer, sizes, stops=("\n", "STOP")) == (content, "", calls)


@pytest.mark.parametrize(
    ("answer", "stops", "content"),
    [
        ("Hi<|turn|>user", ("<|turn|>",), "Hi"),
        ("Hi<|turn|>me<|turn|>user", ("<|turn|>user",), "Hime"),
        ("Hi <tool_call>", ("<tool_call>",), "Hi "),
        ("xabcd", ("abcd", "bc"), "xa"),
        ("a{b{x", ("{x",), "a{b"),
        ("a{b{x", ("b{x",), "a{"),
    ],
)
def test_a_stop_string_may_hold_or_overlap_a_marker(answer, stops, content):
    for sizes in ([1], [999]):
        parser = run_parser(prompter_of("qwen3"), answer, sizes, stops=stops)
        assert parser.turn.content.text == parser.text == content and parser.turn.complete


@pytest.mark.parametrize(
    ("family", "unit"),
    [
        ("qwen3.5", "<function=get>\n<parameter=text>\n"),
        ("qwen3", '{"name": "get", "arguments": {"text": ['),
        ("glm", "get<arg_key>text</arg_key><arg_value>"),
        ("harmony", "<|channel|>final<|message|>Some words."),
    ],
)
def test_false_starts_take_linear_time(family, unit):
    def seconds(count):
        started = time.thread_time()
        assert not calls_in(family, unit * count, sizes=[50], tools=FUNCTIONS)
        return time.thread_time() - started

    assert seconds(400) < 24 * max(seconds(50), 0.01)  # The square would be 64.
