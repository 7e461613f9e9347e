"""Kimi-K2's format. It is laid out as DeepSeek's, but a call begins with its id: `functions.name:number`."""

import re
from collections.abc import Iterable

from jax_moe_offload.conversation.chat_formats.base import Message
from jax_moe_offload.conversation.chat_formats.call_ids import with_call_ids
from jax_moe_offload.conversation.chat_formats.deepseek import CallSection
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.model import Schema

BEGIN_CALLS, BEGIN, SEPARATOR, END, END_CALLS = (
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
_PREFIX = "functions."


class Kimi(CallSection):
    openers, markers, closers = (BEGIN_CALLS, BEGIN), (SEPARATOR,), (END, END_CALLS)
    stop_markers = ("<|im_end|>",)

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        return (_PREFIX,)

    def name_in(self, header: str) -> str:
        return re.sub(r":\d+$", "", header.removeprefix(_PREFIX))

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        start = grammar.literal(BEGIN, f"{_PREFIX}{name}:")
        rest = f"{grammar.literal(SEPARATOR)} {JsonGrammar(grammar).value(arguments)} {grammar.literal(END)}"
        return f"{start} /[0-9]{{1,8}}/ {rest}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """The model imitates earlier ids, and an id is the only place where it names the tool."""
        each_turn = "loop.index0" in self.source  # Such a template numbers the calls itself, but not their results.
        return with_call_ids(messages, lambda name, number: f"{_PREFIX}{name}:{number}", each_turn)
