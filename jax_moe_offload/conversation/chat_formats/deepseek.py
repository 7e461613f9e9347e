"""DeepSeek-V3.1's format: its own tokens around each call's name and JSON arguments."""

import json
from collections.abc import Iterable, Sequence

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat, Function
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_arguments import read_arguments
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.model import Schema

BEGIN_CALLS, BEGIN, SEPARATOR, END, END_CALLS = (
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)


class CallSection(ChatFormat):
    """A section of calls, each between markers of its own. Either marker at the start will do to open it."""

    openers: tuple[str, str]  # of the section, and of a call
    closers: tuple[str, str]  # of a call, and of the section
    markers: tuple[str]  # before the arguments

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        header = yield from scanner.name()
        if not (yield from scanner.next_of(*self.markers)) and (turn.is_guess or not (yield from scanner.sees("{"))):
            raise Malformed
        yield from read_arguments(scanner, ArgumentWriter(turn, self.name_in(header), bare=False), self)

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(names)

    def name_in(self, header: str) -> str:
        """The tool's name, from the text before a call's arguments."""
        return header

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return f"{grammar.literal(self.openers[0])} {call}{'' if only_one else '+'} {grammar.literal(self.closers[1])}"


class DeepSeek(CallSection):
    openers, markers, closers = (BEGIN_CALLS, BEGIN), (SEPARATOR,), (END, END_CALLS)

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        start = grammar.literal(BEGIN, name, SEPARATOR)
        return f"{start} {JsonGrammar(grammar).value(arguments)} {grammar.literal(END)}"

    def describe_tools(self, functions: Sequence[Function]) -> str:
        entries = "".join(
            f"### {function['name']}\nDescription: {function['description']}\n\n"
            f"Parameters: {json.dumps(function['parameters'], ensure_ascii=False)}\n\n"
            for function in functions
        )
        return (
            f"## Tools\nYou have access to the following tools:\n\n{entries}"
            "To use tools, write exactly this, with the tool's name and its arguments as a JSON object:\n"
            f"{BEGIN_CALLS}{BEGIN}name{SEPARATOR}arguments{END}{END_CALLS}\n"
            "Further calls follow the first directly, before the last marker."
        )
