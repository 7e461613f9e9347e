"""Brings a JSON schema into the normal form.

References, `allOf` and unions are multiplied out one level at a time, into alternatives that are each a set of parts
which all hold. A set of parts is only ever expanded once, so recursion ends and shared definitions stay shared.
"""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jax_moe_offload.conversation.schema import patterns
from jax_moe_offload.conversation.schema.analysis import are_exclusive, prune, text_terminal
from jax_moe_offload.conversation.schema.keywords import (
    CONSTRAINING,
    PLUMBING,
    SIZES,
    UNENFORCEABLE,
    Part,
    modernised,
)
from jax_moe_offload.conversation.schema.model import ANYTHING, BOUNDS, NOTHING, TYPES, Option, Schema, type_of
from jax_moe_offload.conversation.schema.references import References
from jax_moe_offload.engine.schemas import MOST_DEPTH, MOST_PATTERNS

_Alternative = tuple[Part, ...]

_OBJECT, _STRING = {"type": "object"}, {"type": "string"}
# The work on a schema is bounded in steps: its budget grows with its length, and matches and probes cost extra.
_SPARE_STEPS, _STEPS_PER_CHARACTER, _STEPS_PER_MATCH, _STEPS_PER_PROBE = 4096, 2, 8, 64
_UNREACHABLE_SIZE = 2**24  # No answer is so long.
_MOST_EXACT = 2**53  # llguidance holds a number's bounds as floats.
_MOST_WHOLE = 2**128  # An integer's bounds become a pattern, with a few branches for each digit.


class NormalForm(NamedTuple):
    """`schema` allows all that the given one does. If there are no gaps or faults, it allows no more."""

    schema: Schema
    gaps: list[str]  # keywords that it leaves out
    faults: list[str]  # what is wrong with the given one


class _TooComplex(Exception):
    pass


def normal_form(given: Mapping[str, Any], strict: bool = False) -> NormalForm:
    """Only if `strict` does it work out whether reading `oneOf` as `anyOf` leaves a gap."""
    return _Normaliser(dict(given), (), strict).result()


def arguments_form(function: Mapping[str, Any]) -> NormalForm:
    """The normal form of a tool's parameters: an object that, if it lists its keys, takes no others by default."""
    form = _Normaliser(function["parameters"], (_OBJECT,), bool(function.get("strict"))).result()
    options = [option for option in form.schema.options if option.type == "object"]
    listed = {key: schema for option in options for key, schema in option.properties.items()}
    closed = [_closed(option, listed if len(options) * len(listed) <= _SPARE_STEPS else {}) for option in options]
    return form._replace(schema=Schema(closed or [Option("object")], form.schema.notes))


def _closed(option: Option, listed: dict[str, Schema]) -> Option:
    """Forbids undeclared keys, unless the schema speaks of them. `listed` has the keys of every branch of a union."""
    keywords = option.keywords
    says_so = keywords.keys() & {"additionalProperties", "patternProperties", "propertyNames"}
    possible = sum(bool(schema.options) for schema in option.properties.values())
    if says_so or "properties" not in keywords or option.least > possible:
        return option
    others = {key: schema for key, schema in listed.items() if key not in option.properties}
    return dataclasses.replace(option, properties=option.properties | others, other_values=NOTHING)


