"""The system prompt and the messages of a request to Anthropic's Messages, as chat messages."""

import base64
import json

from jax_moe_offload.conversation.messages import MOST_MESSAGES
from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import content, options

_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "reasoning:"


def signature(reasoning: str) -> str:
    """Clients send a thinking block's signature back, so it carries the reasoning that they asked not to be shown."""
    return _SIGNATURE + base64.b64encode(reasoning.encode()).decode()


def read_messages(body: Fields) -> list[Json]:
    transcript = content.Transcript()
    if system := _system(body):
        transcript.add("system", system)
    if not body.require("messages", list):
        raise body.error("messages", "is empty; give at least one")
    for message in body.sections("messages", MOST_MESSAGES):
        message.require("role", str)
        message.require("content", str, list)
        role = message.choice("role", ("user", "assistant", "system"))
        blocks = content.parts(message, "content", "text")
        if role == "assistant":
            _add_assistant_turn(transcript, blocks)
        else:
            _add_turn(transcript, role, blocks)
    return transcript.messages()


def _system(body: Fields) -> str:
    """Claude Code's billing block differs from request to request, so it would defeat the prefix cache."""
    texts = []
    for block in content.parts(body, "system", "text"):
        content.part_type(block, "text")
        text = block.require("text", str)
        texts.append(text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text)
    return options.PARAGRAPH.join(filter(None, texts))


def _add_turn(transcript: content.Transcript, role: str, blocks: list[Fields]) -> None:
    """Tools' results come first, since they must follow their calls. The protocol joins a role's turns in a row."""
    texts = []
    for block in blocks:
        if content.part_type(block, "text", "tool_result") == "text":
            texts.append(block.require("text", str))
        else:
            transcript.add_result(block.require("tool_use_id", str), _result(block))
    for text in texts:
        transcript.add(role, text)


def _result(block: Fields) -> str:
    # A reference answers Claude Code's search for a deferred tool. Here the model sees every tool from the start.
    text = options.PARAGRAPH.join(
        part.require("text", str)
        if content.part_type(part, "text", "tool_reference") == "text"
        else f"The tool {part.require('tool_name', str)} is available."
        for part in content.parts(block, "content", "text")
    )
    return f"Error: {text}" if block.get("is_error", bool) else text


def _add_assistant_turn(transcript: content.Transcript, blocks: list[Fields]) -> None:
    transcript.add("assistant", "")
    for block in blocks:
        kind = content.part_type(block, "text", "thinking", "tool_use", "redacted_thinking")
        if kind == "text":
            transcript.add("assistant", block.require("text", str))
        elif kind == "thinking":
            transcript.add_reasoning(_thinking(block))
        elif kind == "tool_use":
            arguments = json.dumps(block.require("input", dict), ensure_ascii=False)
            transcript.add_call(options.tool_call(block.require("id", str), block.require("name", str), arguments))


def _thinking(block: Fields) -> str:
    shown, signed = block.get("thinking", str, default=""), block.get("signature", str, default="")
    if shown or not signed.startswith(_SIGNATURE):
        return shown
    try:
        return base64.b64decode(signed.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise block.error("signature", "is damaged; send it back as it came") from None
