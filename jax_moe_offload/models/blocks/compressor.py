"""The part of a layer that pools groups of tokens into the entries of a cache."""

import dataclasses

import jax
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.compress import Pool, Pooled, PoolWeights, compress
from jax_moe_offload.ops.pages import PageTable
from jax_moe_offload.ops.sequences import Ring


@dataclasses.dataclass(frozen=True)
class Compressor:
    name: str = dataclasses.field(compare=False)
    hidden: int
    pool: Pool
    sensitive: bool = False  # `quantize_dense` leaves an indexer's alone, as it decides what a token can see at all.
    _LAYERS = "kv_proj", "gate_proj"

    def weights(self) -> Tree:
        return {"inputs": self._in.weights(), "pool": self._pool_weights}

    def cache(self, size: CacheSize, dtype: np.dtype) -> Pooled:
        recent = jax.ShapeDtypeStruct((size.rows, self.pool.capacity, 2 * self.pool.width), np.float32)
        return Pooled(self.pool.groups.pages(size.pages, self.pool.size, dtype), Ring(recent))

    def __call__(self, weights: Tree, x: jax.Array, cache: Pooled, current: Pass) -> Pooled:
        projected, where = self._in(weights["inputs"], x, current.runtime), every_page(current)
        own = where, current.rows, current.continues, current.runtime
        return compress(self.pool, weights["pool"], projected, cache, *own)

    @property
    def _pool_weights(self) -> PoolWeights:
        bias = Weight.named(f"{self.name}.position_bias", self.pool.groups.size, self.pool.width, float32=True)
        return PoolWeights._make([bias, Weight.named(f"{self.name}.kv_norm.weight", self.pool.size), None])

    @property
    def _in(self) -> Projection:
        outputs = {f"{self.name}.{layer}": self.pool.width for layer in self._LAYERS}
        return Projection(self.hidden, outputs, sensitive=tuple(outputs) if self.sensitive else ())


def every_page(current: Pass) -> PageTable:
    """The table of all of a sequence's pages, where the layer's window has only its ring."""
    return PageTable(current.pages, current.positions, current.mask)
