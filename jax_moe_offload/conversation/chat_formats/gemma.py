"""Gemma 4's format: reasoning in a thought channel, and `<|tool_call>call:f{k:v}<tool_call|>` for each call."""

import json

from jax_moe_offload.conversation.chat_formats.arguments import ArgumentWriter
from jax_moe_offload.conversation.chat_formats.base import ChatFormat, Function, Message
from jax_moe_offload.conversation.chat_formats.call_ids import with_call_ids
from jax_moe_offload.conversation.chat_formats.gemma_values import QUOTE, GemmaGrammar, with_quoted_keys
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_arguments import read_arguments
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn
from jax_moe_offload.conversation.schema.inlining import inlined, one_object
from jax_moe_offload.conversation.schema.keywords import Part
from jax_moe_offload.conversation.schema.model import Schema

BEGIN, END = "<|tool_call>", "<tool_call|>"


class Gemma(ChatFormat):
    think, end_think, think_label = "<|channel>", "<channel|>", "thought"
    openers, continuers, closers, markers = (BEGIN,), ("call:",), (END,), (QUOTE,)
    stop_markers = ("<|tool_response>", "<turn|>")  # Results go inside the model's turn, so it stops where one begins.
    text_is_content = True

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        yield from scanner.next_of("call:")
        name = yield from scanner.name()
        yield from scanner.space()
        if not (yield from scanner.sees("{")):
            raise Malformed
        yield from read_arguments(scanner, ArgumentWriter(turn, name, bare=False), self, raw_quote=QUOTE)

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        start = grammar.literal(BEGIN, f"call:{name}{{")
        return f"{start} {GemmaGrammar(grammar).arguments(arguments)} {grammar.literal('}', END)}"

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return call if only_one else f"{call}+"

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """The template finds a result's tool by its id, and leaves the model's turn open after the last result."""
        adapted: list[Message] = []
        for message in with_call_ids(messages, lambda _, number: str(number)):
            if message["role"] == "user" and adapted and adapted[-1]["role"] == "tool":
                adapted.append({"role": "assistant", "content": ""})  # It closes that turn.
            adapted.append(_calling_turn(message) if "tool_calls" in message else message)
        return adapted

    def adapt_function(self, function: Function) -> Function:
        return {**function, "parameters": inlined(function["parameters"], _one_type)}


def _one_type(options: list[Part]) -> Part:
    """The template has no unions. It is shown the option with the most structure, and the others in words."""
    objects = [option for option in options if option.get("type") == "object"]
    others = [option for option in options if option.get("type") != "object"]
    arrays_first = sorted(others, key=lambda option: option.get("type") != "array")
    shown, *rest = [one_object(objects, _one_type), *others] if objects else arrays_first
    words = [f"Or: {json.dumps(option, ensure_ascii=False)}" for option in rest]
    return shown | {"description": " ".join(filter(None, [str(shown.get("description", "")), *words]))}


def _calling_turn(message: Message) -> Message:
    """Moves the text beside calls into the reasoning. The template would put it after the results, and end the turn."""
    for call in message["tool_calls"]:
        call["function"]["arguments"] = with_quoted_keys(call["function"]["arguments"])
    reasoning = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return message | {"content": "", "reasoning_content": reasoning}
