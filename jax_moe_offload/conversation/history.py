"""The normal form of a conversation, which every template is given whatever the client's habits.

- Only the first message may be the system's.
- Each call is followed by exactly one result, in the order of the calls and with its call's id. Most templates show no
  ids, so a result's place is all that pairs it.
- A reminder after a result is part of that result. As a user's message it would open a new turn, and templates drop the
  reasoning of earlier turns.
"""

import collections
import dataclasses
from typing import NamedTuple

from jax_moe_offload.conversation.chat_formats.base import Message

PARAGRAPH = "\n\n"
NO_RESULT = "(no result)"
_REMINDER, _END_REMINDER = "<system-reminder>", "</system-reminder>"  # as Claude Code marks them


class Unfinished(NamedTuple):
    """The start of the answer that is asked for. Without content, it is the reasoning that goes on."""

    reasoning: str = ""
    content: str = ""


@dataclasses.dataclass
class _Result:
    call_id: str
    texts: list[str] = dataclasses.field(default_factory=list)

    def message(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": PARAGRAPH.join(self.texts or [NO_RESULT])}


@dataclasses.dataclass
class _Step:
    """A message of the assistant's, if any, and all that follows it up to the next."""

    answer: Message | None = None
    results: list[_Result] = dataclasses.field(default_factory=list)  # one for each call
    others: list[Message] = dataclasses.field(default_factory=list)  # with results whose ids are those of no open call


def normalized(messages: list[Message]) -> list[Message]:
    """Takes messages whose fields have been checked. Calls in the very last one stay without results."""
    leading = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    system = PARAGRAPH.join(message["content"] for message in messages[:leading])
    ordered: list[Message] = []
    for step in _paired(_with_calls_joined(messages[leading:])):
        ordered += _step_messages(step)
    if unanswered := len(messages[-1].get("tool_calls", ())):
        del ordered[-unanswered:]
    return [{"role": "system", "content": system}] * bool(leading) + _with_reminders_placed(ordered)


def take_unfinished(messages: list[Message]) -> tuple[list[Message], Unfinished]:
    """Splits a last message of the assistant's from checked `messages`."""
    *earlier, last = messages
    if last["role"] != "assistant":
        return messages, Unfinished()
    if any("tool_calls" in message for message in messages[-2:]):
        raise ValueError("messages ends with tool_calls that have no results; add a tool's message for each")
    if not earlier:
        raise ValueError("messages has only the assistant's message; put a user's before it")
    return earlier, Unfinished(last.get("reasoning_content", ""), last["content"])


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Some clients send a turn's text and its calls as two messages, and a template would end the turn between them."""
    joined: list[Message] = []
    for message in messages:
        before = joined[-1] if joined else {"role": None}
        if "tool_calls" in message and before["role"] == "assistant" and "tool_calls" not in before:
            both = joined.pop(), message
            keys = [key for key in ("reasoning_content", "content") if any(key in one for one in both)]
            message = message | {key: PARAGRAPH.join(one[key] for one in both if one.get(key)) for key in keys}
        joined.append(message)
    return joined


def _paired(messages: list[Message]) -> list[_Step]:
    """Ids may repeat, so a result goes to the latest message that has its id, and there to the first open call."""
    steps = [_Step()]
    calls: dict[str, collections.deque[_Result]] = {}
    for message in messages:
        if message["role"] == "assistant":
            steps.append(_Step(message, [_Result(call["id"]) for call in message.get("tool_calls", ())]))
            calls |= {result.call_id: collections.deque() for result in steps[-1].results}
            for result in steps[-1].results:
                calls[result.call_id].append(result)
        elif message["role"] == "tool" and (waiting := calls.get(message["tool_call_id"])):
            waiting.popleft().texts.append(message["content"])
        else:
            steps[-1].others.append(message)
    return steps


def _step_messages(step: _Step) -> list[Message]:
    """A second result for a call is added to its first. One with an unknown id, or none, takes the first open call."""
    answered = {result.call_id: result for result in step.results if result.texts and result.call_id}
    unanswered = (result for result in step.results if not result.texts)
    rest = []
    for message in step.others:
        if message["role"] == "tool" and (result := answered.get(message["tool_call_id"]) or next(unanswered, None)):
            result.texts.append(message["content"])
        else:
            rest.append(message)
    return [*filter(None, [step.answer]), *(result.message() for result in step.results), *rest]


def _with_reminders_placed(messages: list[Message]) -> list[Message]:
    placed: list[tuple[Message, list[str]]] = []  # each with its texts
    for message in messages:
        if placed and placed[-1][0]["role"] == "tool" and _is_reminder(message):
            placed[-1][1].append(_as_reminder(message["content"]))
        else:
            # Some templates refuse a later system message, and moving it to the front would change the cached prefix.
            placed.append(
                (message | {"role": "user"} if message["role"] == "system" else message, [message["content"]])
            )
    return [message | {"content": PARAGRAPH.join(texts)} for message, texts in placed]


def _is_reminder(message: Message) -> bool:
    return message["role"] == "system" or (message["role"] == "user" and _is_marked(message["content"]))


def _is_marked(text: str) -> bool:
    """Whether the text consists only of `<system-reminder>` elements."""
    *marked, rest = text.split(_END_REMINDER)
    return bool(marked) and not rest.strip() and all(part.lstrip().startswith(_REMINDER) for part in marked)


def _as_reminder(text: str) -> str:
    """Wraps the text in `<system-reminder>`, so that the model can tell it from what the tool returned."""
    return text if _is_marked(text) else f"{_REMINDER}\n{text}\n{_END_REMINDER}"
