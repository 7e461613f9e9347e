"""DeepSeek's multi-head latent attention."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.kv_cache import KvCache
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.attention import Softmax, attention
from jax_moe_offload.ops.latent import LatentHeads, latent_to_cache, latent_values
from jax_moe_offload.ops.pages import Pages, PageTable, block_of

Attend = Callable[[jax.Array, Pages, PageTable], jax.Array]


@dataclasses.dataclass(frozen=True)
class LatentAttention:
    """A `Mixer`."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    heads: LatentHeads
    query_rank: int | None  # of the queries' own bottleneck, if they have one
    scale: float
    bias: bool = False
    epsilon: float = 1e-6  # DeepSeek's, whatever the decoder's other norms have

    def weights(self) -> Tree:
        blocks: dict[str, Projection | RmsNorm]
        blocks = {"query": self._query, "latent": self._latent, "latent_norm": self._latent_norm, "out": self._out}
        if self.query_rank is not None:
            blocks["query_down"], blocks["query_norm"] = self._bottleneck(self.query_rank)
        return {name: block.weights() for name, block in blocks.items()} | {"expand": self._expand}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        return self._kv.shapes(size, dtype)

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        heads = self.heads
        per_head = 3 * self._latent.width + 2 * heads.plain_size + heads.value_size
        own = 4 * (tokens * heads.count * per_head + 2 * self._expand.size)
        return own + self._softmax.scratch_bytes(tokens, heads.count)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        def attend(queries: jax.Array, pages: Pages, where: PageTable) -> jax.Array:
            return attention(self._softmax, queries, pages, where, dtype=jnp.float32, runtime=current.runtime)

        return self._around(attend, weights, x, None, cache, current)

    def _around(
        self, attend: Attend, weights: Tree, x: jax.Array, inner: jax.Array | None, cache: LayerCache, current: Pass
    ) -> tuple[jax.Array, LayerCache]:
        """All but the softmax. `inner` is the result of `_query_input`, if the caller has it already."""
        runtime, expand, norm = current.runtime, weights["expand"], self._latent_norm.with_scale(weights["latent_norm"])
        pages, where = self._kv.open(cache, current)
        latents = self._latent(weights["latent"], x, runtime)
        inner = self._query_input(weights, x, runtime) if inner is None else inner
        queries = self._query(weights["query"], inner, runtime)
        pages, queries = latent_to_cache(self.heads, expand, norm, queries, latents, pages, where, runtime)
        values = latent_values(self.heads, expand, attend(queries, pages, where), block_of(pages), runtime)
        return self._out(weights["out"], values, runtime), self._kv.close(cache, pages)

    def _query_input(self, weights: Tree, x: jax.Array, runtime: Runtime) -> jax.Array:
        if self.query_rank is None:
            return x
        down, norm = self._bottleneck(self.query_rank)
        return norm(weights["query_norm"], down(weights["query_down"], x, runtime), runtime)

    @property
    def _kv(self) -> KvCache:
        return KvCache(1, (self.heads.rank, self.heads.rotated_size))

    @property
    def _softmax(self) -> Softmax:
        return Softmax(1, self.heads.rank, self.scale)

    def _bottleneck(self, rank: int) -> tuple[Projection, RmsNorm]:
        down = Projection(self.hidden, {f"{self.name}.q_a_proj": rank}, self.bias)
        return down, RmsNorm(f"{self.name}.q_a_layernorm", rank, self.epsilon)

    @property
    def _query(self) -> Projection:
        name, heads = f"{self.name}.q_proj" if self.query_rank is None else f"{self.name}.q_b_proj", self.heads
        return Projection(self.query_rank or self.hidden, {name: heads.count * (heads.plain_size + heads.rotated_size)})

    @property
    def _latent(self) -> Projection:
        columns = self.heads.rank + self.heads.rotated_size
        return Projection(self.hidden, {f"{self.name}.kv_a_proj_with_mqa": columns}, self.bias)

    @property
    def _latent_norm(self) -> RmsNorm:
        return RmsNorm(f"{self.name}.kv_a_layernorm", self.heads.rank, self.epsilon)

    @property
    def _expand(self) -> Weight:
        rows = self.heads.count * (self.heads.plain_size + self.heads.value_size)
        return Weight.named(f"{self.name}.kv_b_proj.weight", rows, self.heads.rank)

    @property
    def _out(self) -> Projection:
        return Projection(self.heads.count * self.heads.value_size, {f"{self.name}.o_proj": self.hidden}, self.bias)
