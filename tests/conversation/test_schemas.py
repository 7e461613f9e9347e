"""A grammar allows all that its schema does. A strict schema is enforced whole, or refused by name."""

import json
import re
import time
import uuid
from pathlib import Path

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import Held, as_model_writes, function, prompter_of
from support.chat_templates import FAMILIES

from jax_moe_offload.conversation.chat_formats.gemma import Gemma
from jax_moe_offload.conversation.chat_formats.harmony import Harmony
from jax_moe_offload.conversation.schema import patterns
from jax_moe_offload.conversation.schema.normalise import normal_form

NOTATIONS = "qwen3", "qwen3.5", "minimax", "glm", "gemma"  # The other families write arguments as the first does.
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
MASKED = "allows no token here"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def fields(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def held(family, parameters, strict=True, with_tokens=True):
    return Held(prompter_of(family, with_tokens), [function(parameters, strict=strict)], required=True, one_call=True)


# Each case is a schema, a strategy for its values, and a plain check of a value.


def _case(schema, values, check):
    return st.just((schema, values, check))


WORDS = st.lists(st.sampled_from(["a", " b", "\n", '"', "\\", "é", "<think>", "}"]), max_size=3).map("".join)
SCALARS = st.one_of(
    _case(TEXT, WORDS, lambda v: type(v) is str),
    _case({"type": "boolean"}, st.booleans(), lambda v: type(v) is bool),
    _case({"enum": ["x", "xy", 7, None]}, st.sampled_from(["x", "xy", 7, None]), lambda v: v in ("x", "xy", 7, None)),
    _case(
        {"type": "string", "pattern": '^a["b]+$', "maxLength": 3},
        st.sampled_from(["ab", 'a"b']),
        lambda v: type(v) is str and bool(re.fullmatch('a["b]{1,2}', v)),
    ),
    _case(
        {"type": ["number", "null"], "minimum": 0, "exclusiveMaximum": 2},
        st.sampled_from([None, 0, 1.25]),
        lambda v: v is None or 0 <= v <= 2,  # Many nines round to 2.
    ),
    st.tuples(st.integers(-(2**64), 2**64), st.integers(0, 2000)).map(
        lambda span: (
            {"type": "integer", "minimum": span[0], "maximum": sum(span)},
            st.integers(span[0], sum(span)),
            lambda v: type(v) is int and span[0] <= v <= sum(span),
        )
    ),
)


@st.composite
def _arrays(draw, cases):
    (schema, values, check), least = draw(cases), draw(st.integers(0, 2))
    return (
        {"type": "array", "items": schema, "minItems": least, "maxItems": 2},
        st.lists(values, min_size=least, max_size=2),
        lambda v: type(v) is list and least <= len(v) <= 2 and all(map(check, v)),
    )


@st.composite
def _objects(draw, cases):
    members = draw(st.dictionaries(st.sampled_from(["a", "ab", "B", "é 1"]), cases, max_size=3))
    required = {key for key in members if draw(st.booleans())}
    values = st.fixed_dictionaries(
        {key: members[key][1] for key in members if key in required},
        optional={key: members[key][1] for key in members if key not in required},
    )
    return (
        fields(sorted(required), **{key: case[0] for key, case in members.items()}) | {"additionalProperties": False},
        values.flatmap(lambda value: st.permutations(list(value.items())).map(dict)),
        lambda v: type(v) is dict and required <= v.keys() <= members.keys() and all(members[k][2](v[k]) for k in v),
    )


@st.composite
def _unions(draw, cases):
    (first, first_values, first_check), (second, second_values, second_check) = (
        draw(_objects(cases)),
        draw(_arrays(cases)),
    )
    return {"anyOf": [first, second]}, first_values | second_values, lambda v: first_check(v) or second_check(v)


ARGUMENTS = _objects(
    st.recursive(SCALARS, lambda cases: _arrays(cases) | _objects(cases) | _unions(cases), max_leaves=3)
)


def behind_references(schema, data):
    """The same schema, with some of its parts moved out to definitions."""
    definitions = {}

    def move(part):
        part = dict(part)
        if "properties" in part:
            part["properties"] = {key: move(one) for key, one in part["properties"].items()}
        if "items" in part:
            part["items"] = move(part["items"])
        if not data.draw(st.booleans()):
            return part
        definitions[f"a/{len(definitions)}"] = part
        reference = {"$ref": f"#/$defs/a~1{len(definitions) - 1}"}
        return data.draw(st.sampled_from([reference, {"allOf": [reference, {"description": "Some"}]}]))

    return move(schema) | {"$defs": definitions}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(ARGUMENTS, st.booleans(), st.booleans(), st.data())
def test_a_grammar_allows_what_its_schema_does_in_any_order_and_no_more(family, case, strict, with_tokens, data):
    schema, values, check = case
    call = held(family, behind_references(schema, data), strict, with_tokens)
    for _ in range(2):
        arguments = data.draw(values)
        assert call.call(arguments) == arguments
    opening = as_model_writes(call.prompter, calls=[("put", {})]).partition("put")[0]
    if walked := call.walk(np.random.default_rng(0), call.prompter.encoder.encode(opening), most=250):
        ((name, arguments),) = walked[2]
        assert name == "put" and check(arguments)


def test_gemma_may_write_keys_out_of_its_templates_order():
    answer = "<|tool_call>call:put{b:{y:1,x:2},a:None}<tool_call|>"
    call = held("gemma", fields("ab", a={"type": "null"}, b=fields("xy", x=WHOLE, y=WHOLE)))
    assert call.follow(answer)[2] == [("put", {"a": None, "b": {"x": 2, "y": 1}})]


SHIP = [fields(["by", "zip"], by={"const": "post"}, zip=TEXT), fields(["by", "zip"], by={"const": "van"}, zip=WHOLE)]
TREE = fields(["name"], name=TEXT, parts={"type": "array", "items": {"$ref": "#"}})
SAME = fields(
    a={"anyOf": [{"type": "string", "maxLength": 1}, {"type": "array"}]}, b={"$ref": "#/properties/a/anyOf/0"}
)
CLOSED = {"additionalProperties": False}


@pytest.mark.parametrize("family", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (
            {"oneOf": SHIP},
            [{"by": "post", "zip": "1"}, {"zip": 1, "by": "van"}, {"zip": "1", "by": "post"}],
            [{}, {"by": "van", "zip": "x"}],
        ),
        ({"$ref": "#/definitions/a", "definitions": {"a": SHIP[0]}}, [{"by": "post", "zip": "1"}], [{"by": "post"}]),
        (TREE, [{"parts": [{"parts": [], "name": "b"}], "name": "a"}], [{"name": "a", "parts": [{}]}]),
        (SAME, [{"a": [1, 22], "b": "1"}], [{"b": "12"}]),
        ({"allOf": [fields("a", a=WHOLE), fields(a={"minimum": 3}, b=TEXT)]}, [{"b": "", "a": 3}], [{"a": 2}]),
        ({"anyOf": [fields("a", a=WHOLE), fields("b", b=WHOLE)]}, [{"a": 1}, {"b": 1, "a": 2}], [{}, {"c": 1}]),
        (fields(a=WHOLE) | {"additionalProperties": TEXT}, [{"z": "1", "a": 1, "ab": "2"}], [{"a": "x"}]),
        (fields(a=WHOLE, b=WHOLE) | {"minProperties": 1, "maxProperties": 1}, [{"b": 1}], [{}, {"a": 1, "b": 1}]),
        (
            fields("a", a=WHOLE) | {"additionalProperties": WHOLE, "maxProperties": 2},
            [{"a": 1, "x": 1}],
            [{"a": 1, "x": 1, "y": 1}, {"x": 1, "y": 1, "a": 1}],
        ),
        ({"patternProperties": {"^n_": WHOLE}} | CLOSED, [{"n_b": 1, "n_a": 2}], [{"m": 1}, {"n_a": "x"}]),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": WHOLE}, [{"b": 1}], [{"c": 1}]),
        (fields(a={"const": {"x": [1], "y": 2}}), [{"a": {"y": 2, "x": [1]}}], [{"a": {"x": [1]}}]),
        (
            fields(a={"type": "array", "items": [WHOLE, TEXT], "additionalItems": False}),
            [{"a": [1]}],
            [{"a": [1, "", 1]}],
        ),
        (fields(a={"type": "integer", "multipleOf": 3}, b=False), [{"a": -9}], [{"a": 10}, {"b": 1}]),
        (fields(a={"type": "string", "format": "date"}), [{"a": "2024-02-29"}], [{"a": "2024-02-30"}, {"a": "now"}]),
        (fields(a={"type": "string", "pattern": ZOD_EMAIL}), [{"a": "a.b@c.de"}], [{"a": "a..b@c.de"}, {"a": "a"}]),
        (fields(a={"type": "array", "items": TEXT}), [{"a": ["</think> <tool_call>"]}], [{"a": [1]}]),
    ],
)
def test_a_strict_schema_is_enforced_whole(family, schema, allowed, refused):
    call = held(family, schema)
    for arguments in allowed:
        assert call.call(arguments) == arguments
    for arguments in refused:
        with pytest.raises(ValueError, match=MASKED):
            call.call(arguments)


