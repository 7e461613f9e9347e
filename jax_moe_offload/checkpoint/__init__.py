"""Safetensors checkpoints and GGUF files, read in place: no conversion, and none of their code is run."""

import dataclasses
import os
from typing import Self

import ml_dtypes
import numpy as np

from jax_moe_offload.checkpoint import gguf
from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.experts import ExpertTensors
from jax_moe_offload.checkpoint.quantization import declared_formats
from jax_moe_offload.checkpoint.tensors import EMBEDDING, Shards, TensorSource
from jax_moe_offload.checkpoint.tokenizer import Tokenizer, read_stop_ids, read_tokenizer

__all__ = ["Checkpoint", "Config", "ExpertTensors", "TensorSource", "Tokenizer"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that makes a model. `open` reads one from files; any config and tensor source will also do.

    Attributes:
        activations: "int8" if the weights were quantised for integer kernels, which `load` then uses by default.
    """

    config: Config
    tensors: TensorSource
    tokenizer: Tokenizer | None = None
    stop_ids: frozenset[int] = frozenset()
    activations: str | None = None

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """Opens a folder, a GGUF, a Hub id or `owner/name:TAG`. No weight is fetched until a tensor is asked for."""
        folder = gguf.locate(model, revision)
        if isinstance(folder, gguf.Location):
            return cls(*gguf.read(folder), activations="int8")
        folder.fetch_small_files()
        config = Config.read(folder)
        tied, weights_file = config.flag("tie_word_embeddings"), config.text("transformers_weights")
        shards = Shards(folder, declared_formats(config), tied=tied, weights_file=weights_file, config=config)
        tokenizer = read_tokenizer(folder)
        return cls(config, shards, tokenizer, read_stop_ids(folder, config, tokenizer))

    def stored_dtype(self, embedding_shape: tuple[int, ...]) -> np.dtype:
        """For a config that names no dtype. It fetches no shard, and assumes bfloat16 if no header is in reach."""
        if not isinstance(self.tensors, Shards):
            return self.tensors.check(EMBEDDING, embedding_shape)
        stored = self.tensors.stored_dtype()
        return np.dtype(ml_dtypes.bfloat16) if stored is None else stored
