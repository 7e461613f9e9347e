"""The heads of a gated delta net: what its one-token and chunked forms share.

Each value head keeps a matrix S `[key_size, value_size]`. A token decays it, corrects what it returns for the token's
key, and reads it with the token's query:

    S *= decay;  S += outer(key, strength * (value - key @ S));  output = query @ S
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.weights import Tree, Weight

L2_EPSILON = 1e-6


class DeltaState(NamedTuple):
    window: jax.Array  # float32 [batch, taps - 1, channels]: the convolution's latest inputs, oldest first
    memory: jax.Array  # float32 [batch, value_heads, key_size, value_size]


class DeltaInputs(NamedTuple):
    """The terms of the rule, in float32. All start with the axes `[batch, tokens, value_heads]`."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    strength: jax.Array
    log_decay: jax.Array


@dataclasses.dataclass(frozen=True)
class DeltaHeads:
    """Consecutive value heads share a key head's query and key."""

    name: str
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    epsilon: float

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise CheckpointError(
                f"the config gives {self.key_heads} key heads and {self.value_heads} value heads;"
                " linear_num_key_heads must divide linear_num_value_heads"
            )

    @property
    def channels(self) -> int:
        """The convolved columns: all queries, all keys, all values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """The projection's columns for the convolution, the output's gates, the strengths and the time steps."""
        return self.channels, self.value_heads * self.value_size, self.value_heads, self.value_heads

    @property
    def fit_kernel(self) -> bool:
        """Whether these are the sizes that the CUDA kernel takes."""
        return (self.key_size, self.value_size, self.taps, self.value_heads // self.key_heads) == (128, 128, 4, 2)

    def weights(self) -> Tree:
        weights = {
            "convolution": Weight.named(f"{self.name}.conv1d.weight", self.channels, 1, self.taps),
            "log_rate": Weight.named(f"{self.name}.A_log", self.value_heads, float32=True),
            "step_bias": Weight.named(f"{self.name}.dt_bias", self.value_heads, float32=True),
            "norm": self._norm.weights(),
        }
        return {name: dataclasses.replace(weight, for_kernel=self.fit_kernel) for name, weight in weights.items()}

    def inputs(self, weights: Tree, history: jax.Array, projected: jax.Array) -> DeltaInputs:
        """`history` is the window followed by the first `channels` columns of `projected` `[batch, tokens, ...]`."""
        batch, tokens, _ = projected.shape
        taps = weights["convolution"].astype(jnp.float32).reshape(1, 1, self.channels, self.taps)
        convolved = jax.nn.silu(sum(history[:, tap : tap + tokens] * taps[..., tap] for tap in range(self.taps)))
        query_key, value = jnp.split(convolved, [2 * self.key_heads * self.key_size], axis=-1)
        query_key = query_key.reshape(batch, tokens, -1, self.key_size)
        query_key *= jax.lax.rsqrt((query_key * query_key).sum(axis=-1, keepdims=True) + L2_EPSILON)
        query, key = jnp.split(jnp.repeat(query_key, self.value_heads // self.key_heads, axis=2), 2, axis=2)

        strength, step = jnp.split(projected[..., -2 * self.value_heads :], 2, axis=-1)
        rate, step_bias = jnp.exp(weights["log_rate"])[None, None], weights["step_bias"][None, None]
        return DeltaInputs(
            query=query * self.key_size**-0.5,
            key=key,
            value=value.reshape(batch, tokens, self.value_heads, self.value_size),
            strength=jax.nn.sigmoid(strength),
            log_decay=-rate * jax.nn.softplus(step + step_bias),
        )

    def output(self, weights: Tree, read: jax.Array, projected: jax.Array) -> jax.Array:
        """From what the queries read to `[batch, tokens, value_heads * value_size]` in the model's dtype."""
        gates = jax.nn.silu(projected[..., self.channels : -2 * self.value_heads])
        return (self._norm.in_float32(weights["norm"], read).reshape(gates.shape) * gates).astype(weights["norm"].dtype)

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm(f"{self.name}.norm", self.value_size, self.epsilon)
