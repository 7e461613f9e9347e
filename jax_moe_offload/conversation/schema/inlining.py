"""Writes a normal form out as plain nested JSON, for templates that read only `type`, `properties` and `items`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jax_moe_offload.conversation.schema.keywords import COMBINING, Part
from jax_moe_offload.conversation.schema.model import ANYTHING, Option, Schema
from jax_moe_offload.conversation.schema.normalise import normal_form
from jax_moe_offload.engine.schemas import containers

Union = Callable[[list[Part]], Part]  # how a template is shown several options, of which none is null

_DEPTHS = 16, 8, 6, 4, 3, 2, 1
_SPARE_CHARACTERS, _MOST_GROWTH = 2**13, 8
_NESTED = {"properties", "items", "prefixItems", "required", "additionalProperties", "patternProperties", "const"}


class _TooLong(Exception):
    pass


def inlined(parameters: Mapping[str, Any], union: Union) -> Mapping[str, Any]:
    """A definition is shown at each use, but not within itself. If that is too long, the deepest levels go."""
    parts = (part for _, part in containers(dict(parameters)) if isinstance(part, dict))
    if not any(map(_hides_fields, parts)):
        return parameters
    objects = [option for option in normal_form(parameters).schema.options if option.type == "object"]
    if not any(option.properties for option in objects):
        return parameters
    for depth in _DEPTHS:
        writer = _Writer(union, depth, _SPARE_CHARACTERS + _MOST_GROWTH * len(json.dumps(parameters)))
        try:
            return one_object([writer.option(option, ()) for option in objects], union)
        except _TooLong:
            continue
    return parameters


def one_object(objects: list[Part], union: Union) -> Part:
    """Merges the branches of a union into one object, with every branch's keys. It requires those that all require."""
    if len(objects) == 1:
        return objects[0]
    versions: dict[str, dict[str, Part]] = {}
    for one in objects:
        for key, part in one.get("properties", {}).items():
            versions.setdefault(key, {})[json.dumps(part)] = part
    required = set.intersection(*(set(one.get("required", ())) for one in objects))
    return {
        "type": "object",
        "properties": {key: _joined(list(parts.values()), union) for key, parts in versions.items()},
        "required": [key for key in versions if key in required],
    }


def _hides_fields(part: Part) -> bool:
    has_several_types = isinstance(part.get("type"), list)
    return bool(part.keys() & set(COMBINING) or (has_several_types and part.keys() & {"properties", "items", "enum"}))


def _joined(parts: list[Part], union: Union) -> Part:
    if len(parts) > 1 and all("enum" in part and part.get("type") == parts[0].get("type") for part in parts):
        return parts[0] | {"enum": list(dict.fromkeys(value for part in parts for value in part["enum"]))}
    return parts[0] if len(parts) == 1 else union(parts)


class _Writer:
    def __init__(self, union: Union, depth: int, characters: int) -> None:
        self._union, self._depth, self._characters = union, depth, characters

    def schema(self, schema: Schema, trail: tuple[Option, ...]) -> Part:
        """`trail` has the options that this one is within."""
        self._spend(schema.notes)
        if schema.options == ANYTHING.options or not schema.options:
            return dict(schema.notes)
        options = [option for option in schema.options if option.type != "null"] or schema.options
        if any("type" not in option.keywords and option.properties for option in options):
            options = [option for option in options if "type" in option.keywords or option.type == "object"]
        nullable = {"nullable": True} if "null" in schema.types and len(schema.types) > 1 else {}
        return _joined([self.option(option, trail) for option in options], self._union) | nullable | schema.notes

    def option(self, option: Option, trail: tuple[Option, ...]) -> Part:
        part = {keyword: value for keyword, value in option.keywords.items() if keyword not in _NESTED | {"enum"}}
        part["type"] = option.type
        if option.values is not None:
            part["enum"] = option.values
        self._spend(part)
        if option in trail or len(trail) == self._depth:
            return part | ({"properties": {}} if option.type == "object" else {})
        trail = (*trail, option)
        if option.type == "array" and (items := option.schema_at(0)) is not ANYTHING:
            if option.first_items:
                items = Schema([one for item in (*option.first_items, option.items) for one in item.options])
            part["items"] = self.schema(items, trail)
        if option.properties or (option.type == "object" and "properties" in option.keywords):
            self._spend(list(option.properties))
            part["properties"] = {key: self.schema(one, trail) for key, one in option.properties.items() if one.options}
        if option.required:
            given = option.keywords["required"]
            part["required"] = [*given, *sorted(option.required.difference(given))]
        if option.type == "object" and "additionalProperties" in option.keywords:
            others = option.other_values
            is_plain = others is ANYTHING or not others.options
            part["additionalProperties"] = others is ANYTHING if is_plain else self.schema(others, trail)
        return part

    def _spend(self, shown: object) -> None:
        self._characters -= len(json.dumps(shown))
        if self._characters < 0:
            raise _TooLong
