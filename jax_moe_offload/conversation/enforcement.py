"""Decides how much of each schema a grammar holds the answer to.

What is strict is enforced whole, or refused by name. Of any other schema, what can be enforced is. A tool that is not
strict is never refused: at worst its arguments are any object.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.grammar import Grammar, Unenforceable
from jax_moe_offload.conversation.chat_formats.turn import Expected
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.model import Schema
from jax_moe_offload.conversation.schema.normalise import NormalForm, normal_form
from jax_moe_offload.engine.constraint import grammar_error
from jax_moe_offload.engine.schemas import checked_schema


def json_grammar(schema: Mapping[str, Any], strict: bool) -> tuple[str, str]:
    """The Lark for an answer that is only JSON, and the argument that asked for it."""
    content = _content(schema, strict)
    try:
        return _lark({}, lambda grammar: JsonGrammar(grammar).value(content)), "json_schema"
    except Unenforceable as error:
        raise _refusal("json_schema", error) from None


def answer_grammar(chat_format: ChatFormat, token_ids: Mapping[str, int], expected: Expected) -> tuple[str, str]:
    """The Lark for the assistant's turn, and the argument that asked for it."""
    has_content = expected.json_schema is not None and not expected.required
    content = _content(expected.json_schema or {}, expected.strict_schema) if has_content else None
    field = "tool_choice" if expected.required else "json_schema" if has_content else "a strict tool"
    for name in filter(expected.is_strict, expected.tools):
        checked_schema(_field(name), expected.tools[name]["parameters"])
        _check(_field(name), expected.form_of(name), strict=True)

    def whole(loose: set[str]) -> str:
        tools = {name: {"parameters": {}} if name in loose else tool for name, tool in expected.tools.items()}
        held = dataclasses.replace(expected, tools=tools) if loose else expected
        return _lark(token_ids, lambda grammar: chat_format.grammar(grammar, held, content))

    def fails_alone(name: str) -> bool:
        try:
            _lark(token_ids, lambda grammar: chat_format.call_grammar(grammar, name, expected.schema_of(name)))
        except Unenforceable as error:
            if expected.is_strict(name):
                raise _refusal(_field(name), error) from None
            return True
        return False

    attempts: list[Callable[[], set[str]]] = [
        set,
        lambda: set(filter(fails_alone, expected.tools)),
        lambda: {name for name in expected.tools if not expected.is_strict(name)},
    ]
    for loose in attempts:
        try:
            return whole(loose()), field
        except Unenforceable as error:
            refusal = _refusal(field, error)
    raise refusal


def _content(schema: Mapping[str, Any], strict: bool) -> Schema:
    form = normal_form(schema, strict)
    _check("json_schema", form, strict)
    return form.schema


def _check(field: str, form: NormalForm, strict: bool) -> None:
    cancellation_point()
    if form.faults:
        raise _refusal(field, form.faults[0])
    if strict and form.gaps:
        raise _refusal(field, f"it has {form.gaps[0]}", "leave that out, or turn strict off")


def _lark(token_ids: Mapping[str, int], start: Callable[[Grammar], str]) -> str:
    cancellation_point()
    grammar = Grammar(token_ids)
    lark = grammar.lark(start(grammar))
    if error := grammar_error(lark):
        raise Unenforceable(error)
    return lark


def _field(name: str) -> str:
    return f"the schema of the strict tool {name}"


def _refusal(field: str, reason: object, fix: str = "simplify or correct the schema") -> ValueError:
    return ValueError(f"{field} cannot be enforced ({reason}); {fix}")
