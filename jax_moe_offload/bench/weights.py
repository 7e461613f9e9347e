"""Models of full size with random weights. They are windows on one small array: drawing 60 GiB would take minutes."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_moe_offload.checkpoint import Checkpoint, Config, ExpertTensors
from jax_moe_offload.models import build_decoder
from jax_moe_offload.pool import ExpertShape
from jax_moe_offload.store import Packed
from jax_moe_offload.store.packed import Encoding

RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe"},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_experts": 32},
}
_STEP = 64  # between one window and the next


def random_checkpoint(config: dict[str, Any], packing: str | None) -> Checkpoint:
    """Its experts are packed as `packing` says, whatever the config does."""
    plain = Config({"dtype": "bfloat16"} | _unpacked(config))
    return Checkpoint(plain, RandomTensors(packing, build_decoder(plain).sparse_mlps[0].biases))


def _unpacked(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if key != "quantization_config"}
    return {key: _unpacked(value) if isinstance(value, dict) else value for key, value in kept.items()}


class RandomTensors:
    """A `TensorSource` that has every tensor, in bfloat16, and its experts already packed if `packing` is given."""

    def __init__(self, packing: str | None, biases: bool = False) -> None:
        self._packing, self._biases = packing, biases
        self._dtype = jnp.dtype("bfloat16")

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        return self._dtype

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1 and "norm" in name:
            return np.ones(shape, self._dtype)
        rows = _windows(math.prod(shape[:-1]), shape[-1], shape[-1], self._dtype, step=1)
        return rows.view(np.uint16).copy().view(self._dtype).reshape(shape)  # NumPy copies its own dtypes much faster.

    def experts(self, block: str, experts: int, hidden: int, width: int) -> ExpertTensors:
        return _layer(ExpertShape(experts, hidden, width, self._dtype, self._biases, packing=self._packing))


@functools.lru_cache(1)
def _layer(shape: ExpertShape) -> ExpertTensors:
    sizes = (shape.width, shape.width, shape.hidden) if shape.biases else ()
    biases = [_windows(shape.experts, size, shape.hidden, shape.dtype).copy() for size in sizes]
    return ExpertTensors(*random_layers(shape, 1)[0], *biases)


def random_layers(shape: ExpertShape, layers: int) -> list[list[Any]]:
    """Each layer's gate, up and down, for `add_layer` with layout="out_in"."""
    sizes = (shape.width, shape.hidden), (shape.width, shape.hidden), (shape.hidden, shape.width)
    if shape.packing:
        return [[_packed(shape, *size) for size in sizes]] * layers
    windows = _windows(3 * layers * shape.experts, shape.hidden * shape.width, shape.hidden, shape.dtype)
    return [
        [[window.reshape(sizes[part]) for window in experts] for part, experts in enumerate(layer)]
        for layer in windows.reshape(layers, 3, shape.experts, -1)
    ]


def _packed(shape: ExpertShape, rows: int, columns: int) -> Packed:
    """Random integer codes, with scales that give them the spread of the other weights."""
    assert shape.packing
    encoding = Encoding.of(shape.packing)
    code_shape = encoding.code_shape(rows, columns)
    size = math.prod(code_shape)
    noise = np.random.default_rng(0).integers(0, 256, size + _STEP * shape.experts, np.uint8)
    codes = [window.reshape(code_shape) for window in sliding_window_view(noise, size)[::_STEP][: shape.experts]]
    scale = math.sqrt(12 / shape.hidden) / 2**encoding.bits
    return Packed(
        shape.packing, codes, [np.full(encoding.scale_shape(rows, columns), scale, jnp.bfloat16)] * len(codes)
    )


def _windows(count: int, size: int, inputs: int, dtype: np.dtype, step: int = _STEP) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal(size + step * count, np.float32) * inputs**-0.5
    return sliding_window_view(noise.astype(dtype), size)[::step][:count]
