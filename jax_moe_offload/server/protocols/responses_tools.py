"""The tools of a request to OpenAI's Responses, as the plain functions that a model knows."""

import hashlib
import json
from typing import NamedTuple

from jax_moe_offload.conversation.messages import MOST_NAME_CHARACTERS, MOST_TOOLS
from jax_moe_offload.server.exchange import Json
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.protocols import options

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ToolName(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # It takes one text, and no JSON.


class Tools:
    """Types that a provider runs, such as web_search, are skipped, since a model here cannot call them.

    Attributes:
        functions: for the library.
        declared: for a response to repeat.
    """

    def __init__(self, body: Fields) -> None:
        self.functions: list[Json] = []
        self.declared: list[Json] = []
        self._by_shown_name: dict[str, ToolName] = {}
        self._by_own_name: dict[str, list[ToolName]] = {}
        self._shown_names: dict[tuple[str | None, str], str] = {}
        tools = options.tool_sections(body)
        self._plain_names = {tool.get("name", str) for tool in tools if tool.require("type", str) != "namespace"}
        for tool in tools:
            if tool.get("type", str) == "namespace":
                self.declared.append(self._add_namespace(tool))
            else:
                self.declared += self._add(tool)
            if len(self.functions) > MOST_TOOLS:
                raise body.error("tools", f"has more than {MOST_TOOLS:,} functions in all, which is the limit")

    def shown_name(self, reference: Fields) -> str:
        """What the model calls the tool that a call or a tool_choice names."""
        namespace, name = reference.get("namespace", str) or None, reference.require("name", str)
        if namespace is None and name not in self._plain_names:
            _, namespace, _ = self.known_as(name)
        return self._shown_names.get((namespace, name)) or self._new_name(namespace, name)

    def meant_by(self, reference: Fields) -> list[str]:
        """The shown names of the tools that an entry of `allowed_tools` stands for."""
        if (kind := reference.require("type", str)) == "namespace":
            wanted = reference.require("name", str)
            return [shown for (namespace, _), shown in self._shown_names.items() if namespace == wanted]
        return [self.shown_name(reference)] if kind in ("function", "custom") else []

    def known_as(self, shown_name: str) -> ToolName:
        """A model may drop the namespace. That is put back if only one has such a tool."""
        if shown_name in self._by_shown_name:
            return self._by_shown_name[shown_name]
        meant = self._by_own_name.get(shown_name, [])
        return meant[0] if len(meant) == 1 else ToolName(shown_name)

    def _add_namespace(self, group: Fields) -> Json:
        name, description = group.require("name", str), group.get("description", str, default="")
        first = len(self.functions)
        declared = [one for tool in options.tool_sections(group) for one in self._add(tool, name)]
        if declared and description:  # Only once, since an MCP server's instructions may be long.
            _describe(self.functions[first], f"About all tools of {name}: {description}")
        return {"type": "namespace", "name": name, "description": description, "tools": declared}

    def _add(self, tool: Fields, namespace: str | None = None) -> list[Json]:
        """Adds one tool. Returns a list of its declaration, which is empty if its type is skipped."""
        if (kind := tool.require("type", str)) not in ("function", "custom"):
            return []
        converted = options.function_tool(tool)
        function = converted["function"]
        name, declared = function["name"], {"type": kind, "strict": False, **function}
        if kind == "custom":
            declared = {"type": kind, "name": name, "description": function["description"]}
            function["parameters"] = _ONE_TEXT
            if grammar := tool.section("format").get("definition", str):
                _describe(converted, f"The input follows this grammar:\n{grammar}")
        function["name"] = self._shown_names.get((namespace, name)) or self._new_name(namespace, name)
        self._shown_names[namespace, name] = function["name"]
        known = self._by_shown_name[function["name"]] = ToolName(name, namespace, kind == "custom")
        self._by_own_name.setdefault(name, []).append(known)
        self.functions.append(converted)
        return [declared]

    def _new_name(self, namespace: str | None, name: str) -> str:
        if namespace is None:
            return name
        joined = f"{namespace.rstrip('_')}__{name}"
        if (
            len(joined) <= MOST_NAME_CHARACTERS
            and joined not in self._plain_names
            and joined not in self._by_shown_name
        ):
            return joined
        digest = hashlib.sha256(json.dumps([namespace, name]).encode()).hexdigest()[:8]
        return f"{joined[: MOST_NAME_CHARACTERS - 9]}_{digest}"


def tool_choice(body: Fields, tools: Tools) -> str | Json:
    """The request's `tool_choice`, in the shape of chat completions."""
    if isinstance(given := body.get("tool_choice", str, dict, default="auto"), str):
        return given
    choice = body.section("tool_choice")
    if choice.kind("function", "custom", "allowed_tools") != "allowed_tools":
        return options.named_tool(tools.shown_name(choice))
    allowed = [options.named_tool(name) for tool in options.tool_sections(choice) for name in tools.meant_by(tool)]
    mode = choice.choice("mode", ("auto", "required"), default="auto")
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}


def custom_input(arguments: str) -> str:
    """The text for a custom tool, from the call that the model wrote."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments


def _describe(tool: Json, more: str) -> None:
    tool["function"]["description"] = options.PARAGRAPH.join(filter(None, (tool["function"]["description"], more)))
