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
    results: list[_Result] = dataclasses.field(default_factory=list)  # one for each call, then those that answer none
    strays: list[Message] = dataclasses.field(default_factory=list)  # results whose ids are not those of open calls
    others: list[Message] = dataclasses.field(default_factory=list)  # the user's and the system's


def normalized(messages: list[Message]) -> list[Message]:
    """Takes messages whose fields have been checked. Calls in the very last one stay without results."""
    leading = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    system = PARAGRAPH.join(message["content"] for message in messages[:leading])
    normal: list[Message] = [{"role": "system", "content": system}] if leading else []
    for step in _paired(_with_calls_joined(messages[leading:])):
        normal += _step_messages(step)
    if unanswered := len(messages[-1].get("tool_calls", ())):
        del normal[-unanswered:]
    return normal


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
        elif message["role"] != "tool":
            steps[-1].others.append(message)
        elif waiting := calls.get(message["tool_call_id"]):
            waiting.popleft().texts.append(message["content"])
        else:
            steps[-1].strays.append(message)
    return steps


def _step_messages(step: _Step) -> list[Message]:
    _place_strays(step)
    reminders = 0
    while step.results and reminders < len(step.others) and _is_reminder(step.others[reminders]):
        reminders += 1
    results = [result.message() for result in step.results]
    if reminders:
        texts = [_as_reminder(message["content"]) for message in step.others[:reminders] if message["content"].strip()]
        results[-1]["content"] = PARAGRAPH.join([results[-1]["content"], *texts])
    # Some templates refuse a later system message, and moving it to the front would change the cached prefix.
    others = [message | {"role": "user"} for message in step.others[reminders:]]
    return [*([] if step.answer is None else [step.answer]), *results, *others]


def _place_strays(step: _Step) -> None:
    """A second result for a call is added to its first. One with an unknown id, or none, takes the first open call."""
    answered = {result.call_id: result for result in step.results if result.texts and result.call_id}
    unanswered = collections.deque(result for result in step.results if not result.texts)
    for stray in step.strays:
        if (result := answered.get(stray["tool_call_id"])) is None:
            if not unanswered:
                step.results.append(_Result(stray["tool_call_id"]))
            result = unanswered.popleft() if unanswered else step.results[-1]
        result.texts.append(stray["content"])


def _is_reminder(message: Message) -> bool:
    return message["role"] == "system" or _is_marked(message["content"])


def _is_marked(text: str) -> bool:
    """Whether it is nothing but marked reminders."""
    *marked, rest = text.split(_END_REMINDER)
    return bool(marked) and not rest.strip() and all(part.lstrip().startswith(_REMINDER) for part in marked)


def _as_reminder(text: str) -> str:
    """The marks tell it from what the tool returned."""
    return text if _is_marked(text) else f"{_REMINDER}\n{text}\n{_END_REMINDER}"
