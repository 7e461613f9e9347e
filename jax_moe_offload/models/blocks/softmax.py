"""Attention proper: each query takes a weighted mean of the values at and before its position.

Axes: b batch, t token, s cached token, h KV head, g query of that head, d column.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

# A chunk's queries attend in groups of at most this many scores, so that scratch does not grow as tokens x context.
_MAX_SCORES = 2**24
_HIDDEN = -1e30  # Finite, since padding may see nothing at all.


@dataclasses.dataclass(frozen=True)
class CausalSoftmax:
    scale: float
    window: int | None = None  # how many tokens a query sees, its own included

    def scratch_bytes(self, batch: int, tokens: int, heads: int, context: int) -> int:
        return 3 * 4 * batch * _group_tokens(batch, tokens, heads, context) * heads * context

    def __call__(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        positions: jax.Array,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        """From queries `[b, t, heads, d]`, and keys and values `[b, s, h, d]`, to float32 `[b, t, heads, d]`.

        `sinks` `[heads]` are logits that take a share of the softmax and add nothing.
        """
        batch, tokens, heads, _ = queries.shape
        queries = queries.reshape(batch, tokens, keys.shape[2], -1, queries.shape[3])
        mix = self._by_sums if tokens == 1 and keys.shape[2] > 1 else self._by_products

        def attend(queries: jax.Array, positions: jax.Array) -> jax.Array:
            return mix(queries, *self._in_reach(keys, values, positions), sinks)

        def attend_group(group: jax.Array, mixed: jax.Array) -> jax.Array:
            inputs = (jax.lax.dynamic_slice_in_dim(a, group * size, size, axis=1) for a in (queries, positions))
            return jax.lax.dynamic_update_slice_in_dim(mixed, attend(*inputs), group * size, axis=1)

        size = _group_tokens(batch, tokens, heads, keys.shape[1])
        if size == tokens:
            mixed = attend(queries, positions)
        else:
            # Not `lax.map`: its result starts as zeros, which XLA would make and hold for every layer at once.
            mixed = jnp.broadcast_to(queries[..., :1].astype(jnp.float32), (*queries.shape[:-1], values.shape[-1]))
            mixed = jax.lax.fori_loop(0, tokens // size, attend_group, mixed)
        return mixed.reshape(batch, tokens, heads, -1)

    def _in_reach(
        self, keys: jax.Array, values: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The run of keys and values that a window lets these tokens see, and their positions from its start."""
        context = keys.shape[1]
        if self.window is None or (span := positions.shape[1] + self.window - 1) >= context:
            return keys, values, positions
        starts = jnp.clip(positions[:, 0] - self.window + 1, 0, context - span)
        cut = jax.vmap(functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=span))
        return cut(keys, starts), cut(values, starts), positions - starts[:, None]

    def _by_sums(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, sinks: jax.Array | None
    ) -> jax.Array:
        """XLA fuses a sum of products with the slice of the cache, which a matrix product would first transpose."""
        keys, values = (a.astype(jnp.float32).swapaxes(1, 2)[:, :, None, None] for a in (keys, values))  # bh11sd
        scores = (queries.astype(jnp.float32).swapaxes(1, 2)[..., None, :] * keys).sum(axis=-1)
        return (self._shares(scores, positions, sinks)[..., None] * values).sum(axis=-2).swapaxes(1, 2)

    def _by_products(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, sinks: jax.Array | None
    ) -> jax.Array:
        precision = jax.lax.Precision.HIGHEST if keys.dtype == jnp.float32 else None
        einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        scores = einsum("bthgd,bshd->bhtgs", queries.astype(keys.dtype), keys)
        return einsum("bhtgs,bshd->bthgd", self._shares(scores, positions, sinks).astype(values.dtype), values)

    def _shares(self, scores: jax.Array, positions: jax.Array, sinks: jax.Array | None) -> jax.Array:
        """scores: bhtgs."""
        age = positions[:, None, :, None, None] - jax.lax.broadcasted_iota(jnp.int32, scores.shape, 4)
        visible = age >= 0 if self.window is None else (age >= 0) & (age < self.window)
        logits = jnp.where(visible, scores * self.scale, _HIDDEN)
        if sinks is None:
            return jax.nn.softmax(logits, axis=-1)
        sinks = sinks.astype(jnp.float32).reshape(1, scores.shape[1], 1, -1, 1)
        peak = jnp.maximum(logits.max(axis=-1, keepdims=True), sinks)
        shares = jnp.exp(logits - peak)
        return shares / (shares.sum(axis=-1, keepdims=True) + jnp.exp(sinks - peak))


def _group_tokens(batch: int, tokens: int, heads: int, context: int) -> int:
    most = max(1, _MAX_SCORES // (batch * heads * context))
    return tokens if tokens <= most else math.gcd(tokens, 1 << (most.bit_length() - 1))
