"""JSON Schema's keywords: which values each may have, and which cannot be enforced."""

from collections.abc import Callable
from typing import Any

from jax_moe_offload.conversation.schema.model import BOUNDS, TYPES

Part = dict[str, Any]  # one object of a schema, as it was given

COMBINING = "$ref", "allOf", "anyOf", "oneOf"
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}  # after "min" and "max"
# By the type that each is about, or None for all.
UNENFORCEABLE = {
    None: ("not", "if", "$dynamicRef", "$recursiveRef"),
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
# What hand-written tools call the types. It is a fault, but the meaning is plain.
_ALIASES = dict(str="string", int="integer", float="number", bool="boolean", list="array", dict="object")


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_type(value: object) -> bool:
    return value in (*TYPES, "integer")


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


_VALID: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: _is_type(value) or _list_of(_is_type)(value),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "required": _list_of(_is_text),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("$ref", "pattern", "format"), _is_text),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(_is_schema)),
    **dict.fromkeys(("properties", "patternProperties"), lambda value: isinstance(value, dict)),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), _is_schema),
    **dict.fromkeys(BOUNDS, _is_number),
    **{end + measure: _is_count for end in ("min", "max") for measure in SIZES.values()},
}
CONSTRAINING = {*_VALID, *(keyword for keywords in UNENFORCEABLE.values() for keyword in keywords)} - {*COMBINING}
# No reader of the schema needs these once its references are resolved.
PLUMBING = {*COMBINING, "$defs", "definitions", "$schema", "$id", "$anchor", "discriminator"}


def modernised(given: Part, report: Callable[[str], None]) -> Part:
    """A copy in the terms of draft 2020-12, without the keywords whose values are not valid. Those are reported."""
    part = dict(given)
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.pop("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    for keyword, idle in (("uniqueItems", False), ("unevaluatedItems", True), ("unevaluatedProperties", True)):
        if part.get(keyword) is idle:
            del part[keyword]
    for keyword in [keyword for keyword, value in part.items() if keyword in _VALID and not _VALID[keyword](value)]:
        value = part.pop(keyword)
        report(f"{keyword}={value!r:.80} is not valid")
        if keyword == "type" and _is_text(value) and _is_type(meant := _ALIASES.get(value.lower(), value.lower())):
            part["type"] = meant
    return part
