"""What a model asks of its weights, and the answers of a folder of safetensors files."""

import functools
from typing import Protocol

import numpy as np

from jax_moe_offload.checkpoint.experts import ExpertLayouts, ExpertTensors
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.quantization import FP8_CODES, FP8_SCALE_SUFFIX, FP8_SCALES, decode_fp8, fp8_scale_shape
from jax_moe_offload.checkpoint.safetensors import DTYPES, FLOATS
from jax_moe_offload.errors import CheckpointError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class TensorSource(Protocol):
    """Where a model's weights come from. Each method raises `CheckpointError` if a name or a shape does not match."""

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        """Returns a dense tensor's dtype without reading it."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a dense tensor. Several threads call it at once."""

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        """Returns views of the experts under the prefix `block`. A model asks for all layers' before it copies any."""


class Shards:
    """The tensor source of a folder whose experts are packed as `packing`. Dense FP8 matrices come out as float32.

    If the config says `tied`, the one matrix may have been saved under the embedding's name or under the head's.
    """

    def __init__(
        self, folder: Folder, packing: str | None = None, *, tied: bool = False, weights_file: str | None = None
    ) -> None:
        self._index, self._packing, self._tied = Index(folder, weights_file), packing, tied

    def stored_dtype(self) -> np.dtype | None:
        """The embedding's, without fetching a shard. None if the headers are out of reach, as they are offline."""
        stored = self._peek(EMBEDDING) or self._peek(HEAD)
        return DTYPES[stored] if stored in FLOATS else None

    def has_own_head(self) -> bool:
        """Whether the files have a head that differs from the embedding. One that is not fetched yet is taken to."""
        if not (self._peek(HEAD) and self._peek(EMBEDDING)):
            return False
        return not self._index.is_fetched or self._head_differs

    def check_tied(self) -> None:
        """Raises unless the embedding can serve as the head, now that the shards are there to be read."""
        if HEAD in self._index and EMBEDDING in self._index and self._head_differs:
            raise CheckpointError(f"the config ties {HEAD} to the embedding, but the files have their own; load again")

    def check_unchanged(self) -> None:
        self._index.check_unchanged()

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        name = self._stored_name(name)
        if not self._is_fp8(name, shape):
            return self._index.view(name, shape).dtype
        self._index.view(name + FP8_SCALE_SUFFIX, fp8_scale_shape(shape), FP8_SCALES)
        return np.dtype(np.float32)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        name = self._stored_name(name)
        if not self._is_fp8(name, shape):
            return self._index.read(name, shape)
        scales = self._index.read(name + FP8_SCALE_SUFFIX, fp8_scale_shape(shape), FP8_SCALES)
        return decode_fp8(self._index.read(name, shape, FP8_CODES), scales)

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        return ExpertLayouts(self._index, self._packing, f"{block}.experts.", experts, hidden, width).read()

    @functools.cached_property
    def _head_differs(self) -> bool:
        return not self._index.are_equal(EMBEDDING, HEAD)

    def _peek(self, name: str) -> str | None:
        try:
            return self._index.peek(name)
        except CheckpointError:  # A plan needs no weights, and a load meets the same error when it reads them.
            return None

    def _stored_name(self, name: str) -> str:
        only_head = name == EMBEDDING and self._tied and EMBEDDING not in self._index and HEAD in self._index
        return HEAD if only_head else name

    def _is_fp8(self, name: str, shape: tuple[int, ...]) -> bool:
        """An FP8 checkpoint leaves some matrices, such as embeddings and routers, unquantised."""
        if self._packing != "fp8" or len(shape) != 2:
            return False
        return self._index.view(name, shape, (*FLOATS, *FP8_CODES)).itemsize == 1
