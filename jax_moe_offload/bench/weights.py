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
from jax_moe_offload.models import build_decoder
from jax_moe_offload.pool import ExpertShape
from jax_moe_offload.store import Packed
from jax_moe_offload.store.formats import Format, Formats

RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe"},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_experts": 32},
    "deepseek-v2-lite": dict(
        model_type="deepseek_v2",
        hidden_size=2048,
        num_hidden_layers=27,
        num_attention_heads=16,
        q_lora_rank=None,
        first_k_dense_replace=1,
        intermediate_size=10944,
        moe_intermediate_size=1408,
        num_experts_per_tok=6,
        max_position_embeddings=163840,
    ),
    "gemma-4-26b-a4b": dict(
        model_type="gemma4",
        hidden_size=2816,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        intermediate_size=2112,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
    ),
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
    "minimax-m2": {"model_type": "minimax_m2", "rotary_dim": 64},
    "nemotron-3-nano-30b-a3b": dict(
        model_type="nemotron_h",
        hidden_size=2688,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        num_key_value_heads=2,
        mamba_num_heads=64,
        n_routed_experts=128,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        routed_scaling_factor=2.5,
    ),
    "qwen3-next-80b-a3b": {"model_type": "qwen3_next"},
    "qwen3.8-flash-next": dict(
        model_type="qwen4_exp",
        hidden_size=2560,
        num_hidden_layers=48,
        num_attention_heads=24,
        partial_rotary_factor=0.25,
        linear_num_value_heads=48,
        output_gate_type="sigmoid",
        moe_intermediate_size=640,
        shared_expert_intermediate_size=640,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=2048,
        indexer_compress_ratio=4,
        ple_layer_ids=[2],
        eos_token_id=248044,
    ),
}
GGUF_TAG = ":ud-q4_k_m"  # after a random model's name
_TABLE_ROWS = 65521
_STEP = 64  # between one window and the next


def random_checkpoint(config: dict[str, Any], packing: str | None, gguf: bool = False) -> Checkpoint:
    """Its experts are packed as `packing` says, whatever the config does. With `gguf` it reads `RandomGguf`."""
    plain = Config({"dtype": "bfloat16"} | _unpacked(config))
    biases = build_decoder(plain).sparse_mlps[0].biases
    if gguf:
        return Checkpoint(plain, RandomGguf(None, biases), activations="int8")
    return Checkpoint(plain, RandomTensors(packing, biases))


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

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        tensors = _layer(ExpertShape(experts, hidden, width, self._dtype, self._biases, packing=self._packing))
        return tensors if gated else tensors._replace(gate=None)

    def ngram_table(self, name: str, order: int, heads: int, columns: int) -> NgramTable:
        """Far shorter than a real one, whose rows may have to come from the disk."""
        rows, parts = _windows(_TABLE_ROWS, columns, 1, self._dtype), np.ones((order - 1, heads), np.int64)
        multipliers = 2 * np.random.default_rng(0).integers(2**40, size=order) + 1
        return NgramTable(name, multipliers, parts * len(rows), parts * 0, [rows], columns)


class RandomGguf(RandomTensors):
    """A `PackedSource` with the types that Unsloth's UD-Q4_K_M gives Qwen3.6-35B-A3B."""

    def format(self, name: str, shape: tuple[int, int]) -> Format | None:
        return None if name.endswith(("mlp.gate.weight", "expert_gate.weight")) else Format("q8_0")

    def expert_formats(self, block: str, experts: int, hidden: int, width: int) -> Formats:
        wider = block.split(".")[2] in ("34", "38", "39")
        gate, down = Format("q4_k"), Format("q6_k" if wider else "q5_k")
        if hidden % gate.native.column_step or width % down.native.column_step:
            raise ValueError(
                f"experts of {hidden} x {width} are not whole blocks of {gate} and {down}; leave {GGUF_TAG.upper()} out"
            )
        return gate, gate, down

    def read_packed(self, name: str, shape: tuple[int, int]) -> Packed:
        return random_packed(Format("q8_0"), *shape)

    def input_order(self, name: str) -> None:
        return None

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        formats = [self.expert_formats(block, experts, hidden, width)]
        tensors = _layer(ExpertShape(experts, hidden, width, self._dtype, self._biases, packing=formats))
        return tensors if gated else tensors._replace(gate=None)


@functools.lru_cache(2)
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
