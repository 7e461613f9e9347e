"""Pairs tool results with their calls, for templates that rely on the ids or on the order."""

from collections.abc import Callable

from jax_moe_offload.conversation.chat_formats.base import Message


def with_call_ids(messages: list[Message], new_id: Callable[[str, int], str], each_turn: bool = False) -> list[Message]:
    """Gives each call and its result a new id, and puts the results in the order of their calls.

    `new_id` takes the tool's name and the call's number in the conversation, or in its own turn if `each_turn`.
    """
    turns: list[tuple[Message, list[Message]]] = []  # each with the results that follow it
    for message in messages:
        if message["role"] != "tool":
            turns.append((message, []))
        elif turns and len(turns[-1][1]) < len(turns[-1][0].get("tool_calls", ())):
            turns[-1][1].append(message)
        else:
            raise ValueError(
                f"messages has a tool result (tool_call_id={message['tool_call_id']!r:.80}) that answers no call;"
                " put one result for each call right after the assistant's message that has the tool_calls"
            )
    adapted, count = [], 0
    for message, results in turns:
        adapted.append(message)
        calls = message.get("tool_calls", [])
        for index, (call, result) in enumerate(zip(calls, _results_by_call(calls, results), strict=True)):
            call["id"] = new_id(call["function"]["name"], index if each_turn else count + index)
            if result is not None:
                adapted.append(result | {"tool_call_id": call["id"]})
        count += len(calls)
    return adapted


def _results_by_call(calls: list[Message], results: list[Message]) -> list[Message | None]:
    """Clients may leave ids out or repeat them, so a result that matches no call goes to the first that has none."""
    unclaimed, found = list(results), []
    for call in calls:
        index = next((i for i, result in enumerate(unclaimed) if result["tool_call_id"] == call["id"]), None)
        found.append(None if index is None else unclaimed.pop(index))
    rest = iter(unclaimed)
    return [result or next(rest, None) for result in found]
