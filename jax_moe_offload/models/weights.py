"""Dense weights as descriptions, so that a model is sized and checked before anything is read."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from jax_moe_offload.checkpoint import TensorSource
from jax_moe_offload.checkpoint.formats import FormatSource, PackedSource
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.ops.tiled import Tiled
from jax_moe_offload.store.formats import Format
from jax_moe_offload.store.tiles import tiled_bytes, write_tiles

# Nested dicts and lists. A block's `weights()` has `Weight` leaves, and its call gets the same tree with arrays.
Tree = Any


@dataclasses.dataclass(frozen=True)
class Weight:
    """One array on the device: the checkpoint's tensors `parts` (name and shape), joined along their first axis."""

    parts: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(compare=False)  # See `Mixer`.
    padding: int = 0  # rows of zeros after the parts
    float32: bool = False  # whatever the model's dtype: for short vectors that rounding would harm
    frozen: bool = False  # No gradient trains it.

    @classmethod
    def named(cls, name: str, *shape: int, float32: bool = False, frozen: bool = False) -> Self:
        return cls(((name, shape),), float32=float32, frozen=frozen)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(shape[0] for _, shape in self.parts) + self.padding, *self.parts[0][1][1:])

    @property
    def name(self) -> str:
        """That of its first part, which no other weight has."""
        return self.parts[0][0]

    @property
    def widths(self) -> list[int]:
        """The rows of each part."""
        return [shape[0] for _, shape in self.parts]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dtype(self, model_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if self.float32 else model_dtype

    def nbytes(self, model_dtype: np.dtype) -> int:
        return self.size * self.dtype(model_dtype).itemsize

    def check(self, source: TensorSource) -> np.dtype:
        """Raises unless the source has every part, and returns the widest of their dtypes."""
        return max((source.check(*part) for part in self.parts), key=lambda dtype: dtype.itemsize)

    def read(self, source: TensorSource, model_dtype: np.dtype, int8_activations: bool = False) -> np.ndarray | Tiled:
        if len(self.parts) == 1 and not self.padding:
            return source.read(*self.parts[0]).astype(self.dtype(model_dtype), copy=False)
        joined, row = np.zeros(self.shape, self.dtype(model_dtype)), 0
        for name, shape in self.parts:
            joined[row : row + shape[0]] = source.read(name, shape)
            row += shape[0]
        return joined


@dataclasses.dataclass(frozen=True)
class HostWeight(Weight):
    """An `NgramTable`, which stays in its files. To JAX it is static, and on the device it takes no room."""

    table: str = dataclasses.field(default="", compare=False)  # its name
    sizes: tuple[int, int, int] = (0, 0, 0)  # the longest n-gram, the heads of each length, and all heads' columns

    @property
    def shape(self) -> tuple[int, ...]:
        return (0,)

    def check(self, source: TensorSource) -> np.dtype:
        self.read(source, np.dtype(np.float32))
        return np.dtype(np.float32)

    def read(self, source: Any, model_dtype: np.dtype, int8_activations: bool = False) -> Any:
        if not hasattr(source, "ngram_table"):
            raise CheckpointError(f"this model needs {self.table}; give its source of tensors the method ngram_table")
        order, heads, width = self.sizes
        return source.ngram_table(self.table, order, heads, width // (order - 1) // heads)


@dataclasses.dataclass(frozen=True)
class ExpertTable(Weight):
    """Int32 `[vocabulary, top_k]`: each token id's experts in a hash-routed layer. Its router only weighs them."""

    experts: int = 0

    def dtype(self, model_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.int32)

    def read(self, source: TensorSource, model_dtype: np.dtype, int8_activations: bool = False) -> np.ndarray:
        ids = source.read(*self.parts[0])
        if (wrong := ids[(ids < 0) | (ids >= self.experts)]).size:
            raise CheckpointError(
                f"{self.name} has the expert id {wrong[0]}, but the model's are 0 to {self.experts - 1};"
                " download the checkpoint again"
            )
        return ids.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class MatrixWeight(Weight):
    """A matrix that is read only by `ops.linear` and `ops.tiled`, and so can stay packed."""

    sensitive: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # parts that are never quantized

    def packed(self, formats: FormatSource | None, quantize: str | None) -> Weight:
        """Parts keep the formats that they have, and `quantize` packs the others."""
        columns = self.shape[1]
        stored = tuple(formats.format(name, (shape[0], columns)) if formats else None for name, shape in self.parts)
        wanted = tuple(
            format or (Format(quantize) if quantize and name not in self.sensitive else None)
            for format, (name, _) in zip(stored, self.parts, strict=True)
        )
        return TiledWeight(self.parts, stored=stored, formats=wanted) if any(wanted) else self


@dataclasses.dataclass(frozen=True)
class TiledWeight(Weight):
    """A `Tiled` with a band for each part. None stands for floats, which take the model's dtype."""

    stored: tuple[Format | None, ...] = ()
    formats: tuple[Format | None, ...] = ()

    def nbytes(self, model_dtype: np.dtype) -> int:
        return sum(tiled_bytes(format, rows, self.shape[1]) for format, rows in self._bands(model_dtype))

    def read(self, source: TensorSource, model_dtype: np.dtype, int8_activations: bool = False) -> Tiled:
        tiles, start, columns = np.empty(self.nbytes(model_dtype), np.uint8), 0, self.shape[1]
        bands, order = self._bands(model_dtype), None
        for (name, _), stored, (format, rows) in zip(self.parts, self.stored, bands, strict=True):
            if stored and isinstance(source, PackedSource):
                order = source.input_order(name)
                assert order is None or len(self.parts) == 1
                write_tiles(source.read_packed(name, (rows, columns)), (rows, columns), format, tiles[start:])
            else:
                write_tiles(source.read(name, (rows, columns)), (rows, columns), format, tiles[start:])
            start += tiled_bytes(format, rows, columns)
        array: Any = tiles
        return Tiled(array, bands, columns, model_dtype, int8_activations, order)

    def _bands(self, model_dtype: np.dtype) -> tuple[tuple[Format, int], ...]:
        formats = (format or Format(model_dtype.name) for format in self.formats)
        return tuple(zip(formats, (shape[0] for _, shape in self.parts), strict=True))
