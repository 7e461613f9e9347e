"""DeepSeek-V3.1's format: its own tokens around each call's name and JSON arguments."""

import json
from collections.abc import Sequence

from jax_moe_offload.conversation.chat_formats.base import Format, Function
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_calls import read_arguments
from jax_moe_offload.conversation.chat_formats.scanner import Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn

BEGIN_CALLS, BEGIN, SEPARATOR, END, END_CALLS = (
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)


class CallSection(Format):
    """An opener, each call between its own markers, and a closer."""

    markers: tuple[str, str, str, str]  # before a call, before its arguments, after them, and the closer

    def read_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        begin, separator, end, closer = self.markers
        while (yield from scanner.expect(begin, closer)) == begin:
            header = yield from scanner.name()
            yield from scanner.expect(separator)
            turn.start_call(self.name_in(header))
            yield from read_arguments(scanner, turn)
            yield from scanner.next_of(end)

    def name_in(self, header: str) -> str:
        """The tool's name, from the text before a call's arguments."""
        return header

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return f"{grammar.literal(*self.openers)} {call}{'' if only_one else '+'} {grammar.literal(self.markers[-1])}"


class DeepSeek(CallSection):
    openers = (BEGIN_CALLS,)
    markers = (BEGIN, SEPARATOR, END, END_CALLS)

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        start = grammar.literal(BEGIN, function["name"], SEPARATOR)
        return f"{start} {grammar.arguments(function)} {grammar.literal(END)}"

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
