"""DeepSeek's multi-head latent attention.

Every head's key and value are linear in one short vector for each token, so only that latent and one rotated key are
cached. The keys' matrix is applied to the queries instead, and the values' matrix after the softmax.

Axes: b batch, t token, h head, r column of the latent, k and v columns of a key and a value.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.cache import cache_shape, read_cache, write_cache
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.rope import Rope
from jax_moe_offload.models.blocks.softmax import CausalSoftmax
from jax_moe_offload.models.weights import Tree, Weight

_NORM_EPSILON = 1e-6  # whatever the decoder's other norms have


@dataclasses.dataclass(frozen=True)
class LatentAttention:
    """A `Mixer`. A query and a key are `plain_size` columns, and then `rotated_size` that RoPE turns."""

    name: str
    hidden: int
    heads: int
    query_rank: int | None  # of the queries' own bottleneck, if they have one
    rank: int
    plain_size: int
    rotated_size: int
    value_size: int
    rope: Rope
    interleaved: bool  # RoPE pairs neighbouring columns
    softmax: CausalSoftmax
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

    def state(self, batch: int, max_context: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return cache_shape(batch, max_context, 1, self._latent.width, dtype)

    def scratch_bytes(self, batch: int, tokens: int, context: int) -> int:
        per_head = 3 * self._latent.width + 2 * self.plain_size + self.value_size
        cached = 2 * batch * context * self._latent.width
        expand = 2 * self.heads * (self.plain_size + self.value_size) * self.rank
        scores = self.softmax.scratch_bytes(batch, tokens, self.heads, context)
        return 4 * (batch * tokens * self.heads * per_head + cached + expand) + scores

    def __call__(self, weights: Tree, x: jax.Array, state: jax.Array, current: Pass) -> tuple[jax.Array, jax.Array]:
        batch, tokens, _ = x.shape
        # In float32 (or TF32), since these results are rounded again, and XLA on the CPU lacks one of them in bfloat16.
        einsum = functools.partial(jnp.einsum, precision="highest" if x.dtype == jnp.float32 else "default")
        expand = weights["expand"].astype(jnp.float32).reshape(self.heads, -1, self.rank)
        to_keys, to_values = jnp.split(expand, [self.plain_size], axis=1)

        latent, key = jnp.split(self._latent(weights["latent"], x, current.pool)[:, :, None], [self.rank], axis=-1)
        entries = [self._latent_norm.in_float32(weights["latent_norm"], latent), self._rotate(key, current)]
        state = write_cache(state, jnp.concatenate(entries, axis=-1).astype(x.dtype), current)
        cached = read_cache(state, x.dtype, current)

        plain, rotated = jnp.split(self._queries(weights, x, current), [self.plain_size], axis=-1)
        queries = [einsum("bthk,hkr->bthr", plain, to_keys), self._rotate(rotated, current)]
        mixed = self.softmax(jnp.concatenate(queries, axis=-1), cached, cached[..., : self.rank], current.positions)
        values = einsum("bthr,hvr->bthv", mixed, to_values)
        return self._out(weights["out"], values.reshape(batch, tokens, -1), current.pool), state

    def _queries(self, weights: Tree, x: jax.Array, current: Pass) -> jax.Array:
        if self.query_rank is not None:
            down, norm = self._bottleneck(self.query_rank)
            x = norm(weights["query_norm"], down(weights["query_down"], x, current.pool))
        return self._query(weights["query"], x, current.pool).reshape(*x.shape[:2], self.heads, -1)

    def _rotate(self, x: jax.Array, current: Pass) -> jax.Array:
        if self.interleaved:  # Queries and keys are reordered alike, which leaves their products as they were.
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return self.rope(x, current.positions)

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
