"""Rotary position embeddings."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint import Config


@dataclasses.dataclass(frozen=True)
class Rope:
    """With n frequencies, rotates column `i` of each head with column `i + n`, and leaves those from `2 * n` on."""

    frequencies: tuple[float, ...]  # radians for each position
    magnitude: float = 1.0  # multiplies the rotated columns

    @classmethod
    def from_config(cls, config: Config, columns: int) -> Self:
        config.choice("rope_type", ("default",), "default")
        frequencies = config.number("rope_theta", 10_000) ** -(np.arange(0, columns, 2) / columns)
        return cls(tuple(frequencies.tolist()))

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """x: float32 [batch, tokens, heads, head_size]; positions: [batch, tokens]."""
        pairs = len(self.frequencies)
        frequencies = np.array(self.frequencies, np.float32)
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
        cos, sin = jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