@pytest.mark.parametrize("family", ["qwen3.5", "minimax", "glm"])
@pytest.mark.parametrize(
    ("schema", "value", "wrong"),
    [({"type": "array", "items": WHOLE}, [1], ["x"]), (fields("k", k=WHOLE), {"k": 1}, {"k": "x"})],
)
def test_a_bare_value_leaves_the_branch_open_until_a_constant_decides(family, schema, value, wrong):
    call = held(family, {"oneOf": [SHIP[0], fields(["by", "zip"], by={"const": "van"}, zip=schema)]})
    for arguments in ({"zip": value, "by": "van"}, {"zip": json.dumps(value), "by": "post"}):
        assert call.call(arguments) == arguments
    assert call.follow(as_model_writes(call.prompter, calls=[("put", {"zip": wrong, "by": "van"})]))[2] == []
    with pytest.raises(ValueError, match=MASKED):
        call.call({"by": "van", "zip": wrong})


@pytest.mark.parametrize("family", NOTATIONS)
@pytest.mark.parametrize("limits", [{}, {"pattern": r"^(?!.*\.\.)\S"}])
def test_a_long_limit_on_a_string_is_not_counted_out_to_its_end(family, limits):
    call = held(family, fields(a={"type": "string", "minLength": 10, "maxLength": 2**20, **limits}))
    arguments = {"a": "Not </parameter, nor </arg_value or <|"}
    assert call.call(arguments) == arguments
    with pytest.raises(ValueError, match=MASKED):
        call.call({"a": "short"})


