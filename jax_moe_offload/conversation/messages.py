"""Checks messages, tools and tool_choice in OpenAI's shapes, and gives each one plain form."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.conversation.album import MARK, Album
from jax_moe_offload.conversation.chat_formats.base import Function, Message
from jax_moe_offload.conversation.chat_formats.scanner import NAME
from jax_moe_offload.engine.schemas import MOST_SCHEMA_CHARACTERS, checked_json

MOST_MESSAGES, MOST_TOOLS, MOST_NAME_CHARACTERS = 2**14, 2**10, 128
# In the place of a file, such as a PDF, in a tool's result. An agent keeps that result, so a refusal would recur.
UNREAD_FILE = "[A file was left out here, because this model cannot read files. Get its content as text instead.]"
_ROLES = "system", "developer", "user", "assistant", "tool"
# To drop one of these from a message would change what the model is told.
_UNREAD_KEYS = {
    "images": "give them in content, as parts",
    "audio": "give only text",
    "function_call": "give it in tool_calls",
}
_RESERVED_VARIABLES = "messages", "tools", "add_generation_prompt"


def checked_messages(messages: object, album: Album | None = None) -> list[Message]:
    """Contents become strings, arguments dicts, and the developer the system. Images go into `album`."""
    given, album = _list("messages", messages, MOST_MESSAGES), Album() if album is None else album
    if not given:
        raise ValueError("messages is empty; give at least one")
    checked = [_message(f"messages[{index}]", message, album) for index, message in enumerate(given)]
    results = [message for message in checked if message["role"] == "tool"]
    for result, text in zip(results, album.without_unusable([result["content"] for result in results]), strict=True):
        result["content"] = text
    return checked


def checked_tools(tools: object) -> dict[str, Function]:
    """The functions, by name."""
    functions: dict[str, Function] = {}
    for index, tool in enumerate(_list("tools", [] if tools is None else tools, MOST_TOOLS)):
        field = f"tools[{index}].function"
        function = checked_json(field, _function(f"tools[{index}]", tool), MOST_SCHEMA_CHARACTERS)
        function = {key: value for key, value in function.items() if value is not None}
        name = checked_text(f"{field}.name", function.get("name"))
        if not (0 < len(name) <= MOST_NAME_CHARACTERS and NAME.fullmatch(name)):
            raise ValueError(
                f"{field}.name={name!r:.80} is not valid; give 1 to {MOST_NAME_CHARACTERS} letters, digits or _-.:/"
            )
        if name in functions:
            raise ValueError(f"{field}.name={name!r} is that of an earlier tool; give each its own")
        checked_text(f"{field}.description", function.setdefault("description", ""))
        _object(f"{field}.parameters", function.setdefault("parameters", {"type": "object", "properties": {}}))
        functions[name] = function
    return functions


class ToolChoice(NamedTuple):
    allowed: dict[str, Function]  # those that the answer may call
    required: bool = False  # It must call one.
    once: bool = False


def chosen_tools(tool_choice: object, functions: dict[str, Function]) -> ToolChoice:
    match tool_choice:
        case "auto" | None:
            return ToolChoice(functions)
        case "none":
            return ToolChoice({})
        case "required" if functions:
            return ToolChoice(functions, required=True)
        case "required":
            raise ValueError("tool_choice='required' needs tools; give at least one")
        case {"type": "function", "function": {"name": str()}}:
            return ToolChoice(_named([tool_choice], functions), required=True, once=True)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": tools}}:
            return chosen_tools(mode, _named(_list("tool_choice's allowed_tools", tools, MOST_TOOLS), functions))
    raise ValueError(
        f"tool_choice={tool_choice!r:.80} is not valid; give 'auto', 'none', 'required',"
        " {'type': 'function', 'function': {'name': ...}}"
        " or {'type': 'allowed_tools', 'allowed_tools': {'mode': 'auto', 'tools': [...]}}"
    )


def _named(tools: list[Any], functions: dict[str, Function]) -> dict[str, Function]:
    names = [checked_text("tool_choice's name", _function("tool_choice", tool).get("name")) for tool in tools]
    for name in names:
        if name not in functions:
            raise ValueError(f"tool_choice names {name!r:.80}, which is not among tools; add it, or name another")
    return {name: function for name, function in functions.items() if name in names}


def checked_variables(variables: object) -> dict[str, Any]:
    checked = dict(_object("template_variables", {} if variables is None else variables))
    for name in checked:
        if name in _RESERVED_VARIABLES or not isinstance(name, str):
            raise ValueError(f"template_variables cannot set {name!r}; leave it out")
    return checked


def _message(field: str, given: object, album: Album) -> Message:
    given = _object(field, given)
    if (role := given.get("role")) not in _ROLES:
        raise ValueError(f"{field}.role={role!r:.80} is not valid; use one of {list(_ROLES)}")
    for key, fix in _UNREAD_KEYS.items():
        if given.get(key):
            raise ValueError(f"{field}.{key} is not supported; {fix}")
    content = "" if given.get("content") is None and role == "assistant" else given.get("content")
    message: Message = {
        "role": "system" if role == "developer" else role,
        "content": checked_content(f"{field}.content", content, role, album),
    }
    if role == "tool":
        message["tool_call_id"] = checked_text(f"{field}.tool_call_id", given.get("tool_call_id") or "")
    if role == "assistant":
        for key in ("reasoning", "reasoning_content"):
            if given.get(key):
                message["reasoning_content"] = checked_text(f"{field}.{key}", given[key])
        if given.get("tool_calls"):
            calls = enumerate(_list(f"{field}.tool_calls", given["tool_calls"], MOST_TOOLS))
            message["tool_calls"] = [_call(f"{field}.tool_calls[{index}]", call) for index, call in calls]
    return message


def checked_content(field: str, content: object, role: str, album: Album) -> str:
    """Content as one string. A newline separates two texts, and nothing a text from an image, as in the templates."""
    if not isinstance(content, list | tuple):
        return checked_text(field, content)
    texts = [_part(f"{field}[{index}]", part, role, album) for index, part in enumerate(content)]
    runs = itertools.groupby(texts, lambda text: bool(MARK.match(text)))
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _part(field: str, given: object, role: str, album: Album) -> str:
    match part := _object(field, given):
        case {"type": "text"}:
            return checked_text(f"{field}.text", part.get("text"))
        case {"type": "image_url", "image_url": {"url": source} | source} | {"type": "image", "image": source}:
            return album.add(f"{field}.{part['type']}", source, role)
        case {"type": "image_url" | "image" as kind}:
            raise ValueError(f"{field}.{kind} is missing; give the image there")
        case {"type": "file"} if role == "tool":
            return UNREAD_FILE
    raise ValueError(f"{field}.type={part.get('type')!r:.80} is not supported; give 'text' or 'image_url'")


def _call(field: str, call: Any) -> dict[str, Any]:
    function = _function(field, call)
    name = checked_text(f"{field}.function.name", function.get("name"))
    arguments = _arguments(f"{field}.function.arguments", function.get("arguments"))
    call_id = checked_text(f"{field}.id", call.get("id") or "")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(field: str, arguments: object) -> dict[str, Any]:
    if not isinstance(arguments, str):
        return checked_json(field, {} if arguments is None else arguments)
    try:
        return checked_json(field, json.loads(arguments))
    except (ValueError, RecursionError):
        # A streaming client keeps a call that was cut short. To refuse it would fail every later turn as well.
        return {}


def _function(field: str, holder: object) -> Mapping[str, Any]:
    holder = _object(field, holder)
    if (kind := holder.get("type", "function")) != "function":
        raise ValueError(f"{field}.type={kind!r:.80} is not supported; give only those of type 'function'")
    return _object(f"{field}.function", holder.get("function"))


def _list(field: str, value: object, most: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{field} is {_kind(value)}; give a list")
    if len(value) > most:
        raise ValueError(f"{field} has {len(value):,} entries, and the limit is {most:,}; give fewer")
    return list(value)


def _object(field: str, value: object) -> Mapping[str, Any]:
    cancellation_point()  # Every message, part, call and tool comes by here.
    if not isinstance(value, Mapping):
        raise ValueError(f"{field} is {_kind(value)}; give an object, as a dict")
    return value


def checked_text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{field} is {_kind(value)}; give a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{field} has {value[error.start]!r}, which is no character; give valid UTF-8") from None
    return value


def _kind(value: object) -> str:
    return "missing" if value is None else f"of type {type(value).__name__}"
