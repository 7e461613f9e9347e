"""What can be proved of a normal form: that an option allows nothing, or that two allow nothing in common."""

import collections
import itertools
import math
from collections.abc import Callable

from jax_moe_offload.conversation.schema import patterns
from jax_moe_offload.conversation.schema.model import ANYTHING, Option, Schema


def prune(schemas: list[Schema], spend: Callable[[int], None]) -> None:
    """Removes the options that no finite value meets, so that a grammar never leads the model into a dead end."""
    _keep_possible(schemas)
    # That may leave an object too few keys for its `minProperties`.
    while any(option.type == "object" and _is_contradictory(option) for s in schemas for option in s.options):
        spend(sum(1 + len(option.properties) for schema in schemas for option in schema.options))
        _keep_possible(schemas)


def _keep_possible(schemas: list[Schema]) -> None:
    holders: dict[Option, list[Schema]] = collections.defaultdict(list)
    for schema in schemas:
        for option in schema.options:
            holders[option].append(schema)
    lacking = {option: set(_needed(option)) - {ANYTHING} for option in holders if not _is_contradictory(option)}
    waiting: dict[Schema, list[Option]] = collections.defaultdict(list)
    for option, needed in lacking.items():
        for schema in needed:
            waiting[schema].append(option)
    possible = [option for option, needed in lacking.items() if not needed]
    for option in possible:  # It grows meanwhile.
        for schema in holders[option]:
            for parent in waiting.pop(schema, ()):
                lacking[parent].remove(schema)
                possible += [] if lacking[parent] else [parent]
    kept = set(possible)
    for schema in schemas:
        schema.options = [option for option in schema.options if option in kept]


def are_exclusive(branches: list[Schema], spend: Callable[[int], None]) -> bool:
    """Whether it is certain that no value meets two of them. `spend` is told of the work."""
    constants = [
        {(type(value) is bool, value) for option in branch.options for value in option.values or ()}
        for branch in branches
    ]
    if sum(map(len, constants)) > len(set().union(*constants)):
        return False
    options = [(index, option) for index, branch in enumerate(branches) for option in branch.options]
    for index, one in options:
        if one.values is None:
            spend(len(options) * (1 + len(one.required)) // 4)
            if not all(_are_apart(one, other) for other_index, other in options if other_index != index):
                return False
    return True


def whole_range(option: Option) -> tuple[float, float]:
    """The least and the greatest integer within a number's bounds. Either may be infinite."""
    given = option.bounds
    lows = [math.ceil(given[k]) if k == "minimum" else math.floor(given[k]) + 1 for k in given if k.endswith("inimum")]
    highs = [math.floor(given[k]) if k == "maximum" else math.ceil(given[k]) - 1 for k in given if k.endswith("aximum")]
    return max(lows, default=-math.inf), min(highs, default=math.inf)


def text_terminal(option: Option, escaped: bool) -> str:
    """The Lark terminal for a string option's length and patterns. The option must not be an enum."""
    is_sized = not option.patterns or (option.least, option.most) != (0, None)
    sized = [patterns.any_text(escaped, option.least, option.most)] if is_sized else []
    return " & ".join([*sized, *(patterns.terminal(pattern, escaped) for pattern in option.patterns)])


def _needed(option: Option) -> list[Schema]:
    if option.type == "array":
        return [*option.first_items, option.items][: option.least]
    return [option.properties[key] for key in option.required]


def _is_contradictory(option: Option) -> bool:
    if option.values is not None:
        return not option.values
    if option.most is not None and max(option.least, len(option.required)) > option.most:
        return True
    if option.type == "integer":
        low, high = whole_range(option)
        return low > high
    if option.type == "number":
        return _is_below(option, option)
    if option.type == "object":
        possible = (schema for schema in option.properties.values() if schema.options)
        return option.least > 0 and not option.is_open and option.least > len(list(possible))
    is_narrowed = len(option.patterns) + ((option.least, option.most) != (0, None)) > 1
    return is_narrowed and patterns.matches_nothing(text_terminal(option, escaped=True))


def _is_below(one: Option, other: Option) -> bool:
    """Whether all the numbers of one are less than all of the other's."""
    highs = [(bound, keyword == "maximum") for keyword, bound in one.bounds.items() if keyword.endswith("aximum")]
    lows = [(bound, keyword == "minimum") for keyword, bound in other.bounds.items() if keyword.endswith("inimum")]
    return any(
        high < low or (high == low and not (has_high and has_low))
        for (high, has_high), (low, has_low) in itertools.product(highs, lows)
    )


def _are_apart(one: Option, other: Option, looks_inside: bool = True) -> bool:
    if one.values is not None or other.values is not None:
        listed, rest = (one, other) if one.values is not None else (other, one)
        return not any(map(rest.accepts, listed.values or ()))
    if {one.type, other.type} <= {"integer", "number"}:
        return _is_below(one, other) or _is_below(other, one)
    if one.type != other.type:
        return True
    if any(short.most is not None and short.most < long.least for short, long in ((one, other), (other, one))):
        return True
    return looks_inside and any(
        all(
            _are_apart(left, right, looks_inside=False)
            for left in one.schemas_of(key)[0].options
            for right in other.schemas_of(key)[0].options
        )
        for key in one.required | other.required
    )
