"""OpenAI's chat completions. The library takes their messages as they are."""

from collections.abc import Sequence

from jax_moe_offload.engine.sampling import MOST_LOGPROBS
from jax_moe_offload.generation import ArgumentsDelta, ContentDelta, ReasoningDelta, Reply, ToolCallStart
from jax_moe_offload.server.exchange import Choice, Event, Exchange, Json, ServedModel, frame
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import options, reasoning, sampling
from jax_moe_offload.server.protocols.logprobs import LogprobsWriter


class ChatCompletion(Exchange):
    id_prefix = "chatcmpl-"

    def __init__(self, body: Fields, model: ServedModel) -> None:
        super().__init__(body, model)
        self.choices = body.count(body.synonym("n", "n_cmpl"), 1, default=1)
        self.wants_logprobs = body.get("logprobs", bool, default=False)
        top = body.count("top_logprobs", 0, MOST_LOGPROBS, default=0)
        if top and not self.wants_logprobs:
            raise body.error("top_logprobs", "needs logprobs to be true")
        self._logprobs = LogprobsWriter(model) if self.wants_logprobs else None
        self._wants_usage = options.wants_usage(body)
        self._messages = _messages(body)
        output_format = body.section("response_format")
        self._options: Json = sampling.sampling(body, model) | {
            "tools": [_tool(tool) for tool in options.tool_sections(body)] or None,
            "tool_choice": body.get("tool_choice", str, dict, default="auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", bool, default=True),
            "template_variables": reasoning.template_variables(body, model),
            "max_new_tokens": sampling.max_new_tokens(body, model),
            **options.output_schema(body, output_format, output_format.section("json_schema")),
            "logprobs": top if self.wants_logprobs else None,
        }
        body.only("modalities", ["text"], why="this server writes only text")
        body.only("best_of", 1, self.choices, why="this server does not rank answers")
        body.only_off("echo", False)
        body.ignore("prediction", "verbosity")  # Hints, for which these models have no setting.
        body.refuse_unread()

    def open(self) -> Sequence[Choice]:
        return self.model.llm.respond_streams(self.choices, self._messages, **self._options)

    def whole(self, results: Sequence[Reply]) -> Json:
        choices = [
            {
                "index": index,
                "message": _message(reply),
                "logprobs": self._logprobs and self._logprobs.for_chat(reply.logprobs or ()),
                "finish_reason": _finish_reason(reply),
            }
            for index, reply in enumerate(results)
        ]
        return self._body("chat.completion", choices) | {"usage": options.completion_usage(results, self.choices)}

    def begin(self, prompt_tokens: int) -> str:
        return "".join(self._chunk(index, {"role": "assistant", "content": ""}) for index in range(self.choices))

    def write(self, index: int, event: Event) -> str:
        if isinstance(event, ContentDelta):
            return self._chunk(index, {"content": event.text})
        if isinstance(event, ReasoningDelta):
            return self._chunk(index, _reasoning(event.text))
        if isinstance(event, ToolCallStart):
            call = {"index": event.index} | options.tool_call(event.id, event.name, "")
            return self._chunk(index, {"tool_calls": [call]})
        if isinstance(event, ArgumentsDelta):
            return self._chunk(index, {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]})
        assert self._logprobs is not None
        return self._chunk(index, {}, logprobs=self._logprobs.for_chat(event.tokens))

    def end(self, results: Sequence[Reply]) -> str:
        frames = [self._chunk(index, {}, finish_reason=_finish_reason(reply)) for index, reply in enumerate(results)]
        if self._wants_usage:
            usage = options.completion_usage(results, self.choices)
            frames.append(frame(self._body("chat.completion.chunk", []) | {"usage": usage}))
        return "".join(frames) + "data: [DONE]\n\n"

    def _chunk(self, index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> str:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return frame(self._body("chat.completion.chunk", [choice]))

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model.name, "choices": choices}


def _messages(body: Fields) -> list[Json]:
    """The messages. A last one from the assistant is continued, unless vLLM's or llama-server's fields say not to."""
    messages = body.require("messages", list)
    continues = body.get("continue_final_message", bool, str)
    opens = body.get("add_generation_prompt", bool)
    if not (messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"):
        body.only("add_generation_prompt", True, why="the last message is not the assistant's")
    elif continues is False or (opens and not continues):
        return [*messages, {"role": "assistant", "content": ""}]
    return messages


def _tool(tool: Fields) -> Json:
    tool.kind("function")
    return options.function_tool(tool.section("function"))


def _reasoning(text: str) -> Json:
    """The reasoning under both of the names that clients look for."""
    return {"reasoning": text, "reasoning_content": text}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content or "", "refusal": None, "annotations": []}
    if reply.reasoning:
        message |= _reasoning(reply.reasoning)
    if reply.tool_calls:
        calls = [options.tool_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        message |= {"content": reply.content or None, "tool_calls": calls}
    return message


def _finish_reason(reply: Reply) -> str:
    if reply.finish_reason != "stop":
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"
