"""Reads `config.json` in any of its spellings, and checks each value as it is read."""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any, Self

from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.errors import CheckpointError

# The name that families use, and the others that checkpoints have for it.
_SPELLINGS = {
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "dtype": ("torch_dtype",),
    "rope_type": ("type",),
}


class Config:
    """A model's settings, with `text_config` and the RoPE sections flattened. Absent or null keys take the default."""

    def __init__(self, values: Mapping[str, Any], origin: str = "the config") -> None:
        self._origin = origin
        self._values = dict(values)
        self._defaults: Mapping[str, Any] = {}
        for section in ("text_config", "rope_parameters", "rope_scaling"):
            self._flatten(self.section(section))

    @classmethod
    def read(cls, folder: Folder, name: str = "config.json") -> Self:
        return cls(folder.read_json(name), str(folder.path / name))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """The same config, with a family's values for the keys that it lacks. They come before a reader's `default`."""
        config = copy.copy(self)
        config._defaults = {**self._defaults, **defaults}
        return config

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**24) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"a whole number from {least} to {most}")
        return value

    def optional_integer(self, key: str) -> int | None:
        """Reads a size that null or 0 switches off, whatever the family's default."""
        if key in self._values and self._values[key] is None:
            return None
        return self.integer(key, 0, least=0) or None

    def number(self, key: str, default: float | None = None, *, most: float | None = None, zero: bool = False) -> float:
        """Reads a positive number, or else 0 if `zero` allows it."""
        value = self._get(key, default)
        if zero and value == 0:
            return 0.0
        if type(value) not in (int, float) or not 0 < value <= (most or sys.float_info.max):
            raise self.error(key, "a positive number" + (f" up to {most}" if most else ""))
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        value = self._get(key, default)
        if value not in choices:
            raise self.error(key, f"one that this library runs: {', '.join(choices)}")
        return value

    def choices(self, key: str, choices: tuple[str, ...], default: list[str]) -> list[str]:
        """Reads a list as long as `default`, such as a kind for each layer."""
        value = self._get(key, default)
        if not isinstance(value, list) or len(value) != len(default) or any(item not in choices for item in value):
            raise self.error(key, f"a list of {len(default)} that this library runs: {', '.join(choices)}")
        return value

    def integers(self, key: str) -> list[int]:
        value = self._get(key, [])
        if not isinstance(value, list) or any(type(item) is not int for item in value):
            raise self.error(key, "a list of whole numbers")
        return value

    def require(self, key: str, value: object) -> None:
        """Refuses a setting that the family has no code for."""
        if key in self and self._get(key, None) != value:
            raise self.error(key, f"{json.dumps(value)} or absent, as this family runs with nothing else")

    def token_ids(self, key: str) -> list[int]:
        """Reads a key that holds one id, a list of them, or nothing."""
        value = self._get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.error(key, "a token id or a list of them")
        return ids

    def section(self, key: str) -> dict[str, Any]:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return value

    def error(self, key: str, expected: str) -> CheckpointError:
        """The error for a key whose value is not `expected`."""
        spelling = self._spelling(key)
        found = f"{spelling}={self._values[spelling]!r:.100}" if spelling else f"no {key}"
        return CheckpointError(f"{self._origin} has {found}; it must be {expected}")

    def __contains__(self, key: str) -> bool:
        return self._spelling(key) is not None

    def _flatten(self, section: Mapping[str, Any]) -> None:
        """A section's values replace those outside it, however each is spelt."""
        given = {key: value for key, value in section.items() if value is not None and key != "model_type"}
        spellings = [{key, *others} for key, others in _SPELLINGS.items()]
        replaced = {name for names in spellings if names & given.keys() for name in names}
        kept = {key: value for key, value in self._values.items() if key not in replaced}
        self._values = dict.fromkeys(section) | kept | given

    def _spelling(self, key: str) -> str | None:
        return next((name for name in (key, *_SPELLINGS.get(key, ())) if self._values.get(name) is not None), None)

    def _get(self, key: str, default: object) -> Any:
        spelling = self._spelling(key)
        return self._values[spelling] if spelling else self._defaults.get(key, default)
