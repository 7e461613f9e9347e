"""A checkpoint's tensors by name, whichever shard they are in and however they are spelt."""

import functools
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from jax_moe_offload.checkpoint.folder import INDEX, Folder, damaged
from jax_moe_offload.checkpoint.safetensors import FLOATS, Shard
from jax_moe_offload.errors import CheckpointError

_SINGLE_FILE = "model.safetensors"

# Part of a name as it is asked for, and as it may be in a file.
_SPELLINGS = (
    (".block_sparse_moe.", ".mlp."),
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".router.weight", ".router.layer.weight"),
)


class Index:
    """Fetches and opens the shards when it is first asked about a tensor."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return any(spelling in self._tensors for spelling in _spellings(name))

    def view(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        """The tensor as a read-only view of its file, once sure of its shape and that it has one of `dtypes`."""
        shard, stored_name = self._find(name, shape, dtypes)
        return shard.view(stored_name)

    def read(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        """A copy of what `view` returns."""
        shard, stored_name = self._find(name, shape, dtypes)
        return shard.read(stored_name)

    def missing(self, *names: str) -> CheckpointError:
        """The error for a checkpoint that has none of `names`."""
        spellings = [spelling for name in names for spelling in _spellings(name)]
        return damaged(self._folder.path, f"it has no tensor {' or '.join(spellings)}")

    def _find(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> tuple[Shard, str]:
        found = next((self._tensors[spelling] for spelling in _spellings(name) if spelling in self._tensors), None)
        if found is None:
            raise self.missing(name)
        shard, stored_name = found
        entry = shard.entries[stored_name]
        for aspect, stored, fits, implied in (
            ("dtype", entry.dtype, entry.dtype in dtypes, " or ".join(dtypes)),
            ("shape", list(entry.shape), entry.shape == shape, list(shape)),
        ):
            if not fits:
                raise CheckpointError(
                    f"{stored_name} in {shard.path} has {aspect} {stored}, but the config implies {implied};"
                    " use the config.json that came with these weights"
                )
        return found

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[Shard, str]]:
        """Each tensor's shard and its name there, by its name without a multimodal model's prefix."""
        shards = _open_indexed(self._folder) if self._folder.has(INDEX) else _open_single(self._folder)
        return {name.replace("model.language_model.", "model.", 1): (shard, name) for name, shard in shards.items()}


def _spellings(name: str) -> list[str]:
    return [name, *(name.replace(ours, theirs) for ours, theirs in _SPELLINGS if ours in name)]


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
