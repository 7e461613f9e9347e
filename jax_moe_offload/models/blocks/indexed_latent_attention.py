"""GLM-5.3's attention: to the latents of the groups of tokens that an indexer chooses by their pooled keys."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.compressor import Compressor
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.latent_attention import LatentAttention
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops import key_lists
from jax_moe_offload.ops.attention import KeyList
from jax_moe_offload.ops.best_groups import Choice, best_groups
from jax_moe_offload.ops.compress import Pool, Pooled, PoolWeights
from jax_moe_offload.ops.norm import narrowed
from jax_moe_offload.ops.pages import Pages, PageTable

_KEY_EPSILON = 1e-6  # whatever the decoder's other norms have


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexedLatentAttention(LatentAttention):
    """It has no RoPE, so a latent is both key and value."""

    choice: Choice

    def weights(self) -> Tree:
        indexer = {"queries": self._index_queries.weights(), "scores": self._index_scores.weights()}
        return super().weights() | {"indexer": indexer | {"keys": self._index_keys.weights()}}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        """The latents keep the model's dtype, whatever `kv_dtype` says."""
        pooled = self._index_keys.cache(size, dtype)
        return LayerCache((super().cache(size._replace(kv_dtype=None), dtype).paged, pooled.pages), pooled.recent)

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        own = super().scratch_bytes(tokens, max_context) + self.choice.scratch_bytes(tokens, max_context)
        own += key_lists.scratch_bytes(min(tokens, key_lists.TOKENS_AT_ONCE), self.heads.count, self.heads.rank)
        return own + 6 * tokens * self._index_queries.width + self._index_keys.pool.scratch_bytes(tokens)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        runtime, own, (latents, groups) = current.runtime, weights["indexer"], cache.paged or (None, None)
        pooled = self._index_keys(own["keys"], x, Pooled(groups, cache.rows), current)
        scores, inner = self._index_scores(own["scores"], x, runtime), self._query_input(weights, x, runtime)
        index_queries = narrowed(self._index_queries(own["queries"], inner, runtime), x.dtype, runtime)

        def attend(queries: jax.Array, pages: Pages, where: PageTable) -> jax.Array:
            by_head = index_queries.reshape(*x.shape[:2], self.choice.heads, -1)
            best = best_groups(self.choice, by_head, scores, 0, pooled.pages, where, runtime)
            keys = [KeyList(pages, best, self.choice.lengths(where))]
            return key_lists.attend_to_lists(self.scale, queries, keys, where, dtype=jnp.float32, runtime=runtime)

        y, after = self._around(attend, weights, x, inner, LayerCache(latents), current)
        return y, LayerCache((after.paged, pooled.pages), pooled.recent)

    @property
    def _index_queries(self) -> Projection:
        assert self.query_rank is not None
        return Projection(self.query_rank, {f"{self.name}.indexer.wq_b": self.choice.heads * self.choice.size})

    @property
    def _index_scores(self) -> Projection:
        name = f"{self.name}.indexer.weights_proj"
        return Projection(self.hidden, {name: self.choice.heads}, sensitive=(name,))

    @property
    def _index_keys(self) -> Compressor:
        pool = Pool(self.choice.groups, self.choice.size, None, _KEY_EPSILON)
        return _KeyCompressor(f"{self.name}.indexer", self.hidden, pool, sensitive=True)


class _KeyCompressor(Compressor):
    _LAYERS = "wk", "index_kpool_compress_gate"

    @property
    def _pool_weights(self) -> PoolWeights:
        size, name = self.pool.size, f"{self.name}.index_kpool_compress_ape"
        norm = (Weight.named(f"{self.name}.k_norm.{part}", size) for part in ("weight", "bias"))
        return PoolWeights._make([Weight.named(name, self.pool.groups.size, size, float32=True), *norm])
