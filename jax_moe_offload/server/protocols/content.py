"""A message's content, which is a string or a list of typed parts, and the messages that it adds up to."""

from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols.options import PARAGRAPH

_TEXTS = {"content", "reasoning"}


def parts(holder: Fields, name: str, text_type: str) -> list[Fields]:
    """A string is one part of the type `text_type`."""
    content = holder.get(name, str, list)
    return [Fields({"type": text_type, "text": content})] if isinstance(content, str) else holder.sections(name)


def part_type(part: Fields, *known: str) -> str:
    kind = part.require("type", str)
    if kind not in known:
        raise part.error("type", f"is {kind!r:.60}, but this server reads only text; give {' or '.join(known)}")
    return kind


def text(holder: Fields, name: str, *types: str) -> str:
    """All the parts, which must have one of `types`."""
    found = parts(holder, name, types[0])
    for part in found:
        part_type(part, *types)
    return PARAGRAPH.join(part.require("text", str) for part in found)


class Transcript:
    """Builds chat messages from a protocol that sends a turn in pieces. Texts are joined once, at the end."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add(self, role: str, text: str, joins: bool = True) -> None:
        """If it `joins`, a text goes into the last message where that has the same role."""
        self._message(role, joins)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        self._message("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call: Json) -> None:
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def messages(self) -> list[Json]:
        return [
            message | {key: PARAGRAPH.join(filter(None, message[key])) for key in message.keys() & _TEXTS}
            for message in self._messages
        ]

    def _message(self, role: str, joins: bool = True) -> Json:
        if not (joins and self._messages and self._messages[-1]["role"] == role):
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
