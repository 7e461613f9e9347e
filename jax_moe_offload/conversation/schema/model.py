"""The normal form itself: a graph in which each schema is a plain union, and each of its options has one type."""

import dataclasses
import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from jax_moe_offload.conversation.schema.patterns import matches

TYPES = "string", "number", "boolean", "null", "array", "object"  # "integer" is a part of "number".
BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

_Verdicts = dict[tuple[int, int], bool]  # by the identities of a schema and a value


@dataclasses.dataclass(eq=False, repr=False)
class Schema:
    """It allows what any of its options does. A recursive schema is among its own descendants."""

    options: list["Option"] = dataclasses.field(default_factory=list)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # its description and the like

    @property
    def types(self) -> set[str]:
        return {option.type for option in self.options}

    def accepts(self, value: object, known: _Verdicts | None = None) -> bool:
        """`known` keeps nested unions from taking exponential time."""
        known, key = {} if known is None else known, (id(self), id(value))
        if key not in known:
            known[key] = self is ANYTHING or any(option.accepts(value, known) for option in self.options)
        return known[key]


ANYTHING, NOTHING = Schema(), Schema()


@dataclasses.dataclass(eq=False, repr=False)
class Option:
    type: str
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)  # as they were given, for the prompt
    values: list[Any] | None = None  # of an enum, which are never arrays or objects
    least: int = 0  # characters, items or keys
    most: int | None = None
    bounds: dict[str, int | float] = dataclasses.field(default_factory=dict)  # by the keywords in `BOUNDS`
    multiple_of: int | float | None = None
    patterns: tuple[str, ...] = ()

    first_items: list[Schema] = dataclasses.field(default_factory=list)
    items: Schema = ANYTHING  # after those

    properties: dict[str, Schema] = dataclasses.field(default_factory=dict)  # with every required key
    required: frozenset[str] = frozenset()
    other_keys: Schema = ANYTHING  # the strings that may be keys besides
    by_pattern: dict[str, Schema] = dataclasses.field(default_factory=dict)  # their values, if they match
    other_values: Schema = ANYTHING  # and if they do not

    @property
    def is_open(self) -> bool:
        """Whether an object may have keys that are not in `properties`."""
        return bool(self.other_keys.options) and any(s.options for s in (self.other_values, *self.by_pattern.values()))

    @property
    def is_any_string(self) -> bool:
        return self.type == "string" and (self.values, self.least, self.most, self.patterns) == (None, 0, None, ())

    def schemas_of(self, key: str) -> list[Schema]:
        """The schemas that a key's value must all meet."""
        if key in self.properties:
            return [self.properties[key]]
        if not self.other_keys.accepts(key):
            return [NOTHING]
        return [schema for pattern, schema in self.by_pattern.items() if matches(pattern, key)] or [self.other_values]

    def accepts(self, value: Any, known: _Verdicts | None = None) -> bool:
        if not self.has_type_of(value):
            return False
        if self.values is not None:
            return value in self.values
        if self.type in ("integer", "number"):
            return all(BOUNDS[keyword](value, bound) for keyword, bound in self.bounds.items()) and (
                self.multiple_of is None or _is_multiple(value, self.multiple_of)
            )
        if self.type in ("boolean", "null"):
            return True
        if len(value) < self.least or (self.most is not None and len(value) > self.most):
            return False
        if self.type == "string":
            return all(matches(pattern, value) for pattern in self.patterns)
        known = {} if known is None else known
        if self.type == "array":
            return all(self.schema_at(index).accepts(item, known) for index, item in enumerate(value))
        return self._accepts_members(value, known)

    def schema_at(self, index: int) -> Schema:
        return self.first_items[index] if index < len(self.first_items) else self.items

    def has_type_of(self, value: object) -> bool:
        kind = type_of(value)
        return kind == self.type or (kind, self.type) == ("integer", "number")

    def _accepts_members(self, members: Mapping[str, Any], known: _Verdicts) -> bool:
        return self.required <= members.keys() and all(
            schema.accepts(value, known) for key, value in members.items() for schema in self.schemas_of(key)
        )


ANYTHING.options = [Option(kind) for kind in TYPES]


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_NAMES.get(type(value), "null")


def _is_multiple(value: int | float, step: int | float) -> bool:
    """In decimal, as both were written."""
    return abs(value) != float("inf") and Fraction(str(value)) % Fraction(str(step)) == 0
