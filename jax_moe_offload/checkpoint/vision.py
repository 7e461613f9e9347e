"""Finds a checkpoint's image encoder: among its safetensors, or in the `mmproj` file that goes with its GGUF."""

import dataclasses
import os
from typing import Protocol

import numpy as np

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import CONFIG, Folder
from jax_moe_offload.checkpoint.gguf import GgufTensors, mmproj
from jax_moe_offload.checkpoint.tensors import Shards

_PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"


class EncoderTensors(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...

    def file_versions(self) -> list[tuple[int, ...] | None]: ...


@dataclasses.dataclass(frozen=True)
class VisionFiles:
    """Its configs and tensors have transformers' names."""

    encoder: Config
    processor: Config
    text: Config  # for the keys that say how the language model reads an image's tokens
    tensors: EncoderTensors


def find_vision(checkpoint: Checkpoint, family: str, path: str | os.PathLike[str] | None) -> VisionFiles | None:
    """`path` names an `mmproj`. Otherwise it looks in the checkpoint's own folder. It fetches no weight."""
    config, tensors = checkpoint.config, checkpoint.tensors
    files = tensors.files if isinstance(tensors, GgufTensors) else None
    found: mmproj.Mmproj | None
    if path is not None:
        found = mmproj.open_mmproj(path, family, config.integer("hidden_size"))
    elif files is not None:
        found = mmproj.mmproj_beside(files, family, config.integer("hidden_size"))
    else:
        return _among_safetensors(tensors, config) if isinstance(tensors, Shards) else None
    text = config if files is None else mmproj.text_config(files)
    return None if found is None else VisionFiles(found.encoder_config(), found.processor_config(), text, found)


def _among_safetensors(shards: Shards, text: Config) -> VisionFiles | None:
    outer = Config(shards.folder.read_optional_json(CONFIG) | {"text_config": None}, str(shards.folder.path / CONFIG))
    if "vision_config" not in outer or outer.flag("language_model_only"):
        return None
    return VisionFiles(outer.part("vision_config"), _processor_config(shards.folder), text, shards)


def _processor_config(folder: Folder) -> Config:
    """As in transformers, a section of the whole processor's file comes before the image processor's own."""
    folder.fetch([_PROCESSOR_CONFIG, _PREPROCESSOR_CONFIG], quiet=True)
    whole = Config(folder.read_optional_json(_PROCESSOR_CONFIG), str(folder.path / _PROCESSOR_CONFIG))
    if "image_processor" in whole:
        return whole.part("image_processor")
    return Config(folder.read_optional_json(_PREPROCESSOR_CONFIG), str(folder.path / _PREPROCESSOR_CONFIG))
