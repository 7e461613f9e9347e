"""The assistant's turn, as a parser finds it: its parts so far, and the events that tell of them."""

import dataclasses
import io
import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jax_moe_offload.conversation.chat_formats.scanner import Malformed
from jax_moe_offload.conversation.schema.model import ANYTHING, Schema
from jax_moe_offload.conversation.schema.normalise import NormalForm, arguments_form


@dataclasses.dataclass(frozen=True)
class ContentDelta:
    text: str


@dataclasses.dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclasses.dataclass(frozen=True)
class ToolCallStart:
    index: int
    id: str
    name: str


@dataclasses.dataclass(frozen=True)
class ArgumentsDelta:
    index: int
    text: str


ReplyEvent = ContentDelta | ReasoningDelta | ToolCallStart | ArgumentsDelta


@dataclasses.dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclasses.dataclass(frozen=True)
class Expected:
    """What the request tells a parser."""

    prompt_end: str = ""  # the prompt's last characters, which may have opened or closed the reasoning
    tools: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # OpenAI's functions, by name
    one_call: bool = False  # The answer may make at most one call.
    required: bool = False  # The answer must call one of `tools`.
    json_schema: Mapping[str, Any] | None = None  # of its content
    strict_schema: bool = False  # `json_schema` is enforced whole or refused.
    stops: tuple[str, ...] = ()  # They end its content.
    _forms: dict[str, NormalForm] = dataclasses.field(default_factory=dict, init=False, compare=False)

    @property
    def allows_any_content(self) -> bool:
        return not self.required and self.json_schema is None

    @property
    def constrained(self) -> bool:
        """Whether a grammar holds the answer."""
        return not self.allows_any_content or any(function.get("strict") for function in self.tools.values())

    def is_strict(self, name: str) -> bool:
        return bool(self.tools.get(name, {}).get("strict"))

    def form_of(self, name: str) -> NormalForm:
        """The normal form of a tool's parameters. It is made on demand, since most answers call one tool or none."""
        if name not in self._forms:
            self._forms[name] = arguments_form(self.tools[name])
        return self._forms[name]

    def schema_of(self, name: str) -> Schema:
        return self.form_of(name).schema if name in self.tools else ANYTHING


class Stopped(Exception):
    """The content has come to a stop string, which is its argument."""


class Channel:
    """Content or reasoning. White space is held back, since next to a marker it belongs to the format."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit, self._text = emit, io.StringIO()
        self._space: list[str] = []
        self._after_marker = False

    @property
    def text(self) -> str:
        return self._text.getvalue()

    def write(self, text: str) -> None:
        if self._after_marker and not self._text.tell():
            text = text.lstrip()
        if body := text.rstrip():
            self._space.append(body)
            self.flush()
        self._space.append(text[len(body) :])

    def flush(self) -> None:
        text, self._space = "".join(self._space), []
        if text:
            self._text.write(text)
            self._emit(text)

    def trim(self) -> None:
        """Drops the white space that the channel would begin with."""
        self._after_marker = True
        if not self._text.tell():
            self._space = []


class Turn:
    def __init__(self, expected: Expected, is_guess: bool = False) -> None:
        """With `is_guess` it is a scratch turn, for calls that may prove to be text. It takes only declared tools."""
        self.expected, self.is_guess = expected, is_guess
        self.complete = False  # The model has begun a call too many, or written a stop string. The rest is ignored.
        self.content = Channel(lambda text: self._emit(ContentDelta(text)))
        self.reasoning = Channel(lambda text: self._emit(ReasoningDelta(text)))
        self.calls: list[ToolCall] = []
        self.open_call: ToolCallStart | None = None  # It stays open if its arguments never come whole.
        self._arguments: list[str] = []
        self._events: list[ReplyEvent] = []

    @property
    def takes_calls(self) -> bool:
        """Whether a call may begin. None may follow a broken one, so that an event's index is always its call's."""
        return bool(self.expected.tools) and self.open_call is None

    @property
    def is_held_by_grammar(self) -> bool:
        """Whether a grammar constrained the calls here. It never does in the reasoning, or without an opener."""
        return self.expected.constrained and not self.is_guess

    def start_call(self, name: str) -> None:
        if not (name and name.isprintable()) or (self.is_guess and name not in self.expected.tools):
            raise Malformed
        self.complete = self.expected.one_call and bool(self.calls) and not self.is_guess
        self.open_call, self._arguments = ToolCallStart(len(self.calls), f"call_{secrets.token_hex(12)}", name), []
        self._emit(self.open_call)

    def write_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._emit(ArgumentsDelta(len(self.calls), text))

    def end_call(self, rest: str) -> None:
        """The `rest` of the arguments is given out only if the call stands, so a broken one never adds up to JSON."""
        assert self.open_call is not None
        call = ToolCall(self.open_call.id, self.open_call.name, "".join(self._arguments) + rest)
        arguments = parse_json(call.arguments)
        if self.expected.is_strict(call.name) and not self.expected.schema_of(call.name).accepts(arguments):
            raise Malformed
        self.write_arguments(rest)
        if not self.complete:
            self.calls.append(call)
        self.open_call = None

    def add_calls(self, calls: list[ToolCall]) -> None:
        for call in calls:
            self.start_call(call.name)
            self.end_call(call.arguments)

    def take_events(self) -> list[ReplyEvent]:
        events, self._events = self._events, []
        return events

    def _emit(self, event: ReplyEvent) -> None:
        if not self.complete:
            self._events.append(event)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise Malformed from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
