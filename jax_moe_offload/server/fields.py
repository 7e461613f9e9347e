"""Reads a request's JSON, with errors that name the field."""

import json
import sys
from collections.abc import Collection
from typing import Any, Self

import pydantic_core

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.settings import MOST_CONTAINERS, MOST_SCHEMA_BYTES

_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "a list", dict: "an object"}
_ALL_BUT_SIGNS = bytes(set(range(256)) - set(b'"{['))


class Fields:
    """A JSON object that remembers which of its fields were read. A null counts as absent."""

    def __init__(self, values: object, path: str = "") -> None:
        cancellation_point()
        if not isinstance(values, dict):
            raise ApiError(400, f"{path or 'the body'} is {_shown(values)}; give an object", path or None)
        self.values: dict[str, Any] = values
        self._prefix = f"{path}." if path else ""
        self._read: set[str] = set()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Unlike the standard library's parser, this one refuses lone surrogates and nesting past 200 levels."""
        if _brackets(body) > MOST_CONTAINERS and (count := _brackets(_without_strings(body))) > MOST_CONTAINERS:
            message = f"the body has {count:,} objects and lists, and the limit is {MOST_CONTAINERS:,}"
            raise ApiError(400, f"{message}; send fewer messages, items or tools")
        try:
            return cls(pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False))
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    def get(self, name: str, *kinds: type, default: Any = None) -> Any:
        self._read.add(name)
        value = self.values.get(name)
        if value is None:
            return default
        if float in kinds and type(value) in (int, float):
            if abs(value) > sys.float_info.max:
                raise self.error(name, "is too large; give a finite number")
        elif type(value) not in kinds:
            raise self.error(name, f"is {_shown(value)}; give {_either(kinds)}")
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if (value := self.get(name, *kinds)) is None:
            raise self.error(name, f"is missing; give {_either(kinds)}")
        return value

    def count(self, name: str, least: int, most: int = 2**31 - 1, default: int | None = None) -> Any:
        value = self.get(name, int, default=default)
        if value is not None and not least <= value <= most:
            raise self.error(name, f"is {_shown(value)}; give an integer from {least} to {most}")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> Any:
        value = self.get(name, str, default=default)
        if value is not None and value not in choices:
            raise self.error(name, f"is {_shown(value)}, which this server does not take; give {' or '.join(choices)}")
        return value

    def kind(self, *choices: str) -> str:
        """The object's `type`, which it must have."""
        self.require("type", str)
        return self.choice("type", choices)

    def schema(self, name: str) -> dict[str, Any] | None:
        schema = self.get(name, dict)
        if (size := len(json.dumps(schema))) > MOST_SCHEMA_BYTES:
            raise self.error(name, f"has {size:,} bytes, and the limit for a schema is {MOST_SCHEMA_BYTES:,}")
        return schema

    def section(self, name: str) -> "Fields":
        """A nested object, which is empty if it is absent."""
        return Fields(self.get(name, dict, default={}), self._prefix + name)

    def sections(self, name: str, most: int = MOST_CONTAINERS) -> list["Fields"]:
        if len(values := self.get(name, list, default=[])) > most:
            raise self.error(name, f"has {len(values):,} entries, and the limit is {most:,}; give fewer")
        return [Fields(value, f"{self._prefix}{name}[{index}]") for index, value in enumerate(values)]

    def synonym(self, *names: str) -> str:
        """The first of these names for one setting that has a value, or else the first of all."""
        self._read.update(names)
        return next((name for name in names if self.values.get(name) is not None), names[0])

    def ignore(self, *names: str) -> None:
        """Accepts fields that cannot change the answer, without reading them."""
        self._read.update(names)

    def only(self, name: str, *neutral: object, why: str) -> None:
        """Refuses a setting that is not implemented, unless it has a value that asks for nothing."""
        self._read.add(name)
        if (value := self.values.get(name)) is not None and value not in neutral:
            raise self.error(name, f"is {_shown(value)}, but {why}; leave it out")

    def only_off(self, name: str, *off: object) -> None:
        """Refuses another server's feature, unless its value is one of those that turn it `off`."""
        self._read.add(name)
        if (value := self.values.get(name)) is not None and value not in off:
            raise self.error(name, f"is not a field that this server takes, except as {_shown(off[0])}, which is off")

    def refuse_unread(self) -> None:
        """Refuses any field that nothing has read, since its sender may count on it."""
        for name, value in self.values.items():
            if name not in self._read and value is not None:
                raise self.error(name[:80], "is not a field that this server takes; leave it out")

    def error(self, name: str, problem: str, code: str | None = None) -> ApiError:
        return ApiError(400, f"{self._prefix}{name} {problem}", self._prefix + name, code)


def _brackets(text: bytes) -> int:
    return text.count(b"{") + text.count(b"[")


def _without_strings(text: bytes) -> bytes:
    """The opening brackets of JSON that are outside its strings. Other bytes go first, to keep the pieces small."""
    signs = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_SIGNS)
    return b"".join(signs.replace(b'""', b"").split(b'"')[::2])


def _shown(value: object) -> str:
    return f"{json.dumps(value):.60}"


def _either(kinds: Collection[type]) -> str:
    return " or ".join(_KINDS[kind] for kind in kinds)
