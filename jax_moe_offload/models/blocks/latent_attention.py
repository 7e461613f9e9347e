"""DeepSeek's multi-head latent attention.

Every head's key and value are linear in one short vector for each token, so only that latent and one rotated key are
cached. The keys' matrix is applied to the queries instead, and the values' matrix after the softmax.

Axes: t token, h head, r column of the latent, k and v columns of a key and a value.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.kv_cache import KvCache
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import on_fixed_rows, precision_for
from jax_moe_offload.ops.attention import Softmax, attention
from jax_moe_offload.ops.pages import write_entries
from jax_moe_offload.ops.rope import Rope

_NORM_EPSILON = 1e-6  # whatever the decoder's other norms have


@dataclasses.dataclass(frozen=True)
class LatentAttention:
    """A `Mixer`. A query and a key are `plain_size` columns, and then `rotated_size` that RoPE turns."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    heads: int
    query_rank: int | None  # of the queries' own bottleneck, if they have one
    rank: int
    plain_size: int
    rotated_size: int
    value_size: int
    rope: Rope
    interleaved: bool  # RoPE pairs neighbouring columns
    scale: float
    bias: bool = False

    def weights(self) -> Tree:
        blocks: dict[str, Projection | RmsNorm]
        blocks = {"query": self._query, "latent": self._latent, "latent_norm": self._latent_norm, "out": self._out}
        if self.query_rank is not None:
            blocks["query_down"], blocks["query_norm"] = self._bottleneck(self.query_rank)
        expand = Weight.named(
            f"{self.name}.kv_b_proj.weight", self.heads * (self.plain_size + self.value_size), self.rank
        )
        return {name: block.weights() for name, block in blocks.items()} | {"expand": expand}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        return self._kv.shapes(size, dtype)

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        per_head = 3 * self._latent.width + 2 * self.plain_size + self.value_size
        expand = 2 * self.heads * (self.plain_size + self.value_size) * self.rank
        return 4 * (tokens * self.heads * per_head + expand) + self._softmax.scratch_bytes(tokens, self.heads)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        runtime = current.runtime
        expand = weights["expand"].reshape(self.heads, -1, self.rank)
        # A GPU multiplies by all of it twice, since XLA would hold a copy of every layer's halves throughout a step.
        to_keys, to_values = (expand, expand) if runtime.gpu else jnp.split(expand, [self.plain_size], axis=1)

        pages, where = self._kv.open(cache, current)
        latent, key = jnp.split(self._latent(weights["latent"], x, runtime)[:, :, None], [self.rank], axis=-1)
        entries = [
            self._latent_norm(weights["latent_norm"], latent, runtime),
            self._rotate(key, current).astype(x.dtype),
        ]
        pages = write_entries(pages, jnp.concatenate(entries, axis=-1), where)

        plain, rotated = jnp.split(self._queries(weights, x, current), [self.plain_size], axis=-1)
        plain = jnp.pad(plain, [(0, 0)] * 3 + [(0, to_keys.shape[1] - self.plain_size)])
        absorbed = _by_head("thk,hkr->thr", plain, to_keys, runtime)
        queries = jnp.concatenate([absorbed, self._rotate(rotated, current)], axis=-1)
        attended = attention(self._softmax, queries.astype(x.dtype), pages, where, dtype=jnp.float32, runtime=runtime)
        values = _by_head("thr,hvr->thv", attended, to_values, runtime)[..., -self.value_size :]
        output = self._out(weights["out"], values.reshape(*x.shape[:2], -1), runtime)
        return output, self._kv.close(cache, pages, current)

    def _queries(self, weights: Tree, x: jax.Array, current: Pass) -> jax.Array:
        if self.query_rank is not None:
            down, norm = self._bottleneck(self.query_rank)
            x = norm(weights["query_norm"], down(weights["query_down"], x, current.runtime), current.runtime)
        return self._query(weights["query"], x, current.runtime).reshape(*x.shape[:2], self.heads, -1)

    def _rotate(self, x: jax.Array, current: Pass) -> jax.Array:
        if self.interleaved:  # Queries and keys are reordered alike, which leaves their products as they were.
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return self.rope(x, current.positions)

    @property
    def _kv(self) -> KvCache:
        return KvCache(1, self._latent.width)

    @property
    def _softmax(self) -> Softmax:
        return Softmax(1, self.rank, self.scale)

    def _bottleneck(self, rank: int) -> tuple[Projection, RmsNorm]:
        down = Projection(self.hidden, {f"{self.name}.q_a_proj": rank}, self.bias)
        return down, RmsNorm(f"{self.name}.q_a_layernorm", rank, _NORM_EPSILON)

    @property
    def _query(self) -> Projection:
        name = f"{self.name}.q_proj" if self.query_rank is None else f"{self.name}.q_b_proj"
        return Projection(self.query_rank or self.hidden, {name: self.heads * (self.plain_size + self.rotated_size)})

    @property
    def _latent(self) -> Projection:
        return Projection(self.hidden, {f"{self.name}.kv_a_proj_with_mqa": self.rank + self.rotated_size}, self.bias)

    @property
    def _latent_norm(self) -> RmsNorm:
        return RmsNorm(f"{self.name}.kv_a_layernorm", self.rank, _NORM_EPSILON)

    @property
    def _out(self) -> Projection:
        return Projection(self.heads * self.value_size, {f"{self.name}.o_proj": self.hidden}, self.bias)


def _by_head(subscripts: str, x: jax.Array, matrices: jax.Array, runtime: Runtime) -> jax.Array:
    """XLA on the CPU lacks one of these products in bfloat16."""
    dtype, precision = matrices.dtype if runtime.gpu else jnp.float32, precision_for(matrices.dtype)

    def multiply(rows: jax.Array) -> jax.Array:
        operands = rows.astype(dtype), matrices.astype(dtype)
        return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=jnp.float32)

    return on_fixed_rows(multiply, x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:3], -1)
