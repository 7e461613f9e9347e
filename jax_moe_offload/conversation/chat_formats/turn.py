"""The assistant's turn, as a parser finds it: its parts so far, and the events that tell of them."""

import dataclasses
import io
import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jax_moe_offload.conversation.chat_formats.scanner import Malformed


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
    one_call: bool = False  # It may make no more than one.
    required: bool = False  # It must call one of `tools`.
    json_schema: Mapping[str, Any] | None = None  # of its content

    @property
    def allows_any_content(self) -> bool:
        return not self.required and self.json_schema is None

    @property
    def constrained(self) -> bool:
        """Whether a grammar holds the answer."""
        return not self.allows_any_content or any(function.get("strict") for function in self.tools.values())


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
    def __init__(self, expected: Expected) -> None:
        self.expected = expected
        self.cut_short = False  # The answer ended at a limit, and not where the model meant it to.
        self.complete = False  # The model has begun a call too many, and the rest is ignored.
        self.content = Channel(lambda text: self._emit(ContentDelta(text)))
        self.reasoning = Channel(lambda text: self._emit(ReasoningDelta(text)))
        self.calls: list[ToolCall] = []
        self.open_call: ToolCallStart | None = None  # It stays open if its arguments never come whole.
        self._arguments: list[str] = []
        self._events: list[ReplyEvent] = []

    @property
    def takes_calls(self) -> bool:
        """None may follow a broken one, so that an event's index is always that of its call."""
        return bool(self.expected.tools) and self.open_call is None

    def start_call(self, name: object) -> None:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise Malformed
        self.complete = self.expected.one_call and bool(self.calls)
        self.open_call, self._arguments = ToolCallStart(len(self.calls), f"call_{secrets.token_hex(12)}", name), []
        self._emit(self.open_call)

    def write_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._emit(ArgumentsDelta(len(self.calls), text))

    def end_call(self) -> None:
        assert self.open_call is not None
        arguments = "".join(self._arguments)
        if not isinstance(parse_json(arguments), dict):
            raise Malformed
        if not self.complete:
            self.calls.append(ToolCall(self.open_call.id, self.open_call.name, arguments))
        self.open_call = None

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
