"""Anthropic's Messages."""

import json
from collections.abc import Sequence

from jax_moe_offload.conversation.efforts import EFFORTS
from jax_moe_offload.generation import ArgumentsDelta, ContentDelta, ReasoningDelta, Reply, ToolCallStart
from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.exchange import Choice, Event, Exchange, Json, ServedModel, named_frame
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import options, reasoning, sampling
from jax_moe_offload.server.protocols.messages_input import read_messages, signature

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class AnthropicMessage(Exchange):
    id_prefix = "msg_"
    needs_max_tokens = True

    def __init__(self, body: Fields, model: ServedModel) -> None:
        super().__init__(body, model)
        self._messages = read_messages(body)
        output, choice = body.section("output_config"), body.section("tool_choice")
        variables = reasoning.template_variables(body, model, output.choice("effort", EFFORTS), default_reasons=False)
        self._thinks = bool(variables["enable_thinking"])
        thinking = body.values.get("thinking")
        self._hides_thinking = isinstance(thinking, dict) and thinking.get("display") == "omitted"
        output_format = body.section("output_format") if body.get("output_format", dict) else output.section("format")
        self._options: Json = sampling.sampling(body, model) | {
            "tools": [_tool(tool) for tool in options.tool_sections(body)] or None,
            "tool_choice": _tool_choice(choice),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
            "template_variables": variables,
            "max_new_tokens": sampling.max_new_tokens(body, model),
            **options.output_schema(body, output_format, output_format),
        }
        if self.needs_max_tokens:
            body.require("max_tokens", int)
        for edit in body.section("context_management").sections("edits"):
            edit.kind("clear_thinking_20251015")
            edit.only("keep", "all", {"type": "all"}, why="the chat template decides which reasoning stays")
        output.refuse_unread()
        choice.refuse_unread()
        body.refuse_unread()
        self._index, self._block, self._reasoning = -1, "", ""  # of the block that is being written

    def open(self) -> list[Choice]:
        return [self.model.llm.respond_stream(self._messages, **self._options)]

    def whole(self, results: Sequence[Reply]) -> Json:
        (reply,) = results
        blocks = []
        if reply.reasoning and self._thinks:
            shown = "" if self._hides_thinking else reply.reasoning
            blocks.append({"type": "thinking", "thinking": shown, "signature": self._signature(reply.reasoning)})
        if reply.content:
            blocks.append(_text_block(reply.content))
        blocks += [_tool_block(call.id, call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        usage = _usage(reply.prompt_tokens, reply.cached_tokens, len(reply.token_ids))
        return self._message(blocks, usage) | _ending(reply)

    def begin(self, prompt_tokens: int) -> str:
        """How much of the prompt was cached is not known yet. The last event corrects the usage."""
        return named_frame("message_start", message=self._message([], _usage(prompt_tokens, 0, 0)) | _ending(None))

    def ping(self) -> str:
        return named_frame("ping")

    def write(self, index: int, event: Event) -> str:
        if isinstance(event, ContentDelta):
            frames = "" if self._block == "text" else self._start(_text_block(""))
            return frames + self._delta(type="text_delta", text=event.text)
        if isinstance(event, ToolCallStart):
            return self._start(_tool_block(event.id, event.name, {}))
        if isinstance(event, ArgumentsDelta):
            return self._delta(type="input_json_delta", partial_json=event.text)
        if not (isinstance(event, ReasoningDelta) and self._thinks):
            return ""
        frames = "" if self._block == "thinking" else self._start({"type": "thinking", "thinking": "", "signature": ""})
        self._reasoning += event.text
        return frames if self._hides_thinking else frames + self._delta(type="thinking_delta", thinking=event.text)

    def end(self, results: Sequence[Reply]) -> str:
        (reply,) = results
        usage = _usage(reply.prompt_tokens, reply.cached_tokens, len(reply.token_ids))
        return (
            self._stop() + named_frame("message_delta", delta=_ending(reply), usage=usage) + named_frame("message_stop")
        )

    def fail(self, error: ApiError) -> str:
        return named_frame("error", error=error.for_anthropic()["error"])

    def _message(self, blocks: list[Json], usage: Json) -> Json:
        usage = usage | {"cache_creation": None, "inference_geo": None, "service_tier": "standard"}
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.model.name}
        return identity | {"content": blocks, "usage": usage}

    def _signature(self, reasoning: str) -> str:
        return signature(reasoning if self._hides_thinking else "")

    def _start(self, block: Json) -> str:
        frames = self._stop()
        self._index, self._block, self._reasoning = self._index + 1, block["type"], ""
        return frames + named_frame("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return named_frame("content_block_delta", index=self._index, delta=delta)

    def _stop(self) -> str:
        frames = named_frame("content_block_stop", index=self._index) if self._block else ""
        if self._block != "thinking":
            return frames
        return self._delta(type="signature_delta", signature=self._signature(self._reasoning)) + frames


class TokenCount(AnthropicMessage):
    """`count_tokens`. It reads the same fields as a message, and the model never runs."""

    needs_max_tokens = False

    def open(self) -> list[Choice]:
        if self.streams:
            raise ApiError(400, "stream is true, but a count is not streamed; leave it out", "stream")
        shown = {name: self._options[name] for name in ("tools", "template_variables", "tool_choice")}
        self._count = self.model.llm.count_tokens(self._messages, **shown)
        return []

    def whole(self, results: Sequence[Reply]) -> Json:
        return {"input_tokens": self._count}


def _tool(tool: Fields) -> Json:
    tool.only("type", "custom", why="this server runs no tools of its own, and knows none of Anthropic's")
    tool.require("input_schema", dict)
    converted = options.function_tool(tool, "input_schema")
    if examples := tool.get("input_examples", list):
        converted["function"]["description"] += (
            f"{options.PARAGRAPH}Examples: {json.dumps(examples, ensure_ascii=False)}"
        )
    return converted


def _tool_choice(choice: Fields) -> str | Json:
    kind = choice.kind(*_TOOL_CHOICES, "tool") if choice.values else "auto"
    return options.named_tool(choice.require("name", str)) if kind == "tool" else _TOOL_CHOICES[kind]


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text, "citations": None}


def _tool_block(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments, "caller": {"type": "direct"}}


def _usage(prompt: int, cached: int, written: int) -> Json:
    """In this protocol, `input_tokens` leaves out the cached tokens."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
        "output_tokens_details": None,
        "server_tool_use": None,
    }


def _ending(reply: Reply | None) -> Json:
    reason, stop_string = (_stop_reason(reply), reply.stop_string) if reply else (None, None)
    return {"stop_reason": reason, "stop_sequence": stop_string, "stop_details": None, "container": None}


def _stop_reason(reply: Reply) -> str:
    if reply.finish_reason != "stop":
        return "model_context_window_exceeded" if reply.finish_reason == "max_context" else "max_tokens"
    if reply.stop_string is not None:
        return "stop_sequence"
    return "tool_use" if reply.tool_calls else "end_turn"
