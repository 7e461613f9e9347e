"""Formats whose calls are JSON objects with a name and arguments: Qwen3's, Granite 3's and Mixtral's."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from jax_moe_offload.conversation.chat_formats.base import Format, Function, Message
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn, parse_json


class Qwen3(Format):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>` for each call."""

    openers: tuple[str, ...] = ("<tool_call>",)
    markers = ("</tool_call>",)

    def read_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        """Takes a list as well as one object, since small models mix the two up."""
        is_list = yield from scanner.next_of("[")
        yield from _read_call(scanner, turn)
        while is_list and (yield from scanner.expect(",", "]")) == ",":
            yield from _read_call(scanner, turn)
        yield from scanner.next_of("</tool_call>")

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        start = grammar.literal("<tool_call>", "\n", _start_of_call(function))
        end = grammar.literal("}\n", "</tool_call>")
        return f"{start} {grammar.arguments(function)} {end}"


class _CallList(Qwen3):
    """An opener, and then one JSON list of all the calls."""

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        return f'{grammar.literal(_start_of_call(function))} {grammar.arguments(function)} "}}"'

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        opener = grammar.either(map(grammar.literal, self.openers))
        more = "" if only_one else f'(", " {call})*'
        return f'{opener} " "? "[" {call} {more} "]"'


class Granite(_CallList):
    openers = ("<|tool_call|>", "<tool_call>")  # The 1B model writes the second, as plain text.

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        role = "tool_response" if "tool_response" in self.source else "tool"  # Granite 3.0 has its own name for it.
        return [message | {"role": role} if message["role"] == "tool" else message for message in messages]

    def write_calls(self, calls: Sequence[Function]) -> str:
        return self.openers[0] + json.dumps(calls, ensure_ascii=False)


class Mixtral(_CallList):
    openers = ("[TOOL_CALLS]",)

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Its templates refuse an id that is not nine letters or digits."""
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call["id"])
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message["tool_call_id"])
        return messages


def read_arguments(scanner: Scanner, turn: Turn) -> Reading[None]:
    """Streams the JSON arguments of the open call, and ends it."""
    yield from scanner.space()
    if (yield from scanner.peek()) == "{":
        yield from scanner.json_text(turn.write_arguments)
    else:
        turn.write_arguments(_as_object((yield from _read_value(scanner))))
    turn.end_call()


def _read_call(scanner: Scanner, turn: Turn) -> Reading[None]:
    """The arguments stream if the name has come before them, as it does in every template."""
    yield from scanner.expect("{")
    named, early_arguments = False, None
    while True:
        key = yield from _read_value(scanner)
        yield from scanner.expect(":")
        if key == "name" and not named:
            turn.start_call((yield from _read_value(scanner)))
            named = True
        elif key not in ("arguments", "parameters"):
            yield from _read_value(scanner)
        elif turn.open_call is not None:
            yield from read_arguments(scanner, turn)
        else:
            early_arguments = yield from _read_value(scanner)
        if (yield from scanner.expect(",", "}")) == "}":
            break
    if not named:
        raise Malformed
    if turn.open_call is not None:
        turn.write_arguments(_as_object(early_arguments))
        turn.end_call()


def _read_value(scanner: Scanner) -> Reading[Any]:
    pieces: list[str] = []
    yield from scanner.json_text(pieces.append)
    return parse_json("".join(pieces))


def _as_object(arguments: Any) -> str:
    """A model may leave its arguments out, or put their JSON inside a string."""
    value = parse_json(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    if not isinstance(value, dict):
        raise Malformed
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _start_of_call(function: Function) -> str:
    return f'{{"name": "{function["name"]}", "arguments": '


def _short_id(call_id: str) -> str:
    return call_id if re.fullmatch("[0-9A-Za-z]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
