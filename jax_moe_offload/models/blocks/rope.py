"""Rotary position embeddings."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint import Config


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates column `i` of each head with column `i + head_size / 2`."""

    theta: float

    @classmethod
    def from_config(cls, config: Config, default_theta: float) -> Self:
        config.choice("rope_type", ("default",), "default")
        return cls(config.number("rope_theta", default_theta))

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """x: float32 [batch, tokens, heads, head_size]; positions: [batch, tokens]."""
        half = x.shape[-1] // 2
        frequencies = (self.theta ** -(np.arange(half) / half)).astype(np.float32)
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = x[..., :half], x[..., half:]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
