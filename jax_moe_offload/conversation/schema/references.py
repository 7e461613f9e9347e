"""Finds what a `$ref` points to within the whole schema. Nothing is ever fetched."""

import functools
import urllib.parse
from typing import Any

from jax_moe_offload.engine.schemas import containers


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def target(self, reference: str) -> object:
        """The part of the schema that `reference` points to, or None."""
        address, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        found: object = self._named.get(address) if address else self._root
        for step in urllib.parse.unquote(fragment).split("/")[1:]:
            if isinstance(found, list) and step.isdecimal() and len(step) < 8 and int(step) < len(found):
                found = found[int(step)]
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    @functools.cached_property
    def _named(self) -> dict[str, dict[str, Any]]:
        """The parts that have an `$id` or an `$anchor`."""
        return {
            prefix + part[keyword].removesuffix("#"): part
            for _, part in containers(self._root)
            for keyword, prefix in (("$id", ""), ("$anchor", "#"))
            if isinstance(part, dict) and isinstance(part.get(keyword), str)
        }
