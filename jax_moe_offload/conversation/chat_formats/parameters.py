"""Arguments that are written one by one, with strings bare. Only the tool's schema tells the string "1" from 1."""

import json
from collections.abc import Mapping
from typing import Any

from jax_moe_offload.conversation.chat_formats.base import Function
from jax_moe_offload.conversation.chat_formats.grammar import Grammar
from jax_moe_offload.conversation.chat_formats.scanner import Malformed
from jax_moe_offload.conversation.chat_formats.turn import Turn, parse_json

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's and Gemma's templates write these.


class ArgumentWriter:
    """Starts a call, and turns its keys and bare values into a JSON object as they come."""

    def __init__(self, turn: Turn, name: str) -> None:
        turn.start_call(name)
        turn.write_arguments("{")
        self._turn, self._schema = turn, turn.expected.tools.get(name, {}).get("parameters", {})
        self._separator = ""
        self._types: set[str | None] = set()
        self._held: list[str] = []

    def start_value(self, key: str) -> None:
        schema = properties_of(self._schema).get(key)
        self._types, self._held = {option.get("type") for option in alternatives(schema, self._schema)}, []
        quote = '"' if self._types == {"string"} else ""
        self._turn.write_arguments(f"{self._separator}{_json(key)}: {quote}")
        self._separator = ", "

    def write(self, text: str) -> None:
        if self._types == {"string"}:
            self._turn.write_arguments(_json(text)[1:-1])
        else:
            self._held.append(text)

    def end_value(self) -> None:
        self._turn.write_arguments('"' if self._types == {"string"} else self._typed("".join(self._held)))

    def end_call(self) -> None:
        self._turn.write_arguments("}")
        self._turn.end_call()

    def _typed(self, text: str) -> str:
        spelled = PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = _type_of(parse_json(spelled))
        except Malformed:
            return _json(text)
        fits = bool({kind, "number" if kind == "integer" else kind} & self._types)
        return spelled if kind != "string" and (fits or "string" not in self._types) else _json(text)


def parameters_grammar(grammar: Grammar, function: Function, before: tuple[str, ...], closer: str, after: str) -> str:
    """Each parameter in turn: `before`, in which "{}" stands for its key, the value, `closer`, `after`."""
    root, expressions = function["parameters"], []
    required = required_keys(root)
    for key in {**properties_of(root), **required}:
        options = alternatives(properties_of(root).get(key), root)
        if values := [_value_grammar(grammar, option, function, closer) for option in options]:
            start = grammar.literal(*(part.replace("{}", key) for part in before))
            parameter = f"({start} {grammar.either(values)} {grammar.literal(after)})"
            expressions.append(parameter if key in required else f"{parameter}?")
    return " ".join(expressions)


def _value_grammar(grammar: Grammar, option: Schema, function: Function, closer: str) -> str:
    if "const" in option:
        value = option["const"]
        return grammar.literal(value if isinstance(value, str) else _json(value), closer)
    if option.get("type") in ("string", None):
        return grammar.text_until(closer, *bounds(option, "Length"))
    return f"{json_value_grammar(grammar, option, function)} {grammar.literal(closer)}"


def json_value_grammar(grammar: Grammar, option: Schema, function: Function) -> str:
    """`option` is a part of the function's schema, and may refer to its definitions."""
    schema = {**_definitions(option, function["parameters"]), **option}
    return grammar.json(schema, lenient=not function.get("strict"))


def bounds(option: Schema, measure: str) -> tuple[int, int | None]:
    """The least and the most that a schema allows of its "Length" or its "Items"."""
    least, most = option.get(f"min{measure}"), option.get(f"max{measure}")
    return least if type(least) is int else 0, most if type(most) is int else None


def required_keys(schema: Schema) -> dict[str, None]:
    """As an ordered set."""
    return dict.fromkeys(map(str, schema["required"] if isinstance(schema.get("required"), list) else []))


def _definitions(option: Schema, root: Schema) -> Schema:
    return {key: root[key] for key in ("$defs", "definitions") if key in root} if "$ref" in _json(option) else {}


def properties_of(schema: Schema) -> Schema:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one type or with none."""
    options: list[Schema] = []
    pending: list[Any] = [schema]
    followed = set()
    while pending:
        match pending.pop():
            case {"const": value}:
                options.append({"type": _type_of(value), "const": value})
            case {"enum": list(values)}:
                pending += [{"const": value} for value in values]
            case {"type": str()} as option:
                options.append(option)
            case {"type": list(kinds)} as option:
                pending += [{**option, "type": kind} for kind in (*_TYPES.values(), "null") if kind in kinds]
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": [_] as branches}:
                pending += branches
            case {"$ref": str(path)}:
                pending += [] if path in followed else [_follow(path, root)]
                followed.add(path)
            case False:
                pass
            case _:
                options.append({})
    return options


def _follow(path: str, root: Schema) -> object:
    found: object = root
    for key in path.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
