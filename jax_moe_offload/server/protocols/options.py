"""Settings that several protocols have, as the arguments of the library."""

from collections.abc import Sequence

from jax_moe_offload.conversation.history import PARAGRAPH as PARAGRAPH  # between the parts of a message
from jax_moe_offload.generation import Generation
from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.settings import MOST_LISTED_TOOLS

ANY_OBJECT = {"type": "object"}


def tool_sections(body: Fields) -> list[Fields]:
    return body.sections("tools", MOST_LISTED_TOOLS)


def function_tool(fields: Fields, schema: str = "parameters") -> Json:
    """A tool in the shape of chat completions. Name, description and parameters are always set, as templates need."""
    function = {
        "name": fields.require("name", str),
        "description": fields.get("description", str, default=""),
        "parameters": fields.schema(schema) or {"type": "object", "properties": {}},
    }
    if fields.get("strict", bool):
        function["strict"] = True
    return {"type": "function", "function": function}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def output_schema(body: Fields, output_format: Fields, holder: Fields) -> Json:
    """The library's `json_schema` and `strict_schema`, from the request's output format."""
    return {"json_schema": _schema(body, output_format, holder), "strict_schema": holder.get("strict", bool)}


def _schema(body: Fields, output_format: Fields, holder: Fields) -> Json | None:
    """`holder` is the protocol's place for the schema. llama-server also takes it in the format, or in the body."""
    kind = output_format.kind("text", "json_object", "json_schema") if output_format.values else "text"
    beside = body.schema("json_schema")
    if kind == "text":
        output_format.only("schema", why="the type text takes no schema")
        return beside
    given = (
        schema for schema in (holder.schema("schema"), output_format.schema("schema"), beside) if schema is not None
    )
    if (schema := next(given, ANY_OBJECT if kind == "json_object" else None)) is None:
        raise holder.error("schema", "is missing; give an object")
    return schema


def wants_usage(body: Fields) -> bool:
    return body.section("stream_options").get("include_usage", bool, default=False)


def completion_usage(answers: Sequence[Generation], n: int) -> Json:
    """A prompt counts once, though `n` answers in a row share it."""
    prompt = sum(answer.prompt_tokens for answer in answers[::n])
    written = sum(len(answer.token_ids) for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": sum(answer.cached_tokens for answer in answers[::n])},
    }
