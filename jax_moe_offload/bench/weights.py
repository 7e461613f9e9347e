"""Models of full size with random weights. They are windows on one small array: drawing 60 GiB would take minutes."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_moe_offload.bench.random_packed import random_packed
from jax_moe_offload.checkpoint import Checkpoint, Config, ExpertTensors
from jax_moe_offload.checkpoint.ngram_table import NgramTable
from jax_moe_offload.checkpoint.tensors import EXPERT_TABLE
from jax_moe_offload.models import build_decoder
from jax_moe_offload.pool import ExpertShape
from jax_moe_offload.stand_ins import Mixture, MixtureFormats
from jax_moe_offload.store import Packed

_TABLE_ROWS = 65521
_STEP = 64  # between one window and the next


def random_checkpoint(config: dict[str, Any], packing: str | None, mixture: Mixture | None = None) -> Checkpoint:
    """Its matrices have the types of `mixture`. Otherwise `packing` is its experts', whatever the config says."""
    plain = Config({"dtype": "bfloat16"} | _unpacked(config))
    mlp = build_decoder(plain).sparse_mlps[0]
    if mixture:
        return Checkpoint(plain, RandomGguf(plain, mixture, mlp.biases, mlp.experts), activations="int8")
    return Checkpoint(plain, RandomTensors(packing, mlp.biases, mlp.experts))


def _unpacked(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if key != "quantization_config"}
    return {key: _unpacked(value) if isinstance(value, dict) else value for key, value in kept.items()}


class RandomTensors:
    """A `TensorSource` that has every tensor, in bfloat16, and its experts already packed if `packing` is given."""

    def __init__(self, packing: str | None, biases: bool = False, experts: int = 1) -> None:
        self._packing, self._biases, self._experts = packing, biases, experts
        self._dtype = jnp.dtype("bfloat16")

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        return self._dtype

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith(EXPERT_TABLE):  # Each token's are evenly spaced, from a random first one.
            firsts = np.random.default_rng(0).integers(self._experts, size=(shape[0], 1))
            return (firsts + np.arange(shape[1]) * (self._experts // shape[1])) % self._experts
        if len(shape) == 1 and "norm" in name:
            return np.ones(shape, self._dtype)
        rows = _windows(math.prod(shape[:-1]), shape[-1], shape[-1], self._dtype, step=1)
        return rows.view(np.uint16).copy().view(self._dtype).reshape(shape)  # NumPy copies its own dtypes much faster.

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        tensors = _layer(ExpertShape(experts, hidden, width, self._dtype, self._biases, packing=self._packing))
        return tensors if gated else tensors._replace(gate=None)

    def ngram_table(self, name: str, order: int, heads: int, columns: int) -> NgramTable:
        """Far shorter than a real one, whose rows may have to come from the disk."""
        rows, parts = _windows(_TABLE_ROWS, columns, 1, self._dtype), np.ones((order - 1, heads), np.int64)
        multipliers = 2 * np.random.default_rng(0).integers(2**40, size=order) + 1
        return NgramTable(name, multipliers, parts * len(rows), parts * 0, [rows], columns)


class RandomGguf(RandomTensors, MixtureFormats):
    """A `PackedSource` with a GGUF's mixture of types."""

    def __init__(self, config: Config, mixture: Mixture, biases: bool, experts: int) -> None:
        RandomTensors.__init__(self, None, biases, experts)
        MixtureFormats.__init__(self, config, mixture)

    def read_packed(self, name: str, shape: tuple[int, int]) -> Packed:
        format = self.format(name, shape)
        assert format is not None
        return random_packed(format, *shape)

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        formats = [self.expert_formats(block, experts, hidden, width)]
        tensors = _layer(ExpertShape(experts, hidden, width, self._dtype, self._biases, packing=formats))
        return tensors if gated else tensors._replace(gate=None)


@functools.lru_cache(8)  # A mixture has up to seven kinds of layer.
def _layer(shape: ExpertShape) -> ExpertTensors:
    sizes = (shape.width, shape.width, shape.hidden) if shape.biases else ()
    biases = [_windows(shape.experts, size, shape.hidden, shape.dtype).copy() for size in sizes]
    return ExpertTensors(*random_layers(shape, 1)[0], *biases)


def random_layers(shape: ExpertShape, layers: int) -> list[list[Any]]:
    """Each layer's gate, up and down, for `add_layer` with layout="out_in"."""
    sizes = (shape.width, shape.hidden), (shape.width, shape.hidden), (shape.hidden, shape.width)
    if shape.packing:
        formats = max(shape.formats, key=lambda layer: all(format.is_packed for format in layer))
        return [
            [random_packed(format, *size, shape.experts) for format, size in zip(formats, sizes, strict=True)]
        ] * layers
    windows = _windows(3 * layers * shape.experts, shape.hidden * shape.width, shape.hidden, shape.dtype)
    return [
        [[window.reshape(sizes[part]) for window in experts] for part, experts in enumerate(layer)]
        for layer in windows.reshape(layers, 3, shape.experts, -1)
    ]


def _windows(count: int, size: int, inputs: int, dtype: np.dtype, step: int = _STEP) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal(size + step * count, np.float32) * inputs**-0.5
    return sliding_window_view(noise.astype(dtype), size)[::step][:count]