class _Normaliser:
    """Parts are told apart by identity, so the tables keep alive every one that they have seen."""

    def __init__(self, root: Part, beside_root: _Alternative, strict: bool) -> None:
        self._root, self._beside_root, self._strict, self._references = root, beside_root, strict, References(root)
        self._steps = _SPARE_STEPS + _STEPS_PER_CHARACTER * len(json.dumps(root))
        self._gaps: dict[str, None] = {}
        self._faults: dict[str, None] = {}
        self._schemas: dict[frozenset[int], tuple[Schema, list[Any]]] = {}
        self._pending: collections.deque[tuple[Schema, list[Any]]] = collections.deque()
        self._expanded: dict[int, tuple[Part, list[_Alternative]]] = {}
        self._options: dict[frozenset[int], list[Option]] = {}
        self._patterns: dict[str, bool] = {}  # whether each is supported
        self._one_ofs: list[list[Schema]] = []

    def result(self) -> NormalForm:
        schema = self._schema([self._root, *self._beside_root])
        try:
            while self._pending:
                self._fill(*self._pending.popleft())
            prune([schema for schema, _ in self._schemas.values()], self._spend)
            if not all(are_exclusive(branches, self._spend) for branches in self._one_ofs):
                self._gaps["oneOf with branches that overlap"] = None
        except _TooComplex:
            return NormalForm(ANYTHING, [], ["its references and unions multiply out to too much"])
        if not schema.options:
            self._report("it allows no value")
        return NormalForm(schema, list(self._gaps), list(self._faults))

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _TooComplex

    def _report(self, fault: str) -> None:
        self._faults[fault] = None

    def _schema(self, given: Iterable[Any]) -> Schema:
        """The schema of the values that all these parts allow. Its options are filled in later."""
        distinct = {id(part): part for part in given if part is not True and part != {}}
        self._spend(1 + len(distinct))
        if not distinct or id(False) in distinct:
            return NOTHING if distinct else ANYTHING
        if (key := frozenset(distinct)) not in self._schemas:
            self._schemas[key] = Schema(), list(distinct.values())
            self._pending.append(self._schemas[key])
        return self._schemas[key][0]

    def _fill(self, schema: Schema, given: list[Any]) -> None:
        alternatives = self._product(self._alternatives(part, ()) for part in given)
        options = [option for parts in alternatives for option in self._options_of(parts)]
        self._spend(len(options))
        schema.options = list(dict.fromkeys(options))
        # The outermost part has the last word. A note on one branch of a union is only that option's.
        noted = alternatives[0] if len(alternatives) == 1 else [part for part in given if isinstance(part, dict)]
        schema.notes = _merged(noted, without=CONSTRAINING | PLUMBING)

    # Multiplying out

    def _alternatives(self, given: object, trail: tuple[int, ...]) -> list[_Alternative]:
        """`trail` has the parts that led here without entering an array or an object."""
        if not isinstance(given, dict):
            if not isinstance(given, bool):
                self._report(f"{given!r:.80} is no schema")
            return [] if given is False else [()]
        if id(given) in trail:
            self._report("a $ref leads only back to itself")
            return []
        if len(trail) > MOST_DEPTH:
            raise _TooComplex
        if id(given) not in self._expanded:
            self._expanded[id(given)] = given, self._expand(given, (*trail, id(given)))
        return self._expanded[id(given)][1]

    def _expand(self, given: Part, trail: tuple[int, ...]) -> list[_Alternative]:
        part = modernised(given, self._report)
        if part.get("not") in ({}, True):
            return []
        factors: list[list[_Alternative]] = [[(part,)]]
        if "$ref" in part:
            if (target := self._references.target(part["$ref"])) is None:
                self._report(f"$ref={part['$ref']!r:.80} points to nothing in it")
            factors.append(self._alternatives(True if target is None else target, trail))
        factors += [self._alternatives(branch, trail) for branch in part.get("allOf", ())]
        unions = [part[keyword] for keyword in ("anyOf", "oneOf") if keyword in part]
        for values in _enums(part):
            if any(isinstance(value, list | dict) for value in values):
                scalars = [value for value in values if not isinstance(value, list | dict)]
                unions.append([{"enum": scalars}, *(_exactly(v) for v in values if isinstance(v, list | dict))])
        factors += [[one for branch in union for one in self._alternatives(branch, trail)] for union in unions]
        if self._strict and "oneOf" in part:
            beside = [_merged([part], without={"oneOf"}), *(self._beside_root if given is self._root else ())]
            self._one_ofs.append([self._schema([branch, *beside]) for branch in part["oneOf"]])
        nullable = self._alternatives({"type": "null"}, ()) if part.get("nullable") is True else []  # OpenAPI's
        return self._product(factors) + nullable

    def _product(self, factors: Iterable[list[_Alternative]]) -> list[_Alternative]:
        product: list[_Alternative] = [()]
        for factor in factors:
            self._spend(len(product) * sum(map(len, factor)) + len(factor) * (len(product) + sum(map(len, product))))
            product = [(*left, *right) for left in product for right in factor]
        return product

    # One alternative

    def _options_of(self, alternative: _Alternative) -> list[Option]:
        distinct = {id(part): part for part in alternative if not CONSTRAINING.isdisjoint(part)}
        if not distinct:
            return ANYTHING.options
        if (key := frozenset(distinct)) not in self._options:
            parts = list(distinct.values())
            self._spend(sum(map(len, parts)))
            options = (self._option(kind, parts) for kind in _types(parts))
            self._options[key] = [option for option in options if option is not None]
        return self._options[key]

    def _option(self, kind: str, parts: list[Part]) -> Option | None:
        option = Option(kind, _merged(parts, without=PLUMBING))
        values = None if kind in ("array", "object") else self._values(option, parts)
        if values == []:
            return None
        unenforceable = (*UNENFORCEABLE[None], *UNENFORCEABLE.get(kind, ()))
        self._gaps |= dict.fromkeys(keyword for keyword in unenforceable if keyword in option.keywords)
        if kind in SIZES:
            option.least = int(max(_each(parts, f"min{SIZES[kind]}"), default=0))
            most = int(min(_each(parts, f"max{SIZES[kind]}"), default=_UNREACHABLE_SIZE))
            option.most = most if most < _UNREACHABLE_SIZE else None
        if kind in ("integer", "number"):
            self._limit_number(option, parts)
        elif kind == "string":
            self._limit_string(option, parts)
        elif kind == "array":
            self._fill_array(option, parts)
        elif kind == "object":
            self._fill_object(option, parts)
        if values is not None:
            self._spend(_STEPS_PER_MATCH * len(values) * len(option.patterns))
            option.values = list(filter(option.accepts, values))
        return option

    def _values(self, option: Option, parts: list[Part]) -> list[Any] | None:
        """The values of the option's type that are in every enum, or None if there is no enum."""
        enums = [values for part in parts for values in _enums(part)]
        self._spend(sum(map(len, enums)) // 4)
        typed = [dict.fromkeys(filter(option.has_type_of, values)) for values in enums]
        return [value for value in typed[0] if all(value in values for values in typed)] if typed else None

    def _limit_number(self, option: Option, parts: list[Part]) -> None:
        steps = set(_each(parts, "multipleOf"))
        if len(steps) > 1 and all(type(step) is int for step in steps):
            steps = {math.lcm(*steps)}
        if len(steps) > 1:
            self._gaps["several multipleOf"] = None
        option.multiple_of = max(steps, default=None)
        most = _MOST_WHOLE if option.type == "integer" and not steps else _MOST_EXACT
        for keyword in BOUNDS:
            if given := _each(parts, keyword):
                bound = max(given) if keyword.endswith("inimum") else min(given)
                if abs(bound) <= most:
                    option.bounds[keyword] = bound
                else:
                    self._gaps[f"{keyword} beyond {most:.0e}"] = None

    def _limit_string(self, option: Option, parts: list[Part]) -> None:
        formats = [patterns.FORMATS[name] for name in _each(parts, "format") if name in patterns.FORMATS]
        option.patterns = tuple(dict.fromkeys([*filter(self._supports, _each(parts, "pattern")), *formats]))
        while option.patterns and " & " in text_terminal(option, escaped=False):
            self._spend(_STEPS_PER_PROBE)
            if all(patterns.is_tractable(text_terminal(option, escaped)) for escaped in (False, True)):
                return
            self._gaps[f"pattern {option.patterns[-1]!r:.80} beside other limits on the same string"] = None
            option.patterns = option.patterns[:-1]

    def _supports(self, pattern: str) -> bool:
        if pattern not in self._patterns:
            self._patterns[pattern] = len(self._patterns) < MOST_PATTERNS and patterns.is_supported(pattern)
        if not self._patterns[pattern]:
            self._gaps[f"pattern {pattern!r:.80}"] = None
        return self._patterns[pattern]

    def _fill_array(self, option: Option, parts: list[Part]) -> None:
        def at(index: int) -> Iterator[Any]:
            for part in parts:
                first = part.get("prefixItems", ())
                yield first[index] if index < len(first) else part.get("items", True)

        count = max(map(len, _each(parts, "prefixItems")), default=0)
        *option.first_items, option.items = (self._schema(at(index)) for index in range(count + 1))

    def _fill_object(self, option: Option, parts: list[Part]) -> None:
        required = list(itertools.chain(*_each(parts, "required")))
        keys = [*itertools.chain(*_each(parts, "properties")), *required]
        if names := _each(parts, "propertyNames"):
            option.other_keys = self._schema([*names, _STRING])
            self._fill(option.other_keys, [*names, _STRING])  # Now, as it decides which keys there are.
            keys += [key for name in option.other_keys.options for key in name.values or ()]
        option.required = frozenset(required)
        for key in dict.fromkeys(keys):
            self._spend(len(parts) + _STEPS_PER_MATCH * bool(names))
            given = [schema for part in parts for schema in self._for_key(part, key)]
            option.properties[key] = self._schema(given) if option.other_keys.accepts(key) else NOTHING
        if names and all(name.values is not None for name in option.other_keys.options):
            option.other_keys = NOTHING
        for pattern in filter(self._supports, dict.fromkeys(itertools.chain(*_each(parts, "patternProperties")))):
            given = [part.get("patternProperties", {}).get(pattern, self._for_other_keys(part)) for part in parts]
            option.by_pattern[pattern] = self._schema(given)
        option.other_values = self._schema(map(self._for_other_keys, parts))

    def _for_key(self, part: Part, key: str) -> list[Any]:
        keyed = part.get("patternProperties", {})
        self._spend(_STEPS_PER_MATCH * len(keyed))
        given = [keyed[pattern] for pattern in filter(self._supports, keyed) if patterns.matches(pattern, key)]
        if key in part.get("properties", ()):
            given.append(part["properties"][key])
        return given or [self._for_other_keys(part)]

    def _for_other_keys(self, part: Part) -> Any:
        """A key may match a pattern that was left out, and then `additionalProperties` is not about it."""
        is_known = all(map(self._supports, part.get("patternProperties", ())))
        return part.get("additionalProperties", True) if is_known else True


def _each(parts: Iterable[Part], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _merged(parts: Iterable[Part], without: set[str]) -> Part:
    """The first part that has a keyword gives its value."""
    merged: Part = {}
    for part in parts:
        merged |= {
            keyword: value for keyword, value in part.items() if keyword not in without and keyword not in merged
        }
    return merged


def _enums(part: Part) -> list[list[Any]]:
    return [*_each([part], "enum"), *([value] for value in _each([part], "const"))]


def _types(parts: list[Part]) -> list[str]:
    """The types that every part allows."""
    named = [[names] if isinstance(names, str) else names for names in _each(parts, "type")]
    kinds = [*dict.fromkeys(named[0])] if named else list(TYPES)
    for names in named + [{type_of(value) for value in values} for part in parts for values in _enums(part)]:
        narrowed = ("integer" if kind == "number" and kind not in names else kind for kind in kinds)
        kinds = [kind for kind in narrowed if kind in names or (kind == "integer" and "number" in names)]
    return [kind for kind in dict.fromkeys(kinds) if kind != "integer" or "number" not in kinds]


def _exactly(value: list[Any] | dict[str, Any]) -> Part:
    """A constant array or object as a schema of its parts, so that its keys may come in any order."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
