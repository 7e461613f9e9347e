"""Gemma 4's notation for arguments: JSON, but with bare keys, and with unescaped strings between two `QUOTE`s."""

import json
import re
from typing import Any

from jax_moe_offload.conversation.chat_formats.base import Function
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.parameters import (
    PYTHON_WORDS,
    Schema,
    alternatives,
    bounds,
    json_value_grammar,
    properties_of,
    required_keys,
)
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner, Sink

QUOTE = '<|"|>'

_NOT_IN_KEY = r':,"<{}\[\]'
_BARE_KEY = re.compile(rf"[^{_NOT_IN_KEY}\ud800-\udfff]*")
_MOST_LEVELS = 100  # Each is a frame on Python's stack.
_MOST_GRAMMAR_LEVELS = 8  # A schema may refer to itself.
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "nullable"}
_ARRAY_KEYWORDS = _ANNOTATIONS | {"items", "minItems", "maxItems"}
_OBJECT_KEYWORDS = _ANNOTATIONS | {"properties", "required", "additionalProperties"}


def read_value(scanner: Scanner, sink: Sink, level: int = 0) -> Reading[None]:
    """Hands `sink` one value, as JSON, as it comes. The value may be JSON already, in whole or in part."""
    if level > _MOST_LEVELS:
        raise Malformed
    opener = yield from scanner.next_of("{", "[")
    if opener is None:
        yield from _read_scalar(scanner, sink)
        return
    sink(opener)
    closer = "}" if opener == "{" else "]"
    sign = yield from scanner.next_of(closer)
    while sign != closer:
        if opener == "{":
            yield from _read_key(scanner, sink)
        yield from read_value(scanner, sink, level + 1)
        sign = yield from scanner.expect(",", closer)
        if sign == ",":
            sink(", ")
    sink(closer)


def _read_scalar(scanner: Scanner, sink: Sink) -> Reading[None]:
    if (yield from scanner.accept(QUOTE)):
        sink('"')
        if not (yield from scanner.until((QUOTE,), lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]))):
            raise Malformed
        sink('"')
    elif word := (yield from scanner.accept(*PYTHON_WORDS)):
        sink(PYTHON_WORDS[word])
    else:
        yield from scanner.json_text(sink)


def _read_key(scanner: Scanner, sink: Sink) -> Reading[None]:
    yield from scanner.space()
    if (yield from scanner.sees(QUOTE, '"')):
        yield from _read_scalar(scanner, sink)
    else:
        sink(json.dumps((yield from scanner.run(_BARE_KEY)).rstrip(), ensure_ascii=False))
    yield from scanner.expect(":")
    sink(": ")


def with_quoted_keys(value: Any) -> Any:
    """Templates write every key bare, even one that would then read as something else."""
    if isinstance(value, dict):
        return {"".join(_key_parts(key)): with_quoted_keys(item) for key, item in value.items()}
    return [with_quoted_keys(item) for item in value] if isinstance(value, list) else value


def _key_parts(key: str) -> tuple[str, ...]:
    return (key,) if key and key == key.strip() and _BARE_KEY.fullmatch(key) else (QUOTE, key, QUOTE)


class ValueGrammar:
    """Holds one function's arguments to its schema. What the notation's rules cannot enforce is written as JSON."""

    def __init__(self, grammar: Grammar, function: Function) -> None:
        self._grammar, self._function = grammar, function
        self._known: dict[tuple[str, int], str] = {}  # Many parameters may refer to one definition.

    def arguments(self) -> str:
        """Without their braces."""
        return self._members(self._function["parameters"], 0)

    def _value(self, schema: object, level: int) -> str:
        """Empty if the schema allows nothing."""
        key = json.dumps(schema), level
        if key not in self._known:
            options = [self._option(option, level) for option in alternatives(schema, self._function["parameters"])]
            self._known[key] = self._grammar.either(options) if options else ""
        return self._known[key]

    def _option(self, option: Schema, level: int) -> str:
        grammar, kind = self._grammar, option.get("type")
        if "const" in option:
            value = option["const"]
            return grammar.literal(QUOTE, value, QUOTE) if kind == "string" else grammar.literal(json.dumps(value))
        if kind is None:
            return grammar.recursive("any_value", self._any_value)
        if kind == "string":
            return self._string(*bounds(option, "Length"))
        if level < _MOST_GRAMMAR_LEVELS:
            if kind == "object" and option.keys() <= _OBJECT_KEYWORDS:
                return f'"{{" {self._members(option, level)} "}}"'
            is_plain_array = kind == "array" and option.keys() <= _ARRAY_KEYWORDS
            if is_plain_array and (item := self._value(option.get("items"), level + 1)):
                return f'"[" {_repeated(item, *bounds(option, "Items"))} "]"'
        return json_value_grammar(grammar, option, self._function)

    def _string(self, least: int = 0, most: int | None = None) -> str:
        return f"{self._grammar.literal(QUOTE)} {self._grammar.text_until(QUOTE, least, most)}"

    def _any_value(self, itself: str) -> str:
        scalar = self._grammar.json({"type": ["number", "boolean", "null"]})
        return f'{scalar} | {self._string()} | "[" {_repeated(itself)} "]" | "{{" {_any_members(itself)} "}}"'

    def _members(self, schema: Schema, level: int) -> str:
        properties, required = properties_of(schema), required_keys(schema)
        if "properties" not in schema and not required:
            value = self._value(schema.get("additionalProperties"), level + 1)
            return _any_members(value) if value else ""
        members = []
        for key in sorted(properties.keys() | required.keys(), key=lambda key: (key.lower(), key)):  # as Jinja sorts
            if value := self._value(properties.get(key), level + 1):
                members.append((f"{self._grammar.literal(*_key_parts(key), ':')} {value}", key in required))
        if not members:
            return ""
        expression, is_required = self._some_of(members)
        return expression if is_required else f"({expression})?"

    def _some_of(self, members: list[tuple[str, bool]]) -> tuple[str, bool]:
        """One or more of them, in order and between commas, and whether any is required.

        Halving keeps the rules few and shallow, even for a thousand optional members.
        """
        if len(members) == 1:
            return members[0]
        left, needs_left = self._some_of(members[: len(members) // 2])
        right, needs_right = self._some_of(members[len(members) // 2 :])
        from_left = f'{left} ("," {right}){"" if needs_right else "?"}'
        return self._grammar.either([from_left] if needs_left else [from_left, right]), needs_left or needs_right


def _any_members(value: str) -> str:
    return _repeated(rf"/[^\s{_NOT_IN_KEY}][^{_NOT_IN_KEY}]*:/ {value}")


def _repeated(item: str, least: int = 0, most: int | None = None) -> str:
    """So many of `item`, between commas."""
    if most == 0:
        return ""
    count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    items = item if most == 1 else f'{item} ("," {item}){count}'
    return items if least > 0 else f"({items})?"
