"""Reads `config.json` in any of its spellings, and checks each value as it is read."""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any, Self

from jax_moe_offload.checkpoint.folder import ADAPTER_CONFIG, CONFIG, QUANTIZATION_CONFIG, Folder
from jax_moe_offload.errors import CheckpointError

# The name that families use, and the others that checkpoints have for it.
_SPELLINGS = {
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("top_k_experts",),
    "dtype": ("torch_dtype",),
    "rope_type": ("type",),
}
_MULTIMODAL = ("gemma4", "glm5_next", "inkling2_loop", "kimi_k25", "mistral3", "qwen3_5_moe", "qwen4_exp", "qwen4_moe")
# What transformers reads at the top of a multimodal config. The text model's other keys mean nothing there.
_OUTER_KEYS = ("model_type", "dtype", "torch_dtype", "quantization_config", "transformers_weights")


class Config:
    """A model's settings, with `text_config` and the RoPE sections flattened. Absent or null keys take the default."""

    def __init__(self, values: Mapping[str, Any], origin: str = "the config") -> None:
        self._origin = origin
        self._values = dict(values)
        self._defaults: Mapping[str, Any] = {}
        self._side_quantization: Config | None = None
        self._stop_ids = [self._values.get("eos_token_id"), self.section("text_config").get("eos_token_id")]
        self._enter_text_config()
        outer_length = self._values.get("original_max_position_embeddings")
        self._flatten(self.section("rope_scaling") or self.section("rope_parameters"))
        if outer_length is not None:  # For this key alone, the value outside the RoPE section wins.
            self._flatten({"original_max_position_embeddings": outer_length})

    def __repr__(self) -> str:
        return f"Config({dict(sorted(self._values.items()))!r})"

    @classmethod
    def read(cls, folder: Folder, name: str = CONFIG) -> Self:
        """Also reads the folder's other files that say what the weights are."""
        if not folder.has(name):
            raise folder.lacks(name, "give the folder that transformers saved the model in")
        config = cls(folder.read_json(name), str(folder.path / name))
        if name == CONFIG:
            _refuse_adapter(folder)
            config._side_quantization = _read_side_quantization(folder)
        return config

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """The same config, with a family's values for the keys that it lacks. They come before a reader's `default`."""
        config = copy.copy(self)
        config._defaults = {**self._defaults, **defaults}
        return config

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """The same config, with these in the place of its own, as one kind of layer sees it."""
        config = copy.copy(self)
        config._flatten(values)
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

    def texts(self, key: str, *, nested: bool = False) -> list[str]:
        """With `nested`, the list may hold lists, which are joined."""
        value = self._get(key, [])
        if nested and isinstance(value, list):
            value = [item for inner in value for item in (inner if isinstance(inner, list) else [inner])]
        if not isinstance(value, list) or any(not isinstance(item, str) for item in value):
            raise self.error(key, "a list of strings")
        return value

    def value(self, key: str) -> object:
        """Unchecked, for a key that has values of several types."""
        return self._get(key, None)

    def require(self, key: str, value: object) -> None:
        """Refuses a setting that the family has no code for."""
        if key in self and self._get(key, None) != value:
            raise self.error(key, f"{json.dumps(value)} or absent, as this family runs with nothing else")

    def stop_ids(self) -> list[int]:
        """Those of `eos_token_id`, at the top and in `text_config`. Each has one id, a list of them, or nothing."""
        ids = []
        for value in self._stop_ids:
            listed = [] if value is None else value if isinstance(value, list) else [value]
            if any(type(token) is not int or abs(token) >= 2**31 for token in listed):
                raise CheckpointError(
                    f"{self._origin} has eos_token_id={value!r:.100}; it must be a token id below 2**31, or a list"
                )
            ids += listed
        return ids

    def text(self, key: str) -> str | None:
        value = self._get(key, None)
        if not isinstance(value, str | None):
            raise self.error(key, "a string")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return value

    def part(self, key: str) -> "Config":
        """A section as a config of its own, whose errors say where it is."""
        return Config(self.section(key), f"{key:.100} in {self._origin}")

    def names(self) -> list[str]:
        """Its keys, even those that are null."""
        return list(self._values)

    def quantization(self) -> "Config":
        """`quantization_config`, or what ModelOpt wrote beside the config if that names no method.

        Inkling's file beside the config comes first, since only that tells its layers' formats apart.
        """
        settings, side = self.part("quantization_config"), self._side_quantization
        if side and "parameter_groups" in side:
            return side
        return settings if "quant_method" in settings else side or settings

    def error(self, key: str, expected: str) -> CheckpointError:
        """The error for a key whose value is not `expected`."""
        spelling = self._spelling(key)
        found = f"{spelling}={self._values[spelling]!r:.100}" if spelling else f"no {key}"
        return CheckpointError(f"{self._origin} has {found}; it must be {expected}")

    def __contains__(self, key: str) -> bool:
        return self._spelling(key) is not None

    def _enter_text_config(self) -> None:
        outer, nested = self._values, self.section("text_config")
        if not nested:
            return
        if outer.get("model_type") in _MULTIMODAL:
            self._values = dict(nested)
            self._flatten({key: outer[key] for key in _OUTER_KEYS if outer.get(key) is not None})
            # Mistral's vision tower goes with several families of text model.
            self._values["model_type"] = (nested if outer["model_type"] == "mistral3" else outer).get("model_type")
            # The whole model goes by the outer flag, and the text model alone by the nested one.
            if outer.get("tie_word_embeddings") not in (None, False):
                self._values["tie_word_embeddings"] = outer["tie_word_embeddings"]
        elif "hidden_size" not in outer:  # Otherwise the top describes the model, and transformers reads only that.
            self._flatten(nested)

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


def _refuse_adapter(folder: Folder) -> None:
    if folder.has(ADAPTER_CONFIG):
        raise CheckpointError(
            f"{folder.path / ADAPTER_CONFIG} describes an adapter, and the folder also holds a model; move the adapter"
            " to a folder of its own and give that as adapter=, or merge it in with PEFT's merge_and_unload"
        )


def _read_side_quantization(folder: Folder) -> Config | None:
    """A file without a `quant_algo` is about the KV cache alone."""
    match folder.read_optional_json(QUANTIZATION_CONFIG):
        case {"quantization": {"quant_algo": str()} as settings} | ({"quant_algo": str()} as settings):
            return Config(settings, str(folder.path / QUANTIZATION_CONFIG))
        case {"model": {"parameter_groups": groups}}:
            settings = {"quant_method": "inkling2", "parameter_groups": groups}
            return Config(settings, str(folder.path / QUANTIZATION_CONFIG))
    return None
