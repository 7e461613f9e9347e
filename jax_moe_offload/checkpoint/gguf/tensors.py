"""A GGUF's tensors, under the names and in the order that the Hugging Face checkpoint had them."""

import math

import ml_dtypes
import numpy as np

from jax_moe_offload import store
from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.experts import ExpertTensors
from jax_moe_offload.checkpoint.folder import damaged
from jax_moe_offload.checkpoint.gguf.conversion import Conversion, Stored
from jax_moe_offload.checkpoint.gguf.files import Files
from jax_moe_offload.checkpoint.gguf.tensor_types import TensorType
from jax_moe_offload.checkpoint.ngram_table import NgramTable
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.store import Matrices, Packed
from jax_moe_offload.store.formats import Format, Formats

_TABLE = "per_layer_token_embd.weight"
_UNROTATED = 1e20  # A divisor of a RoPE frequency above this leaves its pair of columns as it is.
_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.int32))}


class GgufTensors:
    """A `TensorSource` and a `PackedSource`. Dtypes, formats and orders of columns come from the headers alone."""

    def __init__(self, files: Files, config: Config) -> None:
        self._files, self._config, self._conversion = files, config, Conversion(config, files.tensors)

    @property
    def files(self) -> Files:
        return self._files

    def check_unchanged(self) -> None:
        """Raises if a file was written, replaced or removed since it was opened."""
        self._files.check_unchanged()

    def file_versions(self) -> list[tuple[int, ...] | None]:
        return self._files.versions()

    def check(self, name: str, shape: tuple[int, ...]) -> np.dtype:
        dtypes = {self._dtype(stored) for stored in self._find(name, shape)}
        return dtypes.pop() if len(dtypes) == 1 else _DTYPES["float32"]

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        dtype = self.check(name, shape)
        arrays = [self._read_floats(stored).astype(dtype, copy=False) for stored in self._find(name, shape)]
        return (arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-2)).reshape(shape)

    def format(self, name: str, shape: tuple[int, int]) -> Format | None:
        stored, *other_half = self._find(name, shape)
        kind = self._type(stored)
        return Format(kind.packing) if kind.is_packed and not other_half and not stored.values else None

    def read_packed(self, name: str, shape: tuple[int, int]) -> Packed:
        if self.format(name, shape) is None:
            raise ValueError(f"{name} is not packed, as its format is None; use read")
        (stored,) = self._find(name, shape)
        blocks = self._arrange(stored, self._files.read(stored.name))
        if stored.runs and not self._cuts_blocks(stored.name, stored.runs):
            blocks = stored.columns_in_order(blocks)
        return Packed(self._type(stored).packing, blocks, factors=self._factors(stored, ()))

    def input_order(self, name: str) -> tuple[int, ...] | None:
        stored = self._conversion.find(name, ())
        if (
            stored
            and stored.runs
            and stored.name in self._files.tensors
            and self._cuts_blocks(stored.name, stored.runs)
        ):
            return stored.runs
        return None

    def expert_formats(self, block: str, experts: int, hidden: int, width: int) -> Formats | None:
        parts = self._conversion.experts(self._prefix(block), experts, hidden, width)
        gate, up, down = (Format(self._type(stored).packing) for stored in parts)
        return (gate, up, down) if gate.is_packed or up.is_packed or down.is_packed else None

    def experts(self, block: str, experts: int, hidden: int, width: int, gated: bool = True) -> ExpertTensors:
        prefix = self._prefix(block)
        self._check_rope()
        gate, up, down = map(self._view, self._conversion.experts(prefix, experts, hidden, width))
        sizes = {"gate": width, "up": width, "down": hidden}
        biases = [Stored(f"{prefix}ffn_{part}_exps.bias", (experts, size)) for part, size in sizes.items()]
        if not any(bias.name in self._files.tensors for bias in biases):
            return ExpertTensors(gate if gated else None, up, down)
        return ExpertTensors(gate, up, down, *map(self._read_floats, biases))

    def ngram_table(self, name: str, order: int, heads: int, columns: int) -> NgramTable:
        def constants(key: str, count: int) -> np.ndarray:
            values = self._files.metadata.integers(key := f"qwen4exp.ple.{key}")
            if len(values) != count or not all(0 <= value < 2**63 for value in values):
                raise self._files.metadata.error(key, f"a list of {count} numbers below 2**63")
            return np.array(values, np.int64)

        sizes, offsets = (
            constants(key, (order - 1) * heads).reshape(-1, heads) for key in ("head_vocab_sizes", "head_offsets")
        )
        length = self._files.tensors[_TABLE].shape[0] if _TABLE in self._files.tensors else 0
        table = self._view(Stored(_TABLE, (length, columns)))
        name, multipliers = f"{_TABLE} in {self._files.origin}", constants("layer_multipliers", order)
        if not isinstance(table, Packed):
            return NgramTable(name, multipliers, sizes, offsets, [np.asarray(table)], columns)
        scale = 1.0 if table.factors is None else np.asarray(table.factors).item()
        return NgramTable(name, multipliers, sizes, offsets, [np.asarray(table.codes)], columns, table.packing, scale)

    def _check_rope(self) -> None:
        """Gemma's divisors of RoPE's frequencies are data, so the config had to assume them."""
        if self._config.value("model_type") == "gemma4":
            pairs = self._config.integer("global_head_dim") // 2
            divisors = self._read_floats(Stored("rope_freqs.weight", (pairs,)))
            if (divisors[: pairs // 4] != 1).any() or not (divisors[pairs // 4 :] > _UNROTATED).all():
                raise CheckpointError(
                    f"rope_freqs.weight in {self._files.origin} turns more or less than a quarter of each head,"
                    " which is not supported; use the model's safetensors"
                )

    def _prefix(self, block: str) -> str:
        if (prefix := self._conversion.layer_prefix(block)) is None:
            raise CheckpointError(f"{self._files.origin} has no experts under {block}; name a layer's block")
        return prefix

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[Stored, ...]:
        """One tensor, or two that are joined along their last axis but one."""
        if halves := self._conversion.halves(name, shape):
            return halves
        if (stored := self._conversion.find(name, shape)) is None:
            raise CheckpointError(f"{self._files.origin} has nothing for {name}, which llama.cpp does not convert")
        return (stored,)

    def _type(self, stored: Stored) -> TensorType:
        """Its type, after checking its shape. Axes of length 1 do not count, as ggml's tensors all have four."""
        if (tensor := self._files.tensors.get(stored.name)) is None:
            raise damaged(self._files.origin, f"it has no tensor {stored.name}")
        if _squeezed(tensor.shape) != _squeezed(stored.shape):
            reason = f"{stored.name} has shape {list(tensor.shape)}, but the metadata implies {list(stored.shape)}"
            raise damaged(self._files.origin, reason)
        return tensor.type

    def _dtype(self, stored: Stored) -> np.dtype:
        kind = self._type(stored)
        return _DTYPES["float32" if kind.is_packed or stored.values else kind.packing]

    def _cuts_blocks(self, name: str, runs: tuple[int, ...]) -> bool:
        """Whether a run of columns ends inside a block, so that the packed matrix cannot be put in order."""
        tensor = self._files.tensors[name]
        return bool(tensor.shape[-1] // len(runs) % tensor.type.block)

    def _arrange(self, stored: Stored, data: np.ndarray) -> np.ndarray:
        """From a tensor's bytes to its rows in order, as floats or as blocks."""
        kind = self._type(stored)
        if kind.is_packed:
            return stored.rows_in_order(data.reshape(*stored.shape[:-1], -1))
        return stored.rows_in_order(data.view(_DTYPES[kind.packing]).reshape(stored.shape))

    def _view(self, stored: Stored) -> Matrices:
        kind = self._type(stored)
        array = self._arrange(stored, self._files.view(stored.name))
        return (
            Packed(kind.packing, array, factors=self._factors(stored, stored.shape[:-2])) if kind.is_packed else array
        )

    def _factors(self, stored: Stored, experts: tuple[int, ...]) -> np.ndarray | None:
        """NVFP4's scale of a whole matrix, or of each expert's. That of Gemma's down is applied by its router."""
        name = f"{stored.name.removesuffix('.weight')}.scale"
        in_router = self._config.value("model_type") == "gemma4" and name.endswith(".ffn_down_exps.scale")
        if self._type(stored).name != "NVFP4" or name not in self._files.tensors or in_router:
            return None
        return self._read_floats(Stored(name, (*experts, 1, 1))).astype(np.float32)

    def _read_floats(self, stored: Stored) -> np.ndarray:
        kind, data = self._type(stored), self._files.read(stored.name)
        if kind.is_packed:
            *outer, columns = self._files.tensors[stored.name].shape
            rows = math.prod(outer)
            packed = Packed(kind.packing, data.reshape(rows, -1), factors=self._factors(stored, ()))
            floats = store.dequantize(packed, (rows, columns))
            array = stored.rows_in_order(floats.reshape(stored.shape))
        else:
            array = self._arrange(stored, data)
        array = stored.columns_in_order(array)
        return stored.values(array.astype(np.float32)) if stored.values else array


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
