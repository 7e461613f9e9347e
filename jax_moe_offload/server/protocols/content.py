"""A message's content, which is a string or a list of typed parts, and the messages that it adds up to."""

import itertools
from typing import Any

from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols.options import PARAGRAPH

Piece = str | Json  # a text, or an image as a part of a chat message

_TEXTS = {"content", "reasoning"}


def parts(holder: Fields, name: str, text_type: str) -> list[Fields]:
    """A string is one part of the type `text_type`."""
    content = holder.get(name, str, list)
    return [Fields({"type": text_type, "text": content})] if isinstance(content, str) else holder.sections(name)


def part_type(part: Fields, *known: str) -> str:
    kind = part.require("type", str)
    if kind not in known:
        raise part.error("type", f"is {kind!r:.60}, which this server does not read there; give {' or '.join(known)}")
    return kind


def text(holder: Fields, name: str, *types: str) -> str:
    """All the parts, which must have one of `types`."""
    found = parts(holder, name, types[0])
    for part in found:
        part_type(part, *types)
    return PARAGRAPH.join(part.require("text", str) for part in found)


def image(url: str) -> Json:
    """The library checks `url`. It refuses a link or a file's id, or in a tool's result makes it a note."""
    return {"type": "image_url", "image_url": {"url": url}}


class MessageBuilder:
    """Builds chat messages from a protocol that sends a turn in pieces. Texts are joined once, at the end."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add(self, role: str, *pieces: Piece, joins: bool = True) -> None:
        """With `joins`, the pieces go into the last message if that has the same role."""
        self._message(role, joins)["content"] += pieces

    def add_reasoning(self, text: str) -> None:
        self._message("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call: Json) -> None:
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, pieces: list[Piece]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": pieces})

    def messages(self) -> list[Json]:
        return [message | {key: _joined(message[key]) for key in message.keys() & _TEXTS} for message in self._messages]

    def _message(self, role: str, joins: bool = True) -> Json:
        if not (joins and self._messages and self._messages[-1]["role"] == role):
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def _joined(pieces: list[Piece]) -> str | list[Json]:
    """One text, or parts if there are images."""
    parts: list[Json] = []
    for is_text, run in itertools.groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        own: list[Any] = list(run)
        parts += [{"type": "text", "text": PARAGRAPH.join(own)}] if is_text else own
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
