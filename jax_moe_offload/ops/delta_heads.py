"""The heads of a gated delta net: what its decode and prefill forms share.

Each value head keeps a matrix S `[key_size, value_size]`. A token decays it, corrects what it returns for the token's
key, and reads it with the token's query:

    S *= decay;  S += outer(key, beta * (value - key @ S));  output = query @ S
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.ops import norm
from jax_moe_offload.ops.sequences import convolve

_L2_EPSILON = 1e-6


class DeltaWeights(NamedTuple):
    convolution: jax.Array  # [channels, 1, taps]
    norm: jax.Array  # [value_size]
    log_rate: jax.Array  # float32 [value_heads]
    step_bias: jax.Array  # float32 [value_heads], or one for each of their key columns


class DeltaState(NamedTuple):
    """One sequence's, or with a leading axis every row's."""

    window: jax.Array  # float32 [taps - 1, window_columns]: the convolution's latest inputs, oldest first
    memory: jax.Array  # float32 [value_heads, key_size, value_size]


class DeltaInputs(NamedTuple):
    """The terms of the rule, in float32. All start with the axes `[tokens, heads]`."""

    query: jax.Array  # for each key head
    key: jax.Array
    value: jax.Array  # for each value head
    beta: jax.Array
    log_decay: jax.Array  # perhaps with a last axis of key columns

    def for_value_heads(self) -> "DeltaInputs":
        shared = self.value.shape[1] // self.key.shape[1]
        return self._replace(query=jnp.repeat(self.query, shared, axis=1), key=jnp.repeat(self.key, shared, axis=1))


@dataclasses.dataclass(frozen=True)
class DeltaHeads:
    """Consecutive value heads share a key head's query and key."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    epsilon: float
    gate: str = "silu"  # or "sigmoid": of what multiplies the output
    # Each key column, which is a row of S, has a decay of its own (Kimi Delta Attention). The time steps and the
    # output's gates then come from separate projections, which the operations take as `apart`.
    by_column: bool = False
    lower_bound: float = 0.0  # Unless it is zero, a log-decay is this times a sigmoid.

    @property
    def channels(self) -> int:
        """The convolved columns: all queries, all keys, all values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """The projection's columns for the convolution, the output's gates, the betas and the time steps."""
        steps = self.value_heads * (self.key_size if self.by_column else 1)
        return self.channels, self.value_heads * self.value_size, self.value_heads, steps

    def joined(self, projected: jax.Array, *apart: jax.Array) -> jax.Array:
        """Joins the projections into exactly the columns of `widths`.

        `projected` may have further columns. With `by_column` it lacks the gates and the time steps, which are `apart`.
        """
        if not self.by_column:
            return projected[..., : sum(self.widths)]
        channels, betas, _ = jnp.split(projected, [self.channels, self.channels + self.value_heads], axis=-1)
        return jnp.concatenate([channels, apart[0], betas, apart[1]], axis=-1)

    def for_kernels(self, projected: jax.Array, *apart: jax.Array) -> dict[str, Any]:
        gates, steps = apart or (None, None)
        return {
            "inputs": {"projected": projected, "gates": gates, "steps": steps},
            "key_heads": self.key_heads,
            "epsilon": float(self.epsilon),
            "sigmoid_gate": self.gate == "sigmoid",
            "lower_bound": float(self.lower_bound),
        }

    @property
    def window_columns(self) -> int:
        """The width of the convolution's state.

        Each value head has its own copy of its query's and key's channels, so that one block of a kernel can update it.
        """
        return self.value_heads * (2 * self.key_size + self.value_size)

    def to_window(self, channels: jax.Array) -> jax.Array:
        """From `[taps - 1, channels]` to `DeltaState.window`."""
        steps, keys = len(channels), self.key_heads * self.key_size
        query, key, value = jnp.split(channels, [keys, 2 * keys], axis=1)
        shared = [part.reshape(steps, self.key_heads, -1) for part in (query, key)]
        copies = [jnp.repeat(part, self.value_heads // self.key_heads, axis=1) for part in shared]
        return jnp.concatenate([*copies, value.reshape(steps, self.value_heads, -1)], axis=2).reshape(steps, -1)

    def from_window(self, window: jax.Array) -> jax.Array:
        by_head, shared = window.reshape(len(window), self.value_heads, -1), self.value_heads // self.key_heads
        query, key, value = jnp.split(by_head, [self.key_size, 2 * self.key_size], axis=2)
        parts = query[:, ::shared], key[:, ::shared], value
        return jnp.concatenate([part.reshape(len(window), -1) for part in parts], axis=1)

    def inputs(
        self, weights: DeltaWeights, history: jax.Array, projected: jax.Array, positions: jax.Array | None = None
    ) -> DeltaInputs:
        """`history` is the window followed by the first `channels` columns of `projected` `[tokens, ...]`."""
        tokens = len(projected)
        convolved = jax.nn.silu(convolve(history, weights.convolution, positions=positions))
        query_key, value = jnp.split(convolved, [2 * self.key_heads * self.key_size], axis=-1)
        query_key = query_key.reshape(tokens, -1, self.key_size)
        query_key *= jax.lax.rsqrt((query_key * query_key).sum(axis=-1, keepdims=True) + _L2_EPSILON)
        query, key = jnp.split(query_key, 2, axis=1)
        beta, step = jnp.split(projected[:, sum(self.widths[:2]) :], [self.value_heads], axis=-1)
        step, rate = step + weights.step_bias[None], jnp.exp(weights.log_rate)[None]
        if self.by_column:
            step, rate = step.reshape(tokens, self.value_heads, -1), rate[..., None]
        return DeltaInputs(
            query=query * self.key_size**-0.5,
            key=key,
            value=value.reshape(tokens, self.value_heads, self.value_size),
            beta=jax.nn.sigmoid(beta),
            log_decay=self.lower_bound * jax.nn.sigmoid(rate * step)
            if self.lower_bound
            else -rate * jax.nn.softplus(step),
        )

    def output(self, weights: DeltaWeights, read: jax.Array, projected: jax.Array) -> jax.Array:
        """From what the queries read to `[tokens, value_heads * value_size]` in the model's dtype."""
        gates = getattr(jax.nn, self.gate)(projected[:, self.channels : sum(self.widths[:2])])
        normed = norm.reference(read, weights.norm, self.epsilon)
        return (normed.reshape(gates.shape) * gates).astype(weights.norm.dtype)