def doubling(levels, keyword):
    """Each level refers to the next twice."""
    below = [{"$ref": f"#/$defs/{level + 1}"} for level in range(levels)]
    twice = [{keyword: [one, dict(one)]} if keyword != "properties" else fields(x=one, y=one) for one in below]
    return fields(a={"$ref": "#/$defs/0"}) | {"$defs": {str(i): part for i, part in enumerate([*twice, WHOLE])}}


def chain(length):
    links = {str(i): fields(a={"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize(
    ("schema", "arguments", "reason"),
    [
        (fields(a={"type": "string", "pattern": r"(a)\1"}), {"a": "b"}, "pattern"),
        (fields(a={"type": "array", "uniqueItems": True}), {"a": [1]}, "uniqueItems"),
        (fields(a={"type": "number", "maximum": 1.7e308}), {"a": 1.5}, "maximum"),
        (fields(a={"oneOf": [WHOLE, {"type": "number"}]}), {"a": 1.5}, "oneOf"),
        (fields(a={"type": "string", "pattern": "^(?=.*a.{30}$)(?!.*a.{29}$).*b.{40}$"}), {"a": "b"}, "pattern"),
        (fields(a={"not": TEXT}), {"a": 1}, "not"),
        (fields(a={"type": "int", "required": True}), {"a": 1}, "type='int'"),
        (fields(a={"$ref": "other.json"}), {"a": 1}, r"\$ref='other.json'"),
        (fields("a", a={"$ref": "#"}), {"a": 1}, "allows no value"),
        (fields(a=WHOLE) | {"additionalProperties": True, "maxProperties": 5000}, {"a": 1}, "maxProperties"),
        (doubling(40, "allOf"), {"a": 1}, "multiply out"),
        (chain(2000), {"a": {}}, r"1,024 keys"),
        (fields(**{f"k{i}": WHOLE for i in range(1100)}), {"k1099": 1, "k3": 2}, "1,024 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_runs(family, schema, arguments, reason):
    with pytest.raises(ValueError, match=f"the strict tool put .*{reason}"):
        held(family, schema)
    assert held(family, schema, strict=False).call(arguments) == arguments


def test_one_tool_that_cannot_be_enforced_leaves_the_others_held():
    odd, plain = function(fields(**{"a>b": WHOLE}), "odd"), function(fields(a=WHOLE))
    call = Held(prompter_of("qwen3.5"), [odd, plain], required=True)
    assert call.call({"c": 1}, "odd") == {"c": 1}
    with pytest.raises(ValueError, match=MASKED):
        call.call({"a": "x"})


@pytest.mark.parametrize("family", ["qwen3", "glm"])
def test_many_keys_may_be_required_or_optional(family):
    keys = [f"k{i}" for i in range(600)]
    call = held(family, fields(keys[:70], **dict.fromkeys(keys, WHOLE)))
    arguments = dict.fromkeys([keys[599], *keys[:53][::-1], keys[300], *keys[53:70], keys[70]], 1)
    assert call.call(arguments) == arguments
    for lacking in ("k0", "k69"):
        with pytest.raises(ValueError, match=MASKED):
            call.call({key: 1 for key in arguments if key != lacking})


class Library(pydantic.BaseModel):
    tags: set[str]
    place: Path
    id: pydantic.UUID4


ZOD = fields(
    ["to", "scores"],
    to={"type": "string", "format": "email", "pattern": ZOD_EMAIL},
    scores={"type": "object", "propertyNames": TEXT, "additionalProperties": {"type": "number"}},
)


@pytest.mark.parametrize(
    ("schema", "value", "wrong"),
    [
        (
            Library.model_json_schema(),
            {"id": str(uuid.UUID(int=7, version=4)), "tags": ["a"], "place": "é"},
            {"tags": 1},
        ),
        (ZOD, {"scores": {"b": 1e-07, "a": 2}, "to": "a@b.cd"}, {"to": ".a@b.cd"}),
    ],
)
def test_of_an_answers_schema_what_can_be_enforced_is(schema, value, wrong):
    answer = Held(prompter_of("granite"), [], json_schema=schema)
    assert json.loads(answer.follow(json.dumps(value, indent=2))[0]) == value
    with pytest.raises(ValueError, match=MASKED):
        answer.follow(json.dumps(value | wrong))


@pytest.mark.parametrize(
    "schema",
    [
        fields("ab", a=WHOLE, b=WHOLE, c=WHOLE),
        fields("ab", a=WHOLE, b=WHOLE, c=WHOLE) | {"additionalProperties": True},
        fields("ab", a=WHOLE, b=WHOLE, c=WHOLE) | {"additionalProperties": WHOLE},
        fields("ab", a=WHOLE, b=WHOLE, c=WHOLE) | {"patternProperties": {"^[A-Zxy]$": WHOLE}} | CLOSED,
        fields("ab", a=WHOLE, b=WHOLE, c=WHOLE) | {"maxProperties": 5},
        {"allOf": [fields("a", a=WHOLE), fields("b", b=WHOLE, c=WHOLE)]},
    ],
)
def test_keys_that_a_schema_does_not_name_wait_for_the_required_ones(schema):
    """Otherwise a model that misspells a required key could never close its object."""
    answer = Held(prompter_of("granite"), [], json_schema=schema)
    for keys in "ba", "cba", "abx", "baxyc", "abxcy":
        value = dict.fromkeys(keys, 1)
        assert json.loads(answer.follow(json.dumps(value))[0]) == value
    for keys in "Aab", "aBb", "cxab":
        with pytest.raises(ValueError, match=MASKED):
            answer.follow(json.dumps(dict.fromkeys(keys, 1)))


@pytest.mark.parametrize(
    "pattern",
    [r"a|^b$", r"^[^a\d]\W?$", r"^(?=.*\d)(?!a).{2,}$", r'[\w-]"|\\$', r"^(?:a|\n)+?[\s\S]$", r"^\u00e9[+-a]\/", "^$"],
)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text('ab1"\\\né/', max_size=4))
def test_a_pattern_matches_what_it_does_in_python(pattern, text):
    assert patterns.matches(pattern, text) == bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("date-time", "2024-01-31T23:59:60.5+01:00", "2024-04-31T00:00:00Z"),
        ("duration", "P1Y2DT3M", "PT"),
        ("email", "a.b+c@d-e.fr", "a@-b"),
        ("ipv4", "10.0.255.1", "10.0.256.1"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uri", "https://a.b/c?d=%20#e", "a b"),
        ("uuid", str(uuid.UUID(int=7)), "7"),
    ],
)
def test_formats(name, right, wrong):
    schema = normal_form({"format": name}).schema
    assert schema.accepts(right) and not schema.accepts(wrong)


class Address(pydantic.BaseModel):
    street: str


class Parcel(pydantic.BaseModel):
    to: Address = pydantic.Field(description="Where")
    back: Address | None = None
    stops: list[Address]
    either: Address | int
    inner: "Parcel | None" = None


@pytest.mark.parametrize("chat_format", [Harmony(""), Gemma("")])
def test_templates_that_follow_no_reference_are_shown_the_fields_inline(chat_format):
    def shown(parameters):
        return chat_format.adapt_function({"parameters": parameters})["parameters"]

    address, properties = Address.model_json_schema(), shown(Parcel.model_json_schema())["properties"]
    assert properties["to"] == address | {"description": "Where"}
    assert properties["back"] == address | {"nullable": True, "default": None}
    assert properties["stops"]["items"] == address
    assert "street" in json.dumps(properties["either"]) and "integer" in json.dumps(properties["either"])
    assert properties["inner"]["type"] == "object" and not properties["inner"]["properties"]
    union = shown({"oneOf": SHIP})
    assert union["properties"]["by"]["enum"] == ["post", "van"] and union["required"] == ["by", "zip"]
    assert shown(address) == address


def test_shared_definitions_are_not_multiplied_out():
    started, schema = time.thread_time(), doubling(60, "properties")
    assert held("gemma", schema).call({"a": {"y": {"x": {}}}}) == {"a": {"y": {"x": {}}}}
    shown = Harmony("").adapt_function({"parameters": schema})["parameters"]
    assert "x" in shown["properties"]["a"]["properties"] and len(json.dumps(shown)) < 10**5
    assert time.thread_time() - started < 5
