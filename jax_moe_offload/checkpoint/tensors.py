"""What a model asks of its weights, and the answers of a folder of safetensors files."""

from typing import Protocol

import numpy as np

from jax_moe_offload.checkpoint.experts import ExpertLayouts, ExpertTensors
from jax_moe_offload.checkpoint.folder import Folder
from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.quantization import FP8_CODES, FP8_SCALE_SUFFIX, FP8_SCALES, decode_fp8, fp8_scale_shape
from jax_moe_offload.checkpoint.safetensors import FLOATS


class TensorSource(Protocol):
    """Where a model's weights come from. Each method raises `CheckpointError` if a name or a shape does not match."""

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        """Returns a dense tensor's dtype without reading it."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a dense tensor. Several threads call it at once."""

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        """Returns views of the experts under the prefix `block`. A model asks for all layers' before it copies any."""


class Shards:
    """The tensor source of a folder whose experts are packed as `packing`. Dense FP8 matrices come out as float32."""

    def __init__(self, folder: Folder, packing: str | None = None) -> None:
        self._index, self._packing = Index(folder), packing

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        if not self._is_fp8(name, shape):
            return self._index.view(name, shape).dtype
        self._index.view(name + FP8_SCALE_SUFFIX, fp8_scale_shape(shape), FP8_SCALES)
        return np.dtype(np.float32)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not self._is_fp8(name, shape):
            return self._index.read(name, shape)
        scales = self._index.read(name + FP8_SCALE_SUFFIX, fp8_scale_shape(shape), FP8_SCALES)
        return decode_fp8(self._index.read(name, shape, FP8_CODES), scales)

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        return ExpertLayouts(self._index, self._packing, f"{block}.experts.", experts, hidden, width).read()

    def _is_fp8(self, name: str, shape: tuple[int, ...]) -> bool:
        """An FP8 checkpoint leaves some matrices, such as embeddings and routers, unquantised."""
        if self._packing != "fp8" or len(shape) != 2:
            return False
        return self._index.view(name, shape, (*FLOATS, *FP8_CODES)).itemsize == 1
