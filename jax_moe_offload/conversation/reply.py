"""An answer in a conversation, split into reasoning, content and tool calls."""

import dataclasses
import io
from typing import Any

from jax_moe_offload.conversation.chat_formats.base import ChatFormat
from jax_moe_offload.conversation.chat_formats.scanner import Scanner
from jax_moe_offload.conversation.chat_formats.turn import ContentDelta, Expected, ReplyEvent, Stopped, ToolCall, Turn
from jax_moe_offload.engine.text import Marks
from jax_moe_offload.streams import BaseStream, Generation, Stream, Submission


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply(Generation):
    """`text` is all that the model wrote, except for gpt-oss and Gemma 4, where it is `content`."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]  # only those that came whole

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's shape, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class ReplyParser:
    """Runs a format's parser on one answer."""

    def __init__(self, chat_format: ChatFormat, marks: Marks, expected: Expected) -> None:
        self._stops = marks.spellings(expected.stops)
        self.turn = Turn(dataclasses.replace(expected, stops=tuple(self._stops)) if self._stops else expected)
        self._stop_string: str | None = None
        self._format, self._marks, self._scanner = chat_format, marks, Scanner(marks)
        self._reading = chat_format.read(self._scanner, self.turn)
        self._text, self._text_place = io.StringIO(), 0
        self._skipped = 0, 0  # characters of the content, and of the reasoning

    @property
    def text(self) -> str:
        return self._text.getvalue()

    def skip(self, begun: str) -> None:
        """Reads the start of an answer that the prompt holds, and leaves it out of the reply."""
        for marker in self._format.all_markers:
            begun = begun.replace(marker, self._marks.of(marker))
        self.feed(begun)
        self._text, self._skipped = io.StringIO(), (len(self.turn.content.text), len(self.turn.reasoning.text))

    def feed(self, text: str, stopped: bool | None = None) -> tuple[str, list[ReplyEvent]]:
        """Returns what this adds to `text`, and its events. With the last piece, say whether the model `stopped`."""
        self._scanner.feed(text, stopped)
        try:
            next(self._reading, None)
        except Stopped as stop:
            self.turn.content.flush()
            self._stop_string, self.turn.complete = self._stops[stop.args[0]], True
        events = self.turn.take_events()
        if self._format.text_is_content:
            shown = "".join(event.text for event in events if isinstance(event, ContentDelta))
        elif self._stops:  # What may yet turn out to be a stop string is held back.
            start, self._text_place = self._text_place, self._scanner.settled_place
            shown = self._scanner.since(start, self._text_place)
        else:
            shown = self._marks.shown(text)
        self._text.write(shown)
        return shown, events

    def reply(self, answer: Generation) -> Reply:
        """The result so far. It changes nothing, since one thread may close a stream while another feeds it."""
        turn = self.turn
        fields: dict[str, Any] = vars(answer) | {"text": self.text}
        if self._stop_string is not None:  # It may have come with the last token that a limit allows.
            fields |= {"stop_string": self._stop_string, "finish_reason": "stop"}
        content, reasoning = turn.content.text[self._skipped[0] :], turn.reasoning.text[self._skipped[1] :]
        return Reply(**fields, content=content, reasoning=reasoning, tool_calls=list(turn.calls))


class ReplyStream(BaseStream[ReplyEvent, Reply]):
    """An iterator over an answer's events.

    A call that was cut short or is malformed has had its events, but its arguments are no valid JSON, and it is not
    among the result's `tool_calls`.
    """

    def __init__(self, submission: Submission, parser: ReplyParser) -> None:
        super().__init__(submission)
        self._parser = parser

    def _items(self, text: str, stopped: bool | None) -> list[ReplyEvent]:
        return self._parser.feed(text, stopped)[1]

    def _is_complete(self) -> bool:
        return self._parser.turn.complete

    def _result(self, answer: Generation) -> Reply:
        return self._parser.reply(answer)


class ReplyTextStream(Stream):
    """An iterator over the pieces of a reply's `text`. Its result is a `Reply`."""

    def __init__(self, submission: Submission, parser: ReplyParser) -> None:
        super().__init__(submission)
        self._parser = parser

    def _items(self, text: str, stopped: bool | None) -> list[str]:
        return super()._items(self._parser.feed(text, stopped)[0], stopped)

    def _is_complete(self) -> bool:
        return self._parser.turn.complete

    def _result(self, answer: Generation) -> Reply:
        return self._parser.reply(answer)
