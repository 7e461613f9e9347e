"""The system prompt and the messages of a request to Anthropic's Messages, as chat messages."""

import base64
import json

from jax_moe_offload.conversation.messages import MOST_MESSAGES, UNREAD_FILE
from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import content, options

_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "reasoning:"


def signature(reasoning: str) -> str:
    """Clients send a thinking block's signature back, so it carries the reasoning that they asked not to be shown."""
    return _SIGNATURE + base64.b64encode(reasoning.encode()).decode()


def read_messages(body: Fields) -> list[Json]:
    builder = content.MessageBuilder()
    if system := _system(body):
        builder.add("system", system)
    if not body.require("messages", list):
        raise body.error("messages", "is empty; give at least one")
    for message in body.sections("messages", MOST_MESSAGES):
        message.require("role", str)
        message.require("content", str, list)
        role = message.choice("role", ("user", "assistant", "system"))
        blocks = content.parts(message, "content", "text")
        if role == "assistant":
            _add_assistant_turn(builder, blocks)
        else:
            _add_turn(builder, role, blocks)
    return builder.messages()


def _system(body: Fields) -> str:
    """The system prompt without Claude Code's billing line, which changes each time and would defeat the cache."""
    texts = []
    for block in content.parts(body, "system", "text"):
        content.part_type(block, "text")
        text = block.require("text", str)
        texts.append(text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text)
    return options.PARAGRAPH.join(filter(None, texts))


def _add_turn(builder: content.MessageBuilder, role: str, blocks: list[Fields]) -> None:
    """Tools' results come first, since they must follow their calls. The protocol joins a role's turns in a row."""
    pieces = []
    for block in blocks:
        if content.part_type(block, "text", "image", "tool_result") == "tool_result":
            builder.add_result(block.require("tool_use_id", str), _result(block))
        else:
            pieces.append(_piece(block))
    if pieces:
        builder.add(role, *pieces)


def _result(block: Fields) -> list[content.Piece]:
    blocks = content.parts(block, "content", "text")
    pieces = [_document(own) if own.require("type", str) == "document" else _piece(own) for own in blocks]
    if not block.get("is_error", bool):
        return pieces
    return [f"Error: {pieces[0]}", *pieces[1:]] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces]


def _document(block: Fields) -> str:
    source = block.section("source")
    return source.require("data", str) if source.require("type", str) == "text" else UNREAD_FILE


def _piece(block: Fields) -> content.Piece:
    kind = content.part_type(block, "text", "image", "tool_reference")
    if kind == "text":
        return block.require("text", str)
    if kind == "tool_reference":  # It answers Claude Code's search for a deferred tool. Here all are shown at once.
        return f"The tool {block.require('tool_name', str)} is available."
    source = block.section("source")
    if (kind := source.kind("base64", "url", "file")) != "base64":
        return content.image(source.require("url" if kind == "url" else "file_id", str))
    return content.image(f"data:;base64,{source.require('data', str)}")


def _add_assistant_turn(builder: content.MessageBuilder, blocks: list[Fields]) -> None:
    builder.add("assistant", "")
    for block in blocks:
        kind = content.part_type(block, "text", "thinking", "tool_use", "redacted_thinking")
        if kind == "text":
            builder.add("assistant", block.require("text", str))
        elif kind == "thinking":
            builder.add_reasoning(_thinking(block))
        elif kind == "tool_use":
            arguments = json.dumps(block.require("input", dict), ensure_ascii=False)
            builder.add_call(options.tool_call(block.require("id", str), block.require("name", str), arguments))


def _thinking(block: Fields) -> str:
    shown, signed = block.get("thinking", str, default=""), block.get("signature", str, default="")
    if shown or not signed.startswith(_SIGNATURE):
        return shown
    try:
        return base64.b64decode(signed.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise block.error("signature", "is damaged; send it back as it came") from None
