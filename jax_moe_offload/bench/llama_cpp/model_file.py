"""Writes the start of a GGUF of Qwen3.5's family: its header, and the few tensors whose values matter.

The file ends after the planted rows of the embedding. `driver.cc` gives llama.cpp random weights for all the rest.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.bench.llama_cpp.planting import Planted
from jax_moe_offload.checkpoint.gguf.header import MAGIC
from jax_moe_offload.checkpoint.gguf.tensor_types import SUPPORTED
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.delta_net import DeltaNet

_ARCHITECTURE = "qwen35moe"
_VERSION, _ALIGNMENT = 3, 32
_UINT32, _FLOAT32, _STRING, _ARRAY = 4, 6, 8, 9
_TYPE_NUMBERS = {kind.name: number for number, kind in SUPPORTED.items()}
_TYPES = {None: "BF16", "int8": "Q8_0", "int4": "Q4_0"}  # by --quantize

_Value = int | float | str | list[int]


class _Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # in NumPy's order

    @property
    def nbytes(self) -> int:
        return SUPPORTED[_TYPE_NUMBERS[self.type]].nbytes(self.shape)


class ModelFile:
    """Refuses a shape that llama.cpp cannot run."""

    def __init__(self, decoder: Decoder, quantize: str | None, quantize_dense: str | None) -> None:
        mixers = [layer.mixer for layer in decoder.layers]
        attention = next((mixer.heads for mixer in mixers if isinstance(mixer, Attention)), None)
        delta = next((mixer.heads for mixer in mixers if isinstance(mixer, DeltaNet)), None)
        if attention is None or delta is None:
            raise ValueError(f"{LLAMA_CPP} is given only models with both full_attention and linear_attention layers")
        if delta.key_size != delta.value_size:
            raise ValueError(
                f"{LLAMA_CPP} needs linear_key_head_dim and linear_value_head_dim to be equal;"
                f" the config gives {delta.key_size} and {delta.value_size}"
            )
        self._decoder, self._attention, self._delta, self._mlp = decoder, attention, delta, decoder.sparse_mlps[0]
        assert self._mlp.shared is not None
        self._shared_width = self._mlp.shared.width
        self._recurrent = [isinstance(mixer, DeltaNet) for mixer in mixers]
        self._matrices = self._random_matrices(_TYPES[quantize], _TYPES[quantize_dense])
        for name, (kind, shape) in self._matrices.items():
            if shape[-1] % (block := SUPPORTED[_TYPE_NUMBERS[kind]].block):
                raise ValueError(f"{LLAMA_CPP}'s {kind} has blocks of {block}, but {name} has {shape[-1]} columns")

    @property
    def expert_bytes(self) -> int:
        """Of one expert."""
        layer = sum(self._matrices[f"blk.0.ffn_{part}_exps.weight"].nbytes for part in ("gate", "up", "down"))
        return layer // self._mlp.experts

    def write(self, path: Path, planted: Planted) -> None:
        arrays = self._small_tensors(planted.routers) | {"token_embd.weight": planted.embeddings}
        tensors = {name: _Tensor("F32", array.shape) for name, array in arrays.items()}
        tensors["token_embd.weight"] = _Tensor("F32", (self._decoder.vocabulary, self._decoder.hidden))
        with path.open("wb") as file:
            file.write(_header(self._metadata(), tensors | self._matrices))
            for array in arrays.values():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(array.astype("<f4").tobytes())

    def _metadata(self) -> dict[str, _Value]:
        decoder, attention, delta, mlp = self._decoder, self._attention, self._delta, self._mlp
        pairs = len(attention.rope.frequencies)
        own: dict[str, _Value] = {
            "block_count": len(decoder.layers),
            "context_length": 2**18,
            "embedding_length": decoder.hidden,
            "vocab_size": decoder.vocabulary,
            "attention.head_count": attention.count,
            "attention.head_count_kv": attention.kv_heads,
            "attention.key_length": attention.size,
            "attention.value_length": attention.size,
            "attention.layer_norm_rms_epsilon": float(delta.epsilon),
            "attention.recurrent_layers": list(map(int, self._recurrent)),
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "ssm.conv_kernel": delta.taps,
            "ssm.group_count": delta.key_heads,
            "ssm.time_step_rank": delta.value_heads,
            "ssm.state_size": delta.key_size,
            "ssm.inner_size": delta.value_heads * delta.value_size,
            "expert_count": mlp.experts,
            "expert_used_count": mlp.routing.top_k,
            "expert_feed_forward_length": mlp.width,
            "expert_shared_feed_forward_length": self._shared_width,
        }
        general: dict[str, _Value] = {"general.architecture": _ARCHITECTURE, "tokenizer.ggml.model": "none"}
        return general | {f"{_ARCHITECTURE}.{key}": value for key, value in own.items()}

    def _random_matrices(self, expert_type: str, dense_type: str) -> dict[str, _Tensor]:
        hidden, attention, delta, mlp = self._decoder.hidden, self._attention, self._delta, self._mlp
        values = delta.value_heads * delta.value_size
        of_delta_net = {
            "attn_qkv": (delta.channels, hidden),
            "attn_gate": (values, hidden),
            "ssm_alpha": (delta.value_heads, hidden),
            "ssm_beta": (delta.value_heads, hidden),
            "ssm_out": (hidden, values),
        }
        of_attention = {f"attn_{part}": (rows, hidden) for part, rows in zip("qkv", attention.widths, strict=True)}
        of_attention["attn_output"] = hidden, attention.count * attention.size
        shared, experts = _mlp_shapes(hidden, self._shared_width), _mlp_shapes(hidden, mlp.width)
        tensors = {"output.weight": _Tensor(dense_type, (self._decoder.vocabulary, hidden))}
        for layer, recurrent in enumerate(self._recurrent):
            for name, shape in (of_delta_net if recurrent else of_attention).items():
                tensors[f"blk.{layer}.{name}.weight"] = _Tensor(dense_type, shape)
            for part in experts:
                tensors[f"blk.{layer}.ffn_{part}_shexp.weight"] = _Tensor(dense_type, shared[part])
                tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = _Tensor(expert_type, (mlp.experts, *experts[part]))
        return tensors

    def _small_tensors(self, routers: np.ndarray) -> dict[str, np.ndarray]:
        """The norms' scales are ones, so that a router sees the direction of the embedding."""
        hidden, delta = self._decoder.hidden, self._delta
        of_delta_net = {
            "ssm_conv1d.weight": np.full((delta.channels, delta.taps), 1 / delta.taps),
            "ssm_a": np.full(delta.value_heads, -0.5),
            "ssm_dt.bias": np.zeros(delta.value_heads),
            "ssm_norm.weight": np.ones(delta.value_size),
        }
        of_attention = {f"attn_{part}_norm.weight": np.ones(self._attention.size) for part in "qk"}
        arrays: dict[str, np.ndarray] = {"output_norm.weight": np.ones(hidden)}
        for layer, recurrent in enumerate(self._recurrent):
            own = {
                "attn_norm.weight": np.ones(hidden),
                **(of_delta_net if recurrent else of_attention),
                "post_attention_norm.weight": np.ones(hidden),
                "ffn_gate_inp.weight": routers[layer],
                "ffn_gate_inp_shexp.weight": np.zeros(hidden),
            }
            arrays |= {f"blk.{layer}.{name}": array for name, array in own.items()}
        return arrays


def _mlp_shapes(hidden: int, width: int) -> dict[str, tuple[int, int]]:
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


def _header(metadata: dict[str, _Value], tensors: dict[str, _Tensor]) -> bytes:
    parts, offset = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))], 0
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), _TYPE_NUMBERS[tensor.type], offset)
        parts.append(_string(name) + fields)
        offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return b"".join(parts)


def _value(value: _Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}I", _ARRAY, _UINT32, len(value), *value)
    return struct.pack("<If", _FLOAT32, value) if isinstance(value, float) else struct.pack("<II", _UINT32, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()
