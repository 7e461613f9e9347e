"""What most formats share: reasoning inside `<think>`, then content, with tool calls after a marker."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_moe_offload.conversation.chat_formats.grammar import ANY_TEXT, Grammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed, Reading, Scanner
from jax_moe_offload.conversation.chat_formats.turn import Expected, Stopped, ToolCall, Turn
from jax_moe_offload.conversation.chat_formats.value_grammar import JsonGrammar
from jax_moe_offload.conversation.schema.model import Schema

Message = dict[str, Any]
Function = Mapping[str, Any]  # OpenAI's, always with a name, a description and parameters

_GAP = "/[ \\n]{1,3}/?"  # MiniMax-M2 puts three newlines between its reasoning and a call.


class ChatFormat:
    """How a family writes the assistant's turn. This base class has no tool calls, and subclasses add them.

    A *tentative* call is one in the reasoning. It counts only if the answer ends with that reasoning.
    """

    think, end_think = "<think>", "</think>"
    think_label = ""  # a word after `think` that is no part of the reasoning
    openers: tuple[str, ...] = ()  # Each begins a run of tool calls.
    closers: tuple[str, ...] = ()  # They follow a call.
    continuers: tuple[str, ...] = ()  # Each begins a further call of the same run.
    markers: tuple[str, ...] = ()  # any other markers, which a tokenizer may have as single tokens
    stop_markers: tuple[str, ...] = ()  # They end the turn, whether or not the checkpoint lists them as stop ids.
    argument_keys: tuple[str, ...] = ("arguments", "parameters")  # of a call in JSON
    text_is_content = False  # `Reply.text` is only the content, as the rest is unreadable without special tokens.

    def __init__(self, template_source: str) -> None:
        self.source = template_source

    @property
    def has_tools(self) -> bool:
        return bool(self.openers)

    @property
    def all_markers(self) -> tuple[str, ...]:
        return self.think, self.end_think, *self.openers, *self.closers, *self.markers, *self.stop_markers

    # The answer

    def read(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        prompt_end = turn.expected.prompt_end.rstrip()
        opened = yield from scanner.attempt(scanner.next_of(self.think))
        if opened and self.think_label:
            yield from scanner.accept(self.think_label)
        if opened or prompt_end.endswith(self.think + self.think_label):
            turn.reasoning.trim()
            tentative, text = yield from scanner.within(self.end_think, lambda inner: self._read_reasoning(inner, turn))
            if (yield from scanner.ends_or_sees()):
                turn.add_calls(tentative)
            else:
                turn.reasoning.write(text)
        elif prompt_end.endswith(self.end_think):
            yield from scanner.space()
        # The strings of an answer in JSON may spell a marker.
        is_json = turn.expected.json_schema is not None and not (yield from scanner.ahead(self._sees_call(scanner)))
        yield from self.read_content(scanner, turn, ()) if is_json else self._read_content_and_calls(scanner, turn)
        if not turn.calls and turn.open_call is None:
            turn.content.flush()

    def read_content(self, scanner: Scanner, turn: Turn, ends: tuple[str, ...]) -> Reading[str | None]:
        """Reads content up to one of `ends`, which it returns and leaves unread. Raises `Stopped` at a stop string."""
        stops = turn.expected.stops
        while (found := (yield from scanner.up_to(ends, turn.content.write, stops))) in stops:
            # White space before a call belongs to the format.
            if not (found.isspace() and turn.takes_calls and (yield from scanner.ahead(self._sees_call(scanner)))):
                raise Stopped(found)
            turn.content.write((yield from scanner.space()))
        return found

    def read_call(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        """Reads one call, whose opener has been read already, or raises `Malformed`."""
        raise NotImplementedError

    def bare_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        """What a call to one of these tools begins with if the model leaves out the opener."""
        return self.continuers

    def _read_reasoning(self, scanner: Scanner, turn: Turn) -> Reading[tuple[list[ToolCall], str]]:
        """Returns the last run of tentative calls, and their text if it ends the reasoning and so was held back."""
        tentative: list[ToolCall] = []
        starts = self._starts(turn)
        while (yield from scanner.up_to(starts, turn.reasoning.write)):
            place, run = scanner.place, []
            while calls := (yield from self._guess_calls(scanner, turn)):
                run += calls
                yield from scanner.space()
            if run and scanner.exhausted:
                return run, scanner.since(place)
            if run or (yield from scanner.sees(*self.openers)):
                tentative = run
            turn.reasoning.write(scanner.since(place) if run else (yield from scanner.character()))
        return tentative, ""

    def _read_content_and_calls(self, scanner: Scanner, turn: Turn) -> Reading[None]:
        starts = self._starts(turn)
        while (yield from self.read_content(scanner, turn, starts if turn.takes_calls else ())):
            place = scanner.place
            if (yield from scanner.sees(*self.openers)):
                yield from self._read_calls(scanner, turn)
            else:
                turn.add_calls((yield from self._guess_calls(scanner, turn)) or [])
            if scanner.place > place:
                turn.content.trim()
            elif stop := (yield from scanner.sees(*turn.expected.stops)):
                raise Stopped(stop)
            else:
                turn.content.write((yield from scanner.character()))

    def _starts(self, turn: Turn) -> tuple[str, ...]:
        return (*self.openers, *self.bare_starts(turn.expected.tools)) if turn.takes_calls else ()

    def _sees_call(self, scanner: Scanner) -> Reading[str | None]:
        return scanner.next_of(*self.openers)

    def _read_calls(self, scanner: Scanner, turn: Turn) -> Reading[bool]:
        """Reads consecutive calls until one is malformed. Returns whether a closer ends them."""
        while (yield from scanner.attempt(self._read_one(scanner, turn))):
            is_closed = False
            while (yield from scanner.attempt(scanner.next_of(*self.closers))):
                is_closed = True
            if is_closed or not (yield from scanner.ahead(scanner.next_of(*self.continuers))):
                return is_closed
        return False

    def _read_one(self, scanner: Scanner, turn: Turn) -> Reading[bool]:
        while (yield from scanner.next_of(*self.openers)):
            pass
        try:
            yield from self.read_call(scanner, turn)
        except Malformed:
            # Half a call that a limit cut off is dropped, and not shown as text.
            return scanner.exhausted and scanner.cut_short and not turn.is_guess
        return True

    def _guess_calls(self, scanner: Scanner, turn: Turn) -> Reading[list[ToolCall] | None]:
        """Reads calls that may prove to be text, and so do not stream: tentative ones, and those without an opener."""

        def read() -> Reading[list[ToolCall] | None]:
            guess, is_opened = Turn(turn.expected, is_guess=True), (yield from scanner.sees(*self.openers))
            is_closed = yield from self._read_calls(scanner, guess)
            if guess.open_call is not None or not guess.calls:
                return None
            # A call with no tag at either end, and more text after it, is a quotation.
            is_meant = is_opened or is_closed or (yield from scanner.ahead(scanner.ends_or_sees(*self.openers)))
            return guess.calls if is_meant else None

        return (yield from scanner.attempt(read())) if scanner.may_guess else None

    # Its grammar

    def grammar(self, grammar: Grammar, expected: Expected, content: Schema | None) -> str:
        """The expression for a whole answer. `content` is the normal form of `expected.json_schema`."""
        options = [] if content is None else [JsonGrammar(grammar).value(content)]
        if expected.tools:
            call = grammar.either(self.call_grammar(grammar, name, expected.schema_of(name)) for name in expected.tools)
            calls = self.text_and_calls_grammar if expected.allows_any_content else self.calls_grammar
            options.append(calls(grammar, call, expected.one_call))
        return self._behind_reasoning(grammar, expected, grammar.either(options))

    def _behind_reasoning(self, grammar: Grammar, expected: Expected, answer: str) -> str:
        """The grammar of any reasoning, followed by `answer`.

        A model that makes its call inside the reasoning then wants to stop, and may loop if it cannot. So it may stop
        there if any answer will do. Otherwise it may not begin a call there.
        """
        prompt_end, text = expected.prompt_end.rstrip(), ANY_TEXT
        if expected.tools and not expected.allows_any_content:
            text = grammar.text_without(filter(grammar.is_token, self.openers))
        closed = f"{grammar.text_until(self.end_think, text)} {_GAP} {answer}"
        reasoned = grammar.either([closed, ANY_TEXT] if expected.allows_any_content else [closed])
        if prompt_end.endswith(self.think + self.think_label):
            return reasoned
        if prompt_end.endswith(self.end_think):
            return f"{_GAP} {answer}"
        if self.end_think in self.source:
            return f"{_GAP} ({grammar.literal(self.think, self.think_label)} {reasoned} | {answer})"
        return answer

    def call_grammar(self, grammar: Grammar, name: str, arguments: Schema) -> str:
        raise NotImplementedError

    def calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        return call if only_one else f'{call} ("\\n" {call})*'

    def text_and_calls_grammar(self, grammar: Grammar, call: str, only_one: bool) -> str:
        """Optional text, then optional calls.

        llguidance's lexer never backtracks, so after text only an opener that is a token can begin a call.
        """
        text = grammar.literal(grammar.text_without(self.openers))
        return f"{text}? ({self.calls_grammar(grammar, call, only_one)})?"

    # The prompt

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Converts messages from OpenAI's shapes to those that the family's templates take."""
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
