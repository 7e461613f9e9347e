"""A table of hashed n-gram embeddings. It is too large to load, so its rows are read from the mapped files."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_moe_offload.checkpoint.index import Index
from jax_moe_offload.checkpoint.safetensors import FLOATS
from jax_moe_offload.errors import CheckpointError

Rows = Callable[[np.ndarray], np.ndarray]  # from indices [n] to float32 [n, columns]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class NgramTable:
    """An n-gram's hash is the xor of its ids times `multipliers`. Each head takes that modulo the size of its part."""

    name: str
    multipliers: np.ndarray  # int64 [order]
    sizes: np.ndarray  # int64 [order - 1, heads]
    offsets: np.ndarray  # where each of those parts starts
    length: int
    rows: Rows
    check_unchanged: Callable[[], None] | None = None  # of its own files, if they are fewer than its source's

    def __post_init__(self) -> None:
        if (self.sizes < 1).any() or (self.offsets < 0).any() or (self.sizes > self.length - self.offsets).any():
            raise CheckpointError(
                f"{self.name} has {self.length:,} rows, and its heads' parts do not all lie within them;"
                " download the checkpoint again"
            )

    def guarded(self, check_source: Callable[[], None], fail: Callable[[str], None]) -> Self:
        """A table that calls `fail` and gives NaN once its files change. A lookup is a callback, which cannot raise."""
        check, columns = self.check_unchanged or check_source, self.rows(np.zeros(1, np.int64)).shape[1]

        def rows(at: np.ndarray) -> np.ndarray:
            try:
                check()  # To read a mapping past the end of a shortened file would end the process.
                found = self.rows(at)
                check()
            except CheckpointError as error:
                fail(str(error))
                return np.full((len(at), columns), np.nan, np.float32)
            return found

        return dataclasses.replace(self, rows=rows)

    def __call__(self, ngrams: Any) -> np.ndarray:
        """From ids `[..., order]`, the latest first, to all heads' rows side by side."""
        ids = np.asarray(ngrams, np.int64)
        hashes = np.bitwise_xor.accumulate(ids * self.multipliers, axis=-1)[..., 1:, None]
        return self.rows((hashes % self.sizes + self.offsets).ravel()).reshape(*ids.shape[:-1], -1)


def read_ngram_table(index: Index, name: str, order: int, heads: int, columns: int) -> NgramTable:
    """The table is one tensor or numbered shards, in floats or in FP8 with one scale."""
    prefix = f"{name}.ngram_embedding"
    shards = (f"{prefix}.shard_{number}.weight" for number in itertools.count())
    parts = []
    names = list(itertools.takewhile(index.__contains__, shards)) or [f"{prefix}.weight"]
    for part in names:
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
    length, check = sum(map(len, parts)), index.watch(names)
    return NgramTable(prefix, multipliers, sizes, offsets, length, lambda at: _take(parts, at) * scale, check)


def _take(parts: Sequence[np.ndarray], indices: np.ndarray) -> np.ndarray:
    starts = np.cumsum([0, *map(len, parts)])
    owners = np.searchsorted(starts, indices, "right") - 1
    rows = np.empty((len(indices), parts[0].shape[1]), np.float32)
    for owner in np.unique(owners):
        rows[owners == owner] = parts[owner][indices[owners == owner] - starts[owner]]
    return rows
