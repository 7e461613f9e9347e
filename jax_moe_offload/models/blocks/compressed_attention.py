"""DeepSeek-V4's attention: to a short window, and to entries that are pooled from all earlier tokens."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_moe_offload.models.blocks.compressor import Compressor, every_page
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.kv_cache import KvCache
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import MatrixWeight, Tree, Weight
from jax_moe_offload.ops import key_lists
from jax_moe_offload.ops.attention import KeyList
from jax_moe_offload.ops.best_groups import Choice, best_groups
from jax_moe_offload.ops.compress import Pool, Pooled
from jax_moe_offload.ops.grouped_linear import grouped_linear
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.ops.rope import Rope
from jax_moe_offload.ops.shared_heads import SharedHeads, heads_to_cache
from jax_moe_offload.ops.turns import turns_at


@dataclasses.dataclass(frozen=True)
class CompressedAttention:
    """A `Mixer`. One vector is a token's key and its value, for every head."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    heads: int
    size: int
    rope: Rope  # turns each head's last columns
    epsilon: float
    window: int
    query_rank: int
    output_groups: int  # of heads. The output projection first takes each group to `output_rank` columns.
    output_rank: int
    pool: Pool | None = None  # How tokens are compressed into entries. Without it, only the window is attended to.
    choice: Choice | None = None  # The indexer's top-k of those entries. Without it, all are attended to.

    def weights(self) -> Tree:
        rows, columns = self.output_groups * self.output_rank, self.heads * self.size // self.output_groups
        blocks = {"query_down": self._query_down, "query": self._query, "key": self._key, "out": self._out}
        return {name: block.weights() for name, block in blocks.items()} | {
            "query_norm": self._query_norm.weights(),
            "key_norm": Weight.named(f"{self.name}.kv_norm.weight", self.size),
            "sinks": Weight.named(f"{self.name}.sinks", self.heads, float32=True),
            "out_down": MatrixWeight.named(f"{self.name}.o_a_proj.weight", rows, columns),
            "compressors": [compressor.weights() for compressor in self._compressors],
        }

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        """This cache is so small that it keeps the model's dtype, whatever `kv_dtype` says."""
        window = self._kv.shapes(size._replace(kv_dtype=None), dtype)
        return _joined(window, [compressor.cache(size, dtype) for compressor in self._compressors])

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        own = 4 * tokens * (3 * self._query.width + 2 * self._out.inputs + 2 * self.window)
        own += self._kv.scratch_bytes(tokens, max_context) + key_lists.scratch_bytes(tokens, self.heads, self.size)
        own += 4 * self.heads * self.size * self.output_rank  # XLA copies each group's matrix.
        if self.choice:
            own += self.choice.scratch_bytes(tokens, max_context)
        elif self.pool:
            own += 4 * tokens * ((max_context + PAGE_TOKENS) // self.pool.groups.size + 1)
        return own + sum(compressor.pool.scratch_bytes(tokens) for compressor in self._compressors)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        runtime, turns, everywhere = current.runtime, turns_at(self.rope, current.positions), every_page(current)
        window, pooled = _parted(cache, len(self._compressors))
        parts = zip(self._compressors, weights["compressors"], pooled, strict=True)
        pooled = [compressor(own, x, before, current) for compressor, own, before in parts]

        keys = self._key.padded(weights["key"], x, runtime)
        inner = self._query_norm(weights["query_norm"], self._query_down(weights["query_down"], x, runtime), runtime)
        projected, (pages, where) = self._query.padded(weights["query"], inner, runtime), self._kv.open(window, current)
        turned = heads_to_cache(self._heads, weights["key_norm"], projected, keys, turns, pages, where, runtime)
        pages = self._kv.share(turned.pages, where, current)

        lists = [key_lists.latest(pages, where, self.window)]
        if self.choice:
            best = best_groups(self.choice, turned.index_queries, keys, self.size, pooled[1].pages, everywhere, runtime)
            lists.append(KeyList(pooled[0].pages, best, self.choice.lengths(everywhere)))
        elif self.pool:
            lists.append(self.pool.groups.every(pooled[0].pages, everywhere))
        attended = key_lists.attend_to_lists(
            self.size**-0.5, turned.queries, lists, everywhere, weights["sinks"], turns, dtype=x.dtype, runtime=runtime
        )
        inner = grouped_linear(attended.reshape(*x.shape[:2], self.output_groups, -1), weights["out_down"], runtime)
        return self._out(weights["out"], inner, runtime), _joined(self._kv.close(window, pages), pooled)

    @property
    def _compressors(self) -> list[Compressor]:
        """The one that makes the entries to attend to, and then the one that makes the indexer's keys."""
        if self.pool is None:
            return []
        own = Compressor(f"{self.name}.compressor", self.hidden, self.pool)
        if self.choice is None:
            return [own]
        index_pool = dataclasses.replace(self.pool, size=self.choice.size)
        return [own, Compressor(self._indexer, self.hidden, index_pool, sensitive=True)]

    @property
    def _indexer(self) -> str:
        return f"{self.name}.compressor.indexer"

    @property
    def _heads(self) -> SharedHeads:
        index = (self.choice.heads, self.choice.size) if self.choice else ()
        return SharedHeads(self.heads, self.size, self.epsilon, *index)

    @property
    def _kv(self) -> KvCache:
        return KvCache(1, (self.size,), self.window)

    @property
    def _key(self) -> Projection:
        index = {f"{self._indexer}.scorer.weights_proj": self.choice.heads} if self.choice else {}
        return Projection(self.hidden, {f"{self.name}.kv_proj": self.size, **index}, sensitive=tuple(index))

    @property
    def _query_down(self) -> Projection:
        return Projection(self.hidden, {f"{self.name}.q_a_proj": self.query_rank})

    @property
    def _query_norm(self) -> RmsNorm:
        return RmsNorm(f"{self.name}.q_a_norm", self.query_rank, self.epsilon)

    @property
    def _query(self) -> Projection:
        index = {f"{self._indexer}.q_b_proj": self.choice.heads * self.choice.size} if self.choice else {}
        return Projection(self.query_rank, {f"{self.name}.q_b_proj": self.heads * self.size, **index})

    @property
    def _out(self) -> Projection:
        return Projection(self.output_groups * self.output_rank, {f"{self.name}.o_b_proj": self.hidden})


def _joined(window: LayerCache, pooled: list[Pooled]) -> LayerCache:
    """The layer's cache, from those of its window and of its compressors. `_parted` undoes it."""
    if not pooled:
        return window
    return LayerCache((window.paged, *(own.pages for own in pooled)), (window.rows, *(own.recent for own in pooled)))


def _parted(cache: LayerCache, compressors: int) -> tuple[LayerCache, list[Pooled]]:
    if not compressors:
        return cache, []
    absent: tuple[Any, ...] = (None,) * (1 + compressors)
    window, *pooled = zip(cache.paged or absent, cache.rows or absent, strict=True)
    return LayerCache(*window), list(map(Pooled._make, pooled))
