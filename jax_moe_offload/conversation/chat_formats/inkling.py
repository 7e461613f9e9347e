"""Inkling's format. A turn is several messages, and a marker in each says whether it is reasoning, text or a call."""

import functools

from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.json_calls import read_json_call
from jax_moe_offload.conversation.chat_formats.multi_message import MultiMessageFormat
from jax_moe_offload.conversation.chat_formats.scanner import Reading, Scanner, read_whole
from jax_moe_offload.conversation.chat_formats.turn import Expected, Turn
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.model import Schema

START, END, STOP = "<|message_model|>", "<|end_message|>", "<|content_model_end_sampling|>"
THINKING, TEXT, CALL = (f"<|content_{kind}|>" for kind in ("thinking", "text", "invoke_tool_json"))


class Inkling(MultiMessageFormat):
    think, end_think = THINKING, END + START + TEXT
    markers = body_ends = START, END, STOP, THINKING, TEXT, CALL
    closers = END, STOP, START
    stop_markers = (STOP,)
    argument_keys = ("args", *MultiMessageFormat.argument_keys)

    def read(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        while not scanner.exhausted:
            header: list[str] = []  # A call's header names the tool, but so does its JSON.
            kind = yield from scanner.attempt(_read_bare_name(scanner, turn))
            if kind is None:
                kind = yield from scanner.up_to(self.markers, header.append)
                yield from scanner.accept(*self.markers)
            if kind not in (THINKING, TEXT, CALL):
                if (text := "".join(header)).strip() and (kind or not scanner.cut_short):  # text with no marker
                    read_whole(text, functools.partial(self.read_body, turn=turn, is_reasoning=False))
            elif not (
                kind == CALL and turn.takes_calls and (yield from scanner.attempt(self._read_call(scanner, turn)))
            ):
                yield from self.read_body(scanner, turn, kind == THINKING)

    def _read_call(self, scanner: Scanner, turn: Turn) -> Reading[bool]:
        return self.read_call_body(scanner, read_json_call(scanner, turn, self))

    def grammar(self, grammar: Grammar, expected: Expected, content: Schema | None) -> str:
        """Some versions of the template leave the first message's start to the model, and others write it."""
        start, end = grammar.literal(START), grammar.literal(END)
        options = [] if content is None else [f"{grammar.literal(TEXT)} {JsonGrammar(grammar).value(content)} {end}"]
        if expected.tools:
            call = grammar.either(self.call_grammar(grammar, name, expected.schema_of(name)) for name in expected.tools)
            calls = call if expected.one_call else f"{call} ({start} {call})*"
            options.append(calls)
            if expected.allows_any_content:
                options.append(f"{grammar.literal(TEXT)} {grammar.text_until(END)} ({start} {calls})?")
        first = "" if expected.prompt_end.endswith(START) else start
        return f"{first} ({grammar.literal(THINKING)} {grammar.text_until(END)} {start})? {grammar.either(options)}"

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        start = grammar.literal(name, CALL, f'{{"name":"{name}","args":')
        return f"{start} {JsonGrammar(grammar).value(arguments)} {grammar.literal('}', END)}"

    def write_unfinished(self, prompt: str, reasoning: str, content: str) -> str:
        bodies = (kind + body for kind, body in ((THINKING, reasoning), (TEXT, content)) if body)
        text = (END + START).join(bodies)
        return text if prompt.endswith(START) or not text else START + text


def _read_bare_name(scanner: Scanner, turn: Turn) -> Reading[str | None]:
    """A tool's name right before an object begins a call, even without the marker."""
    is_tool = turn.takes_calls and (yield from scanner.name()) in turn.expected.tools
    return CALL if is_tool and (yield from scanner.sees("{")) else None
