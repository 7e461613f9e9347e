"""Mistral's newer format: `[THINK]...[/THINK]`, the content, and `[TOOL_CALLS]name[ARGS]{...}` for each call."""

from collections.abc import Iterable

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat, Message
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_arguments import read_arguments
from jax_moe_offload.conversation.chat_formats.json_calls import with_short_ids
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.model import Schema

BEGIN, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(ChatFormat):
    think, end_think = "[THINK]", "[/THINK]"
    openers, markers = (BEGIN,), (CALL_ID, ARGUMENTS)

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        name = yield from scanner.name()
        if (yield from scanner.accept(CALL_ID)):
            yield from scanner.name()
        if not (yield from scanner.next_of(ARGUMENTS)) and (turn.is_guess or not (yield from scanner.sees("{"))):
            raise Malformed
        call, followers = ArgumentWriter(turn, name, bare=False), self.bare_starts(turn.expected.tools)
        yield from read_arguments(scanner, call, self, followers=followers)

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(names)

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        start = grammar.literal(BEGIN, name, ARGUMENTS)
        if CALL_ID in self.source:
            start = f"{grammar.literal(BEGIN, name, CALL_ID)} /[0-9A-Za-z]{{9}}/ {grammar.literal(ARGUMENTS)}"
        return f"{start} {JsonGrammar(grammar).value(arguments)}"

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return call if only_one else f"{call}+"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Its templates may have no key for the reasoning, and refuse an answer that is an empty string."""
        hides_reasoning = self.think in self.source and "reasoning_content" not in self.source
        for message in (message for message in messages if message["role"] == "assistant"):
            if hides_reasoning and (reasoning := message.get("reasoning_content")):
                message["content"] = f"{self.think}{reasoning}{self.end_think}{message['content']}"
            if not (message["content"] or "tool_calls" in message):
                message["content"] = [{"type": "text", "text": ""}]
        return with_short_ids(messages)
