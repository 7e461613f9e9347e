"""Causal grouped-query attention over a KV cache."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.rope import Rope
from jax_moe_offload.models.weights import Tree

# A chunk's queries attend in groups of at most this many scores, so that scratch does not grow as tokens x context.
_MAX_SCORES = 2**24


@dataclasses.dataclass(frozen=True)
class Attention:
    """A `Mixer`. Its state is `[batch, max_context, 2 * kv_heads, head_size]`: keys and values take one write.

    The state holds their bits as integers, since XLA on the CPU updates a bfloat16 array by converting all of it.
    """

    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_size % 2:
            raise CheckpointError(
                f"the config gives {self.heads} heads of size {self.head_size} and {self.kv_heads} key-value heads;"
                " the size must be even, and num_key_value_heads must divide num_attention_heads"
            )

    def weights(self) -> Tree:
        return {"qkv": self._qkv.weights(), "out": self._out.weights()}

    def state(self, batch: int, max_context: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (batch, max_context, 2 * self.kv_heads, self.head_size), f"uint{8 * dtype.itemsize}"
        )

    def scratch_bytes(self, batch: int, tokens: int, context: int) -> int:
        projected = batch * tokens * (self.heads + 2 * self.kv_heads) * self.head_size
        scores = batch * self._group_tokens(batch, tokens, context) * self.heads * context
        cached = batch * context * 2 * self.kv_heads * self.head_size
        return 4 * (3 * projected + 3 * scores + 2 * cached)

    def __call__(self, weights: Tree, x: jax.Array, state: jax.Array, current: Pass) -> tuple[jax.Array, jax.Array]:
        batch, tokens, _ = x.shape
        qkv = self._qkv(weights["qkv"], x, current.pool).reshape(batch, tokens, -1, self.head_size)
        queries, keys, values = jnp.split(qkv, [self.heads, self.heads + self.kv_heads], axis=2)
        queries = self.rope(queries, current.positions).astype(x.dtype)
        entries = jnp.concatenate([self.rope(keys, current.positions), values], axis=2)
        cache = _write(state, jax.lax.bitcast_convert_type(entries.astype(x.dtype), state.dtype), current)

        attend = functools.partial(self._attend, cache[:, : current.context])
        groups = tokens // self._group_tokens(batch, tokens, current.context)
        if groups == 1:
            mixed = attend(queries, current.positions)
        else:
            grouped = [a.reshape(batch, groups, -1, *a.shape[2:]).swapaxes(0, 1) for a in (queries, current.positions)]
            mixed = jax.lax.map(lambda group: attend(*group), grouped).swapaxes(0, 1)
        return self._out(weights["out"], mixed.reshape(batch, tokens, -1), current.pool), cache

    def _attend(self, cache: jax.Array, queries: jax.Array, positions: jax.Array) -> jax.Array:
        """Axes: b batch, t token, s cached token, h KV head, g query of that head, d column."""
        keys, values = (jax.lax.bitcast_convert_type(half, queries.dtype) for half in jnp.split(cache, 2, axis=2))
        queries = queries.reshape(*positions.shape, self.kv_heads, -1, self.head_size)

        def shares(scores: jax.Array) -> jax.Array:  # bhtgs
            visible = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 4) <= positions[:, None, :, None, None]
            return jax.nn.softmax(jnp.where(visible, scores * self.scale, -jnp.inf), axis=-1)

        if positions.shape[1] == 1:
            # XLA fuses a sum of products with the slice of the cache, which a matrix product would first transpose.
            keys, values = (a.astype(jnp.float32).swapaxes(1, 2)[:, :, None, None] for a in (keys, values))  # bh11sd
            scores = (queries.astype(jnp.float32).swapaxes(1, 2)[..., None, :] * keys).sum(axis=-1)
            return (shares(scores)[..., None] * values).sum(axis=-2).swapaxes(1, 2).astype(queries.dtype)

        precision = jax.lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
        einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        scores = einsum("bthgd,bshd->bhtgs", queries, keys)
        return einsum("bhtgs,bshd->bthgd", shares(scores).astype(values.dtype), values).astype(queries.dtype)

    def _group_tokens(self, batch: int, tokens: int, context: int) -> int:
        most = max(1, _MAX_SCORES // (batch * self.heads * context))
        return tokens if tokens <= most else math.gcd(tokens, 1 << (most.bit_length() - 1))

    @property
    def _qkv(self) -> Projection:
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        outputs = {f"{self.name}.{part}": count * self.head_size for part, count in heads.items()}
        return Projection(self.hidden, outputs, self.bias)

    @property
    def _out(self) -> Projection:
        return Projection(self.heads * self.head_size, {f"{self.name}.o_proj": self.hidden}, self.bias)


def _write(cache: jax.Array, entries: jax.Array, current: Pass) -> jax.Array:
    batch, max_context = cache.shape[:2]
    if batch == 1 and current.mask is None:  # XLA fuses this form with RoPE, and updates the cache in place.
        start = current.positions[0, 0]
        return jax.lax.dynamic_update_slice_in_dim(cache, entries, start, axis=1, allow_negative_indices=False)
    rows = current.positions if current.mask is None else jnp.where(current.mask, current.positions, max_context)
    return cache.at[jnp.arange(batch)[:, None], rows].set(entries, mode="drop")
