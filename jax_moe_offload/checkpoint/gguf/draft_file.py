"""A GGUF's draft layer: its last block, or that of an `mtp-*.gguf` beside it."""

import difflib
from pathlib import PurePosixPath

import numpy as np

from jax_moe_offload.checkpoint.gguf.files import Files
from jax_moe_offload.checkpoint.gguf.locate import Location
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_SHARED_SIZES = "embedding_length", "expert_count", "expert_feed_forward_length"


def has_draft_block(files: Files) -> bool:
    return f"{_block(files)}nextn.enorm.weight" in files.tensors


def with_draft_file(model: Files) -> Files:
    """Adds the draft file that fits, or of several the one named most like the model. It reads only headers."""
    if has_draft_block(model):
        return model
    folder, own = model.location.folder, PurePosixPath(model.location.parts[0])

    def likeness(path: PurePosixPath) -> float:
        return difflib.SequenceMatcher(None, path.name.lower(), own.name.lower()).ratio()

    paths = (path for path in map(PurePosixPath, folder.files()) if path.name.lower().startswith("mtp-"))
    for path in sorted(sorted(path for path in paths if path.suffix == ".gguf"), key=likeness, reverse=True):
        draft = Files(Location(folder, (str(path),)))
        if _sizes(draft) == _sizes(model) and has_draft_block(draft):
            return _WithDraftFile(model, draft)
    return model


class _WithDraftFile(Files):
    """A model's tensors, and a draft file's block. DeepSeek-V4's output gates are renamed into that block."""

    def __init__(self, model: Files, draft: Files) -> None:
        self.origin, self.metadata, self._location = model.origin, model.metadata, model.location
        self._both, block = (model, draft), _block(model)
        self._in_draft = {name: name for name in draft.tensors if name.startswith(block)}
        self._in_draft |= {f"{block}nextn.{name}": name for name in draft.tensors if name.startswith("output_hc_")}
        self.tensors = model.tensors | {name: draft.tensors[stored] for name, stored in self._in_draft.items()}

    def view(self, name: str) -> np.ndarray:
        return self._both[name in self._in_draft].view(self._in_draft.get(name, name))

    def read(self, name: str) -> np.ndarray:
        return self._both[name in self._in_draft].read(self._in_draft.get(name, name))

    def check_unchanged(self) -> None:
        for files in self._both:
            files.check_unchanged()

    def versions(self) -> list[tuple[int, ...] | None]:
        return [version for files in self._both for version in files.versions()]


def _model(files: Files) -> GgufModel:
    return GgufModel(files, files.metadata.text("general.architecture") or "")


def _block(files: Files) -> str:
    return f"blk.{_model(files).layers}."


def _sizes(files: Files) -> tuple[object, ...]:
    model = _model(files)
    return model.key(""), model.layers, *map(model.value, _SHARED_SIZES)
