"""OpenAI's Responses."""

import dataclasses
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

from jax_moe_offload.generation import ContentDelta, ReasoningDelta, Reply, ToolCallStart
from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.exchange import (
    Choice,
    Event,
    Exchange,
    Json,
    LogprobsDelta,
    ServedModel,
    named_frame,
    new_id,
)
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import options, reasoning, sampling
from jax_moe_offload.server.protocols.responses_input import read_items, read_messages, stored_form
from jax_moe_offload.server.protocols.responses_tools import ToolName, Tools, custom_input, tool_choice

# For each type of item: the start of its id, and the name of the events that carry its text.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text"),
    "message": ("msg_", "output_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
}


@dataclasses.dataclass
class _Item:
    kind: str
    text: str = ""  # of a call, the JSON that the model wrote
    call_id: str = ""
    tool: ToolName | None = None

    def __post_init__(self) -> None:
        self.id = new_id(_ITEMS[self.kind][0])

    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}

    def call_text(self) -> Json:
        if self.kind == "function_call":
            return {"arguments": self.text}
        return {"input": self.text and custom_input(self.text)}

    def as_json(self, status: str) -> Json:
        item: Json = {"type": self.kind, "id": self.id, "status": status}
        if self.tool is not None:
            item |= {"call_id": self.call_id, "name": self.tool.name} | self.call_text()
            return item | {"namespace": self.tool.namespace} if self.tool.namespace else item
        item["content"] = [] if status == "in_progress" else [self.part()]
        return item | {"summary": []} if self.kind == "reasoning" else item | {"role": "assistant"}


