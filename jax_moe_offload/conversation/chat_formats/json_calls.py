"""Formats whose calls are JSON objects with a name and arguments: Qwen3's, Granite 3's and Mixtral's."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat, Function, Message
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_arguments import read_arguments, read_stored_arguments
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn, parse_json
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.chat_formats.values import ValueReader
from jax_moe_offload.conversation.schema.model import Schema

_CALL_KEYS = "name", "id", "type"  # beside that of the arguments


class Qwen3(ChatFormat):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>` for each call."""

    openers: tuple[str, ...] = ("<tool_call>",)
    closers = ("</tool_call>",)
    continuers = (",", "{")

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        """Takes a list as well as one object, since small models mix the two up."""
        yield from scanner.next_of("[", ",")
        yield from read_json_call(scanner, turn, self)

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        return "[", "{"

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        start = grammar.literal("<tool_call>", "\n", _start_of_call(name))
        end = grammar.literal("}\n", "</tool_call>")
        return f"{start} {JsonGrammar(grammar).value(arguments)} {end}"


class _CallList(Qwen3):
    """An opener, and then one JSON list of all the calls."""

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        return f'{grammar.literal(_start_of_call(name))} {JsonGrammar(grammar).value(arguments)} "}}"'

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
        return with_short_ids(messages)


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse an id that is not nine letters or digits."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = _short_id(call["id"])
        if message["role"] == "tool":
            message["tool_call_id"] = _short_id(message["tool_call_id"])
    return messages


def read_json_call(scanner: Scanner, turn: Turn, chat_format: ChatFormat) -> Reading[None]:
    """The arguments stream if the name has come before them, as it does in every template."""
    reader = ValueReader(scanner)
    call: ArgumentWriter | None = None
    early_arguments: str | None = None

    def read_entry(is_first: bool) -> Reading[None]:
        nonlocal call, early_arguments
        key = yield from reader.key()
        if turn.is_guess and key not in (*_CALL_KEYS, *chat_format.argument_keys):
            raise Malformed  # It may be any JSON, such as the definition of a tool.
        if key in chat_format.argument_keys and call is not None and turn.open_call is not None:
            yield from read_arguments(scanner, call, chat_format, enclosing="}")
            return
        value = yield from reader.whole()
        if key in chat_format.argument_keys:
            early_arguments = value
        elif key == "name" and call is None and isinstance(name := parse_json(value), str):
            call = ArgumentWriter(turn, name, bare=False)

    yield from scanner.expect("{")
    try:
        yield from reader.entries("}", read_entry)
    except Malformed:
        if call is None or turn.open_call is not None:  # Once the arguments are whole, only a brace can be missing.
            raise
        return
    if call is None or (turn.is_guess and turn.open_call is not None and early_arguments is None):
        raise Malformed
    if turn.open_call is not None:
        read_stored_arguments(early_arguments or "null", call)
    while (yield from scanner.attempt(scanner.next_of("}", "]"))):
        pass


def _start_of_call(name: str) -> str:
    return f'{{"name": "{name}", "arguments": '


def _short_id(call_id: str) -> str:
    return call_id if re.fullmatch("[0-9A-Za-z]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
