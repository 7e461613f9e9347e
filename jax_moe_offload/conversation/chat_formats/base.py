"""What most formats share: reasoning inside `<think>`, then content, with tool calls after a marker."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Channel, Expected, Turn

Message = dict[str, Any]
Function = Mapping[str, Any]  # OpenAI's, always with a name, a description and parameters

_GAP = "/[ \\n]{1,3}/?"  # MiniMax-M2 puts three newlines between its reasoning and a call.


class Format:
    """How a family writes the assistant's turn. This one has no tool calls, and subclasses add them."""

    think, end_think = "<think>", "</think>"
    think_label = ""  # a word after `think` that is no part of the reasoning
    openers: tuple[str, ...] = ()  # Each begins a run of tool calls.
    markers: tuple[str, ...] = ()  # the others that a tokenizer may have as tokens
    stop_markers: tuple[str, ...] = ()  # They end the turn, whether or not the checkpoint lists them as stop ids.
    text_is_content = False  # Without its special tokens, the rest of what the model writes would make no sense.

    def __init__(self, template_source: str) -> None:
        self.source = template_source

    @property
    def has_tools(self) -> bool:
        return bool(self.openers)

    @property
    def all_markers(self) -> tuple[str, ...]:
        return self.think, self.end_think, *self.openers, *self.markers, *self.stop_markers

    # The answer

    def read(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        prompt_end = turn.expected.prompt_end.rstrip()
        turn.content.write((yield from scanner.space()))
        if prompt_end.endswith(self.end_think):
            turn.content.trim()
        opened = yield from scanner.accept(self.think)
        if opened and self.think_label:
            yield from scanner.accept(self.think_label)
        if opened or prompt_end.endswith(self.think + self.think_label):
            turn.content.trim()
            turn.reasoning.trim()
            # A grammar does not reach into the reasoning, so a call there would escape it.
            takes_calls = not turn.expected.constrained
            yield from self._read_text(scanner, turn, turn.reasoning, (self.end_think,), takes_calls)
            yield from scanner.space()
        if turn.expected.json_schema is not None and not (yield from scanner.sees(*self.openers)):
            yield from scanner.until((), turn.content.write)  # Its strings may spell a marker.
        yield from self._read_text(scanner, turn, turn.content, (), True)
        if not turn.calls and turn.open_call is None:
            turn.content.flush()

    def read_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        """Reads what follows an opener, or raises `Malformed`."""
        raise NotImplementedError

    def _read_text(
        self, scanner: Scanner, turn: Turn, channel: Channel, closers: tuple[str, ...], calls: bool
    ) -> Reading[None]:
        while True:
            openers = self.openers if calls and turn.takes_calls else ()
            opener = yield from scanner.until(closers + openers, channel.write)
            if opener not in openers:
                return
            scanner.taken()
            before = len(turn.calls)
            try:
                yield from self.read_calls(scanner, turn)
                turn.content.trim()
            except Malformed:
                is_unfinished = scanner.exhausted and turn.cut_short
                if not is_unfinished and (turn.open_call is not None or len(turn.calls) == before):
                    channel.write(scanner.shown(opener) + scanner.taken())

    # Its grammar

    def grammar(self, grammar: Grammar, expected: Expected) -> str:
        """The expression for a whole answer."""
        options = [] if expected.required or expected.json_schema is None else [grammar.json(expected.json_schema)]
        if expected.tools:
            call = grammar.either(self.call_grammar(grammar, function) for function in expected.tools.values())
            calls = self.calls_grammar(grammar, call, expected.one_call)
            if expected.allows_any_content:
                # The lexer never goes back, so only an opener that is a token can follow text. Any may come first.
                calls = f"{grammar.text_without(self.openers)}? ({calls})?"
            options.append(calls)
        return f"{self.reasoning_grammar(grammar, expected.prompt_end.rstrip())} {grammar.either(options)}"

    def reasoning_grammar(self, grammar: Grammar, prompt_end: str) -> str:
        if prompt_end.endswith(self.think + self.think_label):
            return f"{grammar.text_until(self.end_think)} {_GAP}"
        if prompt_end.endswith(self.end_think):
            return _GAP
        if self.end_think in self.source:
            start = grammar.literal(self.think, self.think_label)
            return f"{_GAP} ({start} {grammar.text_until(self.end_think)} {_GAP})?"
        return ""

    def call_grammar(self, grammar: Grammar, function: Function) -> str:
        raise NotImplementedError

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return call if only_one else f'{call} ("\\n" {call})*'

    # The prompt

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """From OpenAI's shapes to those that the family's templates take."""
        return messages

    def adapt_function(self, function: Function) -> Function:
        return function

    def write_unfinished(self, prompt: str, reasoning: str, content: str) -> str:
        """The start of an answer to `prompt`. Without content, it ends inside the reasoning."""
        opener = self.think + self.think_label
        if prompt.rstrip().endswith(opener):
            start, gap = "", "\n" * prompt.endswith("\n")
        elif reasoning and self.end_think in self.source and not prompt.rstrip().endswith(self.end_think):
            gap = "\n" * bool(self.think_label)
            start = opener + gap
        else:
            return content
        return start + reasoning + (content and f"{gap}{self.end_think}{'' if self.think_label else 2 * gap}{content}")

    def write_calls(self, calls: Sequence[Function]) -> str | None:
        """For a template that leaves out `tool_calls`: their text, from each one's name and arguments."""
        return None

    def describe_tools(self, functions: Sequence[Function]) -> str | None:
        """For a template that leaves out `tools`: an addition to the system message."""
        return None