class ModelResponse(Exchange):
    id_prefix = "resp_"

    def __init__(self, body: Fields, model: ServedModel) -> None:
        super().__init__(body, model)
        for name in ("conversation", "prompt"):
            body.only(name, why="this server keeps only responses, for previous_response_id")
        self._tools, items = Tools(body), read_items(body, model)
        self._messages = read_messages(body.get("instructions", str), items, self._tools)
        stores = body.get("store", bool, default=True)
        self._history = stored_form([item.values for item in items]) if stores else None
        text = body.section("text")
        output_format = text.section("format")
        self._options: Json = sampling.sampling(body, model) | {
            "tools": self._tools.functions or None,
            "tool_choice": tool_choice(body, self._tools),
            "parallel_tool_calls": body.get("parallel_tool_calls", bool, default=True),
            "template_variables": reasoning.template_variables(body, model),
            "max_new_tokens": sampling.max_new_tokens(body, model),
            **options.output_schema(body, output_format, output_format),
        }
        self._echo = _echo(body, self._options, output_format.values) | {"tools": self._tools.declared, "store": stores}
        text.ignore("verbosity")  # A hint, for which these models have no setting.
        text.refuse_unread()
        body.only("background", False, why="this server answers only while the client waits")
        body.only("top_logprobs", 0, why="only chat completions and completions report log-probabilities")
        if "message.output_text.logprobs" in body.get("include", list, default=[]):
            raise body.error("include", "asks for log-probabilities; use chat completions or completions for them")
        body.choice("truncation", ("disabled", "auto"))  # With either, a prompt that is too long is refused.
        body.count("max_tool_calls", 0)  # It counts only those that a provider runs.
        body.refuse_unread()
        self._output: list[Json] = []
        self._item: _Item | None = None  # the one that is being written
        self._index, self._numbers = -1, itertools.count()

    def open(self) -> list[Choice]:
        return [self.model.llm.respond_stream(self._messages, **self._options)]

    def whole(self, results: Sequence[Reply]) -> Json:
        (reply,) = results
        items = [
            _Item(kind, text) for kind, text in (("reasoning", reply.reasoning), ("message", reply.content)) if text
        ]
        items += [self._call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        for item in items:
            self._keep(item.as_json(_status(reply, item) if item is items[-1] else "completed"))
        return self._finished(reply)

    def begin(self, prompt_tokens: int) -> str:
        return self._frame("created", response=self._response("in_progress")) + self.ping()

    def ping(self) -> str:
        """Repeats `in_progress`, since Codex's idle timer ignores the comments that other routes send."""
        return self._frame("in_progress", response=self._response("in_progress"))

    def write(self, index: int, event: Event) -> str:
        assert not isinstance(event, LogprobsDelta)
        if isinstance(event, ToolCallStart):
            return self._close("completed") + self._open(self._call(event.id, event.name))
        frames, kind = "", {ContentDelta: "message", ReasoningDelta: "reasoning"}.get(type(event))
        if kind and not (self._item and self._item.kind == kind):
            frames = self._close("completed") + self._open(_Item(kind))
        assert self._item is not None
        self._item.text += event.text
        if self._item.kind == "custom_tool_call":
            return ""  # Its text is known only once the JSON around it is whole.
        return frames + self._text_frame(self._item, "delta", delta=event.text)

    def end(self, results: Sequence[Reply]) -> str:
        (reply,) = results
        frames = self._close(_status(reply, self._item)) if self._item else ""
        response = self._finished(reply)
        return frames + self._frame(response["status"], response=response)

    def fail(self, error: ApiError) -> str:
        details = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._frame("failed", response=self._response("failed") | {"error": details})

    def _call(self, call_id: str, shown_name: str, arguments: str = "") -> _Item:
        tool = self._tools.known_as(shown_name)
        return _Item("custom_tool_call" if tool.is_custom else "function_call", arguments, call_id, tool)

    def _keep(self, item: Json) -> None:
        """Stores a finished item at once, since a client may refer to it even after abandoning the stream."""
        self._output.append(item)
        if self._history is not None:
            self.model.store.add(item["id"], stored_form([item]))

    def _open(self, item: _Item) -> str:
        self._item, self._index = item, self._index + 1
        frames = self._frame("output_item.added", output_index=self._index, item=item.as_json("in_progress"))
        if item.tool is not None:
            return frames
        return frames + self._frame("content_part.added", **self._place(item), part=item.part())

    def _close(self, status: str) -> str:
        """The events that end the open item. A broken call gets none, since a client runs any call that is done."""
        item, self._item = self._item, None
        if item is None or (item.tool is not None and not _is_json(item.text)):
            return ""
        if item.tool is not None:
            text = item.call_text()
            frames = self._text_frame(item, "delta", delta=text["input"]) if item.tool.is_custom else ""
            frames += self._text_frame(item, "done", name=item.tool.name, **text)
        else:
            frames = self._text_frame(item, "done", text=item.text)
            frames += self._frame("content_part.done", **self._place(item), part=item.part())
        frames += self._frame("output_item.done", output_index=self._index, item=item.as_json(status))
        self._keep(item.as_json(status))
        return frames

    def _text_frame(self, item: _Item, stage: str, **data: Any) -> str:
        if item.kind == "message":
            data["logprobs"] = []
        return self._frame(f"{_ITEMS[item.kind][1]}.{stage}", **self._place(item), **data)

    def _place(self, item: _Item) -> Json:
        place = {"item_id": item.id, "output_index": self._index}
        return place if item.tool is not None else place | {"content_index": 0}

    def _frame(self, kind: str, **data: Any) -> str:
        return named_frame(f"response.{kind}", sequence_number=next(self._numbers), **data)

    def _response(self, status: str) -> Json:
        identity = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model.name}
        unset = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
        return identity | {"status": status, "output": self._output} | unset | self._echo

    def _finished(self, reply: Reply) -> Json:
        if self._history is not None:
            self.model.store.add(self.id, self._history + stored_form(self._output))
        written = len(reply.token_ids)
        reasoned = len(self.model.tokenizer.encode(reply.reasoning or "", add_special_tokens=False))
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, written)},
            "total_tokens": reply.prompt_tokens + written,
        }
        if reply.finish_reason == "stop":
            return self._response("completed") | {"usage": usage, "completed_at": int(time.time())}
        return self._response("incomplete") | {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}


def _status(reply: Reply, last: _Item) -> str:
    return "completed" if reply.finish_reason == "stop" or last.tool is not None else "incomplete"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _echo(body: Fields, used: Json, output_format: Json) -> Json:
    """The settings that a response repeats, as they took effect."""
    repeated = "instructions", "previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key"
    return {name: body.values.get(name) for name in repeated} | {
        "max_output_tokens": used["max_new_tokens"],
        "tool_choice": body.get("tool_choice", str, dict, default="auto"),
        "parallel_tool_calls": used["parallel_tool_calls"],
        "text": {"format": output_format or {"type": "text"}},
        "reasoning": {"effort": body.section("reasoning").get("effort", str), "summary": None},
        "temperature": used["temperature"],
        "top_p": 1.0 if used["top_p"] is None else used["top_p"],
        "presence_penalty": used["presence_penalty"],
        "frequency_penalty": used["frequency_penalty"],
        "metadata": body.get("metadata", dict, default={}),
        "top_logprobs": 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }
