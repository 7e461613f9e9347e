"""Writes the start of a GGUF: its header, and the few tensors whose values matter.

The file ends after the planted rows of the embedding. `driver.cc` gives llama.cpp random weights for all the rest.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.bench.llama_cpp.architectures import Architecture, Value
from jax_moe_offload.bench.llama_cpp.planting import Planted
from jax_moe_offload.checkpoint.gguf.header import MAGIC
from jax_moe_offload.checkpoint.gguf.tensor_types import SUPPORTED
from jax_moe_offload.stand_ins import Mixture

_VERSION, _ALIGNMENT = 3, 32
_UINT32, _FLOAT32, _STRING, _ARRAY, _UINT64 = 4, 6, 8, 9, 10
_TYPE_NUMBERS = {kind.packing: number for number, kind in SUPPORTED.items()}
_PACKINGS = {None: "bfloat16", "int8": "q8_0", "int4": "q4_0"}  # by --quantize
_EXPERTS = "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"
_EMBEDDING = "token_embd.weight"
_CACHE_PADDING = 1024  # llama.cpp aligns each of a cache's three tensors.


def quantized_as(quantize: str | None, quantize_dense: str | None) -> Mixture:
    """The types nearest to those that `load` gives. What steers the residual streams and attention stays in floats."""
    floats = dict.fromkeys(("hc_attn_inject", "hc_ffn_inject", "indexer.q_proj", "indexer.k_proj"), "bfloat16")
    floats |= dict.fromkeys(("ffn_gate_inp", "ffn_gate_inp_shexp"), "float32")
    return Mixture(_PACKINGS[quantize_dense], floats | dict.fromkeys(_EXPERTS, _PACKINGS[quantize]))


class Tensor(NamedTuple):
    packing: str
    shape: tuple[int, ...]  # in NumPy's order

    @property
    def nbytes(self) -> int:
        return SUPPORTED[_TYPE_NUMBERS[self.packing]].nbytes(self.shape)


class ModelFile:
    """Refuses a shape that llama.cpp cannot run."""

    def __init__(self, model: Architecture, mixture: Mixture) -> None:
        self._model = model
        layers, experts, hidden, vocabulary = map(
            model.integer, ("block_count", "expert_count", "embedding_length", "vocab_size")
        )
        self._routers = [f"blk.{layer}.ffn_gate_inp.weight" for layer in range(layers)]
        of_arrays = Mixture("float32", mixture.types)
        self.tensors = {  # in the file's order
            **{name: Tensor(of_arrays.packing(name), array.shape) for name, array in model.arrays.items()},
            **{name: Tensor(mixture.packing(name), (experts, hidden)) for name in self._routers},
            _EMBEDDING: Tensor("float32", (vocabulary, hidden)),  # llama.cpp keeps it in RAM, and reads only a row.
            **{name: Tensor(mixture.packing(name), shape) for name, shape in model.matrices.items()},
        }
        for name, (packing, shape) in self.tensors.items():
            if shape[-1] % (kind := SUPPORTED[_TYPE_NUMBERS[packing]]).block:
                raise ValueError(
                    f"{LLAMA_CPP}'s {kind.name} has blocks of {kind.block}, but {name} has {shape[-1]} columns"
                )
        self._experts = [
            tuple(self.tensors[f"blk.{layer}.{part}.weight"] for part in _EXPERTS) for layer in range(layers)
        ]

    @property
    def expert_bytes(self) -> int:
        """Of all the routed experts."""
        return sum(tensor.nbytes for layer in self._experts for tensor in layer)

    def spare_bytes(self, slots: int) -> int:
        """Layers of the same types share an MoE cache. This is the size of that many slots in each cache."""
        expert = (sum(tensor.nbytes // tensor.shape[0] for tensor in layer) for layer in set(self._experts))
        return sum(slots * size + _CACHE_PADDING for size in expert)

    def write(self, path: Path, planted: Planted) -> None:
        name = self._model.name
        metadata: dict[str, Value] = {"general.architecture": name, "tokenizer.ggml.model": "none"}
        metadata |= {f"{name}.{key}": value for key, value in self._model.metadata.items()}
        routers = dict(zip(self._routers, planted.routers, strict=True))
        with path.open("wb") as file:
            file.write(_header(metadata, self.tensors))
            for tensor, array in (self._model.arrays | routers | {_EMBEDDING: planted.embeddings}).items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(array.astype(jnp.dtype(self.tensors[tensor].packing)).tobytes())


def _header(metadata: dict[str, Value], tensors: dict[str, Tensor]) -> bytes:
    parts, offset = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))], 0
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), _TYPE_NUMBERS[tensor.packing], offset)
        parts.append(_string(name) + fields)
        offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return b"".join(parts)


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _UINT64, len(value)) + value.astype("<u8").tobytes()
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}I", _ARRAY, _UINT32, len(value), *value)
    return struct.pack("<If", _FLOAT32, value) if isinstance(value, float) else struct.pack("<II", _UINT32, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()
