"""Gemma 4's format: reasoning in a thought channel, and `<|tool_call>call:f{k:v}<tool_call|>` for each call."""

from jax_moe_offload.conversation.chat_formats.base import Format, Function, Message
from jax_moe_offload.conversation.chat_formats.call_ids import with_call_ids
from jax_moe_offload.conversation.chat_formats.gemma_values import QUOTE, ValueGrammar, read_value, with_quoted_keys
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Turn

BEGIN, END = "<|tool_call>", "<tool_call|>"


class Gemma(Format):
    think, end_think, think_label = "<|channel>", "<channel|>", "thought"
    openers = (BEGIN,)
    markers = (END, QUOTE)
    stop_markers = ("<|tool_response>", "<turn|>")  # Results go inside the model's turn, so it stops where one begins.
    text_is_content = True

    def read_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        yield from scanner.expect("call:")
        name = yield from scanner.name()
        yield from scanner.space()
        if not (yield from scanner.sees("{")):
            raise Malformed
        turn.start_call(name)
        yield from read_value(scanner, turn.write_arguments)
        turn.end_call()
        yield from scanner.next_of(END)

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        start = grammar.literal(BEGIN, f"call:{function['name']}{{")
        return f"{start} {ValueGrammar(grammar, function).arguments()} {grammar.literal('}', END)}"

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


def _calling_turn(message: Message) -> Message:
    """The template would put its content after the results and end the turn there, so that becomes reasoning."""
    for call in message["tool_calls"]:
        call["function"]["arguments"] = with_quoted_keys(call["function"]["arguments"])
    reasoning = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return message | {"content": "", "reasoning_content": reasoning}
