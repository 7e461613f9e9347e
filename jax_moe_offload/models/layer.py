"""One layer of a decoder."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.interface import CacheSize, Connection, LayerCache, Mixer, Pass, Prelude
from jax_moe_offload.models.blocks.ngrams import Ngrams
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.norm import Residual

HALVES = {"mixer": ("ngrams", "prelude", "mixer_connection", "mixer"), "mlp": ("mlp_connection", "mlp")}


@dataclasses.dataclass(frozen=True)
class Layer:
    """Two halves, which prefill runs apart.

    A layer may lack either half. It has at most one of `ngrams` and `prelude`, which are both `Prelude`s.
    """

    mixer_connection: Connection | None = None
    mixer: Mixer | None = None
    mlp_connection: Connection | None = None
    mlp: SparseMlp | DenseMlp | None = None
    ngrams: Ngrams | None = None
    prelude: Prelude | None = None
    # In a model that runs some layers again: the parts whose weights an earlier layer holds, each with its index.
    borrowed: tuple[tuple[str, int], ...] = dataclasses.field(default=(), compare=False)

    def weights(self) -> Tree:
        """Those that it holds itself."""
        parts, borrowed = self.parts("mixer") | self.parts("mlp"), dict(self.borrowed)
        return {name: part.weights() for name, part in parts.items() if name not in borrowed}

    def parts(self, half: str) -> dict[str, Any]:
        """Those that the layer has of its "mixer" or "mlp" half, by name."""
        return {name: part for name in HALVES[half] if (part := getattr(self, name)) is not None}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        cache = LayerCache() if self.mixer is None else self.mixer.cache(size, dtype)
        return cache if self._first is None else _joined(cache, self._first.cache(size))

    def mixer_scratch_bytes(self, tokens: int, max_context: int) -> int:
        first = 0 if self._first is None else self._first.scratch_bytes(tokens)
        return first + (0 if self.mixer is None else self.mixer.scratch_bytes(tokens, max_context))

    @property
    def pool_layer(self) -> int:
        """Its index among the layers that have experts, or zero. `Decoder.pool_layers` has their place in the pool."""
        return getattr(self.mlp, "layer", 0)

    def at(self, pool_layer: int | jax.Array) -> Self:
        """With that index. A traced one lets one program serve all layers of a kind."""
        if not isinstance(self.mlp, SparseMlp):
            return self
        return dataclasses.replace(self, mlp=dataclasses.replace(self.mlp, layer=pool_layer))

    def attend(self, weights: Tree, x: Residual, cache: LayerCache, current: Pass) -> tuple[Residual, LayerCache]:
        if self._first is None:
            return self._mix(weights, x, cache, current)
        rows, pending = cache.rows or (None, None), cache.pending or (None, None)
        x, own = self._first(
            weights["ngrams" if self.ngrams else "prelude"], x, LayerCache(None, rows[1], pending[1]), current
        )
        x, cache = self._mix(weights, x, LayerCache(cache.paged, rows[0], pending[0]), current)
        return x, _joined(cache, own)

    @property
    def _first(self) -> Prelude | None:
        return self.ngrams or self.prelude

    @jax.named_scope("mixer")
    def _mix(self, weights: Tree, x: Residual, cache: LayerCache, current: Pass) -> tuple[Residual, LayerCache]:
        if self.mixer is None or self.mixer_connection is None:
            return x, cache
        inputs, add = self.mixer_connection.open(weights["mixer_connection"], x, current.runtime)
        y, cache = self.mixer(weights["mixer"], inputs, cache, current)
        return add(y), cache

    @jax.named_scope("mlp")
    def feed_forward(self, weights: Tree, x: Residual, current: Pass) -> Residual:
        if self.mlp is None or self.mlp_connection is None:
            return x
        inputs, add = self.mlp_connection.open(weights["mlp_connection"], x, current.runtime)
        return add(*self.mlp(weights["mlp"], inputs, current))


def _joined(mixer: LayerCache, first: LayerCache) -> LayerCache:
    return LayerCache(mixer.paged, (mixer.rows, first.rows), first.pending and (mixer.pending, first.pending))
