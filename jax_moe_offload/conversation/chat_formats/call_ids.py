"""Renames calls, for templates that rely on their ids."""

import collections
from collections.abc import Callable

from jax_moe_offload.conversation.chat_formats.base import Message


def with_call_ids(messages: list[Message], new_id: Callable[[str, int], str], each_turn: bool = False) -> list[Message]:
    """Gives each call of a conversation in normal form a new id, and its result the same.

    `new_id` takes the tool's name and the call's number in the conversation, or in its own turn if `each_turn`.
    """
    count = 0
    unanswered: collections.deque[str] = collections.deque()
    for message in messages:
        for index, call in enumerate(message.get("tool_calls", ())):
            call["id"] = new_id(call["function"]["name"], index if each_turn else count)
            unanswered.append(call["id"])
            count += 1
        if message["role"] == "tool":
            if not unanswered:
                raise ValueError(
                    f"messages has a tool result (tool_call_id={message['tool_call_id']!r:.80}) that answers no call;"
                    " put one result for each call right after the assistant's message that has the tool_calls"
                )
            message["tool_call_id"] = unanswered.popleft()
    return messages
