"""A checkpoint's tensors by name, whichever shard they are in and however they are spelt."""

import functools
from pathlib import PurePath
from typing import NamedTuple, Protocol

import numpy as np

from jax_moe_offload.checkpoint.folder import INDEX, Folder, damaged
from jax_moe_offload.checkpoint.safetensors import Shard
from jax_moe_offload.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"

# How a name ends as families ask for it, and how it may end in a file.
_SPELLINGS = (
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".router.weight", ".router.layer.weight"),
)


class ExpertTensors(NamedTuple):
    """One layer's experts, in `[out, in]` order."""

    gate: np.ndarray  # [experts, width, hidden]
    up: np.ndarray  # [experts, width, hidden]
    down: np.ndarray  # [experts, hidden, width]


class TensorSource(Protocol):
    """Where a model's weights come from. Each method raises `CheckpointError` if a name or a shape does not match."""

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        """Returns a dense tensor's dtype without reading it."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a dense tensor."""

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        """Returns views of the experts under the prefix `block`. A model asks for all layers' before it copies any."""


class Shards:
    """The tensor source of a folder of safetensors files."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        return self._view(name, shape).dtype

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        shard, stored_name = self._find(name, shape)
        return shard.read(stored_name)

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        gate_up = self._view(f"{block}.experts.gate_up_proj", (experts, 2 * width, hidden))
        down = self._view(f"{block}.experts.down_proj", (experts, hidden, width))
        return ExpertTensors(gate_up[:, :width], gate_up[:, width:], down)

    def _view(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        shard, stored_name = self._find(name, shape)
        return shard.view(stored_name)

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[Shard, str]:
        spellings = [name, *(name.removesuffix(ours) + theirs for ours, theirs in _SPELLINGS if name.endswith(ours))]
        found = next((self._tensors[spelling] for spelling in spellings if spelling in self._tensors), None)
        if found is None:
            raise damaged(self._folder.path, f"it has no tensor {' or '.join(spellings)}")
        shard, stored_name = found
        if (stored_shape := shard.entries[stored_name].shape) != shape:
            raise CheckpointError(
                f"{stored_name} in {shard.path} has shape {list(stored_shape)}, but the config implies {list(shape)};"
                " use the config.json that came with these weights"
            )
        return found

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[Shard, str]]:
        """Each tensor's shard and its name there, by its name without a multimodal model's prefix."""
        shards = _open_indexed(self._folder) if self._folder.has(INDEX) else _open_single(self._folder)
        return {name.replace("model.language_model.", "model.", 1): (shard, name) for name, shard in shards.items()}


def _open_single(folder: Folder) -> dict[str, Shard]:
    folder.fetch([_SINGLE_FILE])
    if not folder.has(_SINGLE_FILE):
        raise CheckpointError(f"{folder.path} has no {_SINGLE_FILE} or {INDEX}; use a checkpoint saved as safetensors")
    shard = Shard(folder.path / _SINGLE_FILE)
    return dict.fromkeys(shard.entries, shard)


def _open_indexed(folder: Folder) -> dict[str, Shard]:
    weight_map = folder.read_json(INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise damaged(folder.path / INDEX, "it has no weight_map from tensors to files")
    files = sorted(set(weight_map.values()))
    for file in files:
        # Judged by name, since the Hub's cache rightly holds links that lead out of the folder.
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise damaged(folder.path / INDEX, f"it points to {file!r}, outside its folder")
    folder.fetch(files)
    shards = {file: Shard(folder.path / file) for file in files}
    for name, file in weight_map.items():
        if name not in shards[file].entries:
            raise damaged(shards[file].path, f"it lacks {name}, which the index places there")
    return {name: shards[file] for name, file in weight_map.items()}
