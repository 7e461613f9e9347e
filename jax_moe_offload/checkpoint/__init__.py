"""Checkpoints as the Hugging Face Hub has them, read in place: no conversion, and none of their code is run."""

import dataclasses
import os
from typing import Self

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.experts import ExpertTensors
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.checkpoint.quantization import read_packing
from jax_moe_offload.checkpoint.tensors import Shards, TensorSource
from jax_moe_offload.checkpoint.tokenizer import Tokenizer, read_stop_ids

__all__ = ["Checkpoint", "Config", "ExpertTensors", "TensorSource", "Tokenizer"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that makes a model. `open` reads one from files; any config and tensor source will also do."""

    config: Config
    tensors: TensorSource
    tokenizer: Tokenizer | None = None
    stop_ids: frozenset[int] = frozenset()

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """Opens a folder or a Hub id. The weights are neither fetched nor opened until a tensor is asked for."""
        folder = Folder.find(model, revision)
        config = Config.read(folder)
        tokenizer = Tokenizer(folder.path / "tokenizer.json") if folder.has("tokenizer.json") else None
        return cls(config, Shards(folder, read_packing(config)), tokenizer, read_stop_ids(folder, config, tokenizer))
