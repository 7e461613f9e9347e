"""A table of hashed n-gram embeddings. It is too large to load, so its rows are read from its files."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.safetensors import FLOATS
from jax_moe_offload.errors import CheckpointError, PoolError
from jax_moe_offload.native import core
from jax_moe_offload.store.formats import Format
from jax_moe_offload.store.part import tensor_at
from jax_moe_offload.store.sources import Sources

_PLAIN = "float32", "bfloat16", "float16", "float8_e4m3fn"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class NgramTable:
    """An n-gram's hash is the xor of its ids times `multipliers`. Each head takes that modulo the size of its range."""

    name: str
    multipliers: np.ndarray  # int64 [order]
    sizes: np.ndarray  # int64 [order - 1, heads]
    offsets: np.ndarray  # where each of those ranges starts
    parts: Sequence[np.ndarray]  # its rows, one part below the other: floats, e4m3, or the bytes of `packing`
    columns: int
    packing: str | None = None  # one of GGUF's
    scale: float = 1.0
    # Told why, if a file has changed or cannot be read. A lookup is a callback and cannot raise, so it then gives NaN.
    fail: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        length = sum(map(len, self.parts))
        if (self.sizes < 1).any() or (self.offsets < 0).any() or (self.sizes > length - self.offsets).any():
            raise CheckpointError(
                f"{self.name} has {length:,} rows, and its heads' parts do not all lie within them;"
                " download the checkpoint again"
            )
        row = Format(self.packing).shapes(1, self.columns).codes[1] if self.packing else self.columns
        stored = self.parts[0].dtype, (row,)
        if any((part.dtype, part.shape[1:]) != stored or part.strides[1] != part.itemsize for part in self.parts):
            raise CheckpointError(f"the parts of {self.name} do not all have whole rows of {self.columns} in one dtype")
        if self.parts[0].dtype.name not in (("uint8",) if self.packing else _PLAIN):
            raise CheckpointError(f"{self.name} is in {self.parts[0].dtype}; convert it to one of {list(_PLAIN)}")

    @property
    def width(self) -> int:
        return self.sizes.size * self.columns

    @functools.cached_property
    def native(self) -> core.NgramTable:
        """It reads mapped parts from their files, and others by address, so whoever keeps it must keep this."""
        views = (part.view(np.uint8) if part.itemsize == 1 else part for part in self.parts)
        locate = Sources(needs_files=False).locate
        parts = [tensor_at(view, *locate(view)) for view in views]
        multipliers, sizes, offsets = (array.ravel().tolist() for array in (self.multipliers, self.sizes, self.offsets))
        blocks = Format(self.packing).native if self.packing else None
        return core.NgramTable(multipliers, sizes, offsets, parts, blocks, self.columns, self.scale)

    def __call__(self, ngrams: Any) -> np.ndarray:
        """From ids `[..., order]`, the latest first, to all heads' rows side by side, in float32."""
        ids = np.ascontiguousarray(ngrams, np.int32).reshape(-1, len(self.multipliers))
        rows = np.empty((len(ids), self.width), np.float32)
        try:
            self.native.look_up(ids.ctypes.data, len(ids), rows.ctypes.data)
        except PoolError as error:
            if self.fail is None:
                raise
            self.fail(str(error))
            rows[:] = np.nan
        return rows.reshape(*np.shape(ngrams)[:-1], self.width)


def read_ngram_table(index: Index, name: str, order: int, heads: int, columns: int) -> NgramTable:
    """The table is one tensor or numbered shards, in floats or in FP8 with one scale."""
    prefix = f"{name}.ngram_embedding"
    shards = (f"{prefix}.shard_{number}.weight" for number in itertools.count())
    parts = []
    for part in list(itertools.takewhile(index.__contains__, shards)) or [f"{prefix}.weight"]:
        header = index.header(part)
        parts.append(index.view(part, (*(header.shape[:1] if header else ()), columns), (*FLOATS, "F8_E4M3")))
    scale = 1.0
    if parts[0].itemsize == 1:
        shape = (1,) if (header := index.header(f"{prefix}.weight_scale")) and header.shape else ()
        scale = index.read(f"{prefix}.weight_scale", shape).astype(np.float32).item()
    multipliers = index.read(f"{name}.layer_multipliers", (order,), ("I64",))
    sizes, offsets = (
        index.read(f"{name}.ngram_heads_{kind}", ((order - 1) * heads,), ("I64",)).reshape(-1, heads)
        for kind in ("vocab_sizes", "offsets")
    )
    return NgramTable(prefix, multipliers, sizes, offsets, parts, columns, scale=scale)
