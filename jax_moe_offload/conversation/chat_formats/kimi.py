"""Kimi-K2's format. It is laid out as DeepSeek's, but a call begins with its id: `functions.name:number`."""

import re

from jax_moe_offload.conversation.chat_formats.base import Function, Message
from jax_moe_offload.conversation.chat_formats.call_ids import with_call_ids
from jax_moe_offload.conversation.chat_formats.deepseek import CallSection
from jax_moe_offload.conversation.chat_formats.grammar import Grammar

BEGIN_CALLS, BEGIN, SEPARATOR, END, END_CALLS = (
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
_PREFIX = "functions."


class Kimi(CallSection):
    openers = (BEGIN_CALLS,)
    markers = (BEGIN, SEPARATOR, END, END_CALLS)
    stop_markers = ("<|im_end|>",)

    def name_in(self, header: str) -> str:
        return re.sub(r":\d+$", "", header.removeprefix(_PREFIX))

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        start = grammar.literal(BEGIN, f"{_PREFIX}{function['name']}:")
        arguments = f"{grammar.literal(SEPARATOR)} {grammar.arguments(function)} {grammar.literal(END)}"
        return f"{start} /[0-9]{{1,8}}/ {arguments}"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """The model imitates earlier ids, and an id is the only place where it names the tool."""
        each_turn = "loop.index0" in self.source  # Such a template numbers the calls itself, but not their results.
        return with_call_ids(messages, lambda name, number: f"{_PREFIX}{name}:{number}", each_turn)
