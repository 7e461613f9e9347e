"""Root-mean-square normalisation."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_moe_offload.models.weights import Weight


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    name: str
    size: int
    epsilon: float
    offset: float = 0.0  # added to the stored scale

    def weights(self) -> Weight:
        return Weight.named(f"{self.name}.weight", self.size)

    def __call__(self, scale: jax.Array, x: jax.Array) -> jax.Array:
        """Computes in float32, and returns the model's dtype."""
        return self.in_float32(scale, x).astype(scale.dtype)

    def in_float32(self, scale: jax.Array, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return x * jnp.broadcast_to(scale.astype(jnp.float32) + self.offset, x.shape)
