"""The items of a request to OpenAI's Responses, as chat messages."""

import json

from jax_moe_offload.conversation.messages import MOST_MESSAGES, UNREAD_FILE
from jax_moe_offload.server.exchange import Json, ServedModel
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import content, options
from jax_moe_offload.server.protocols.responses_tools import Tools
from jax_moe_offload.server.settings import MOST_BODY_BYTES

_ITEMS = "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
_TEXT = "input_text", "output_text", "text"
_MOST_ITEMS = 4 * MOST_MESSAGES  # A turn's reasoning, its text and each of its calls are items of their own.


def read_items(body: Fields, model: ServedModel) -> list[Fields]:
    """The whole history: what the previous response had, and then the input, with each reference looked up."""
    recall, previous = _Recall(model), body.get("previous_response_id", str)
    items = recall.items(body, "previous_response_id") if previous else []
    given = body.get("input", str, list) if previous else body.require("input", str, list)
    if isinstance(given, str):
        items.append(Fields({"role": "user", "content": given}, "input"))
    else:
        for item in body.sections("input", _MOST_ITEMS):
            is_reference = item.get("type", str) == "item_reference" or item.values.keys() == {"id"}
            items += recall.items(item, "id") if is_reference else [item]
    if not items:
        raise body.error("input", "is empty; give at least one item")
    return items


def stored_form(items: list[Json]) -> bytes:
    """The items as JSON lines, so that a history grows by concatenation."""
    return "".join(f"{json.dumps(item, ensure_ascii=False)}\n" for item in items).encode(errors="backslashreplace")


def read_messages(instructions: str | None, items: list[Fields], tools: Tools) -> list[Json]:
    builder = content.MessageBuilder()
    if instructions:
        builder.add("system", instructions)
    for item in items:
        kind = item.choice("type", _ITEMS, default="message")
        if kind == "message":
            item.require("role", str)
            item.require("content", str, list)
            role = item.choice("role", ("system", "developer", "user", "assistant"))
            builder.add(role, *map(_piece, content.parts(item, "content", _TEXT[0])), joins=role == "assistant")
        elif kind == "reasoning":
            reasoning = content.text(item, "content", "reasoning_text", "text")
            builder.add_reasoning(reasoning or content.text(item, "summary", "summary_text"))
        elif kind.endswith("_output"):
            item.require("output", str, list)
            builder.add_result(item.require("call_id", str), _result(item))
        else:
            is_custom = kind == "custom_tool_call"
            arguments = (
                json.dumps({"input": item.require("input", str)}) if is_custom else item.require("arguments", str)
            )
            builder.add_call(options.tool_call(item.require("call_id", str), tools.shown_name(item), arguments))
    return builder.messages()


def _piece(part: Fields) -> content.Piece:
    if content.part_type(part, *_TEXT, "input_image") == "input_image":
        return content.image(part.require(part.synonym("image_url", "file_id"), str))
    return part.require("text", str)


def _result(item: Fields) -> list[content.Piece]:
    parts = content.parts(item, "output", _TEXT[0])
    return [UNREAD_FILE if part.require("type", str) == "input_file" else _piece(part) for part in parts]


class _Recall:
    """Looks up one request's references. A short id may stand for megabytes, so together they have a limit."""

    def __init__(self, model: ServedModel) -> None:
        self._store, self._bytes, self._items = model.store, 0, 0

    def items(self, holder: Fields, name: str) -> list[Fields]:
        wanted = holder.require(name, str)
        if (lines := self._store.get(wanted)) is None:
            raise holder.error(
                name,
                f"is {wanted!r:.80}, which was not found: it was never stored, or was dropped for room or by a restart;"
                " send the items themselves in input",
                code="previous_response_not_found" if name == "previous_response_id" else None,
            )
        self._bytes, self._items = self._bytes + len(lines), self._items + lines.count(b"\n")
        if self._bytes > MOST_BODY_BYTES or self._items > _MOST_ITEMS:
            limits = f"{MOST_BODY_BYTES:,} bytes or {_MOST_ITEMS:,} items"
            raise holder.error(name, f"brings what the request refers to past the limit of {limits}; send less")
        return [Fields(json.loads(line), wanted) for line in lines.splitlines()]
