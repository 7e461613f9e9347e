"""The limits on JSON that a caller gives, and on the schemas that llguidance is handed."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

MOST_SCHEMA_CHARACTERS, MOST_DEPTH = 2**18, 64
MOST_KEYS = 1024  # llguidance's time grows with the square of an object's properties.
MOST_PATTERNS = 64  # It grows faster still with the patterns that it must intersect.
# llguidance follows references by recursion, and a long chain overflows its stack, which kills the process. No chain
# is deeper than the depths of all the references together.
MOST_REFERENCE_DEPTHS = 1024


def checked_json(name: str, value: object, most_characters: float = math.inf) -> dict[str, Any]:
    """Returns a copy of the option `name` if it is a JSON object within the limits."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} is a {type(value).__name__}; give a JSON object, as a dict")
    try:
        text = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
        copy = json.loads(text.encode())  # Encoding refuses half of a surrogate pair.
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be written as JSON ({error}); correct it") from None
    if len(text) > most_characters:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {most_characters:,}; shorten it")
    if any(depth > MOST_DEPTH for depth, _ in containers(copy)):
        raise ValueError(f"{name} is nested more than {MOST_DEPTH} deep, which is the limit; flatten it")
    return copy


def checked_schema(name: str, value: object) -> dict[str, Any]:
    schema = checked_json(name, value, MOST_SCHEMA_CHARACTERS)
    objects = [(depth, item) for depth, item in containers(schema) if isinstance(item, dict)]
    if any(len(item) > MOST_KEYS for _, item in objects):
        raise ValueError(f"{name} has an object of more than {MOST_KEYS:,} keys, which is the limit; give fewer")
    keyed = (item["patternProperties"] for _, item in objects if isinstance(item.get("patternProperties"), dict))
    if sum(isinstance(item.get("pattern"), str) for _, item in objects) + sum(map(len, keyed)) > MOST_PATTERNS:
        raise ValueError(f"{name} has more than {MOST_PATTERNS} patterns, which is the limit; give fewer")
    if (depths := sum(depth for depth, item in objects if "$ref" in item)) > MOST_REFERENCE_DEPTHS:
        raise ValueError(
            f"{name} has too many $ref: their depths add up to {depths:,}, and the limit is {MOST_REFERENCE_DEPTHS:,};"
            " give fewer"
        )
    return schema


def containers(root: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any] | list[Any]]]:
    """Every object and array, with its depth. The root's is 1."""
    pending: list[tuple[int, Any]] = [(1, root)]
    while pending:
        depth, item = pending.pop()
        yield depth, item
        children = item.values() if isinstance(item, dict) else item
        pending += [(depth + 1, child) for child in children if isinstance(child, dict | list)]
