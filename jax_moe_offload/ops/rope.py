"""Rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rope:
    """With n frequencies, rotates column `i` of each head with column `i + n`, and leaves those from `2 * n` on."""

    frequencies: tuple[float, ...]  # radians for each position
    magnitude: float = 1.0  # multiplies the rotated columns

    def as_array(self) -> np.ndarray:
        return np.array(self.frequencies, np.float32)

    def __call__(self, x: jax.Array, positions: jax.Array, offsets: jax.Array | None = None) -> jax.Array:
        """x: float32 `[..., heads, head_size]`; positions: `[...]`; offsets, which add to them: `[..., 1 or n]`."""
        pairs = len(self.frequencies)
        frequencies = self.as_array().reshape(*[1] * (x.ndim - 1), pairs)
        by_pair = positions[..., None] if offsets is None else positions[..., None] + offsets
        angles = by_pair.astype(jnp.float32)[..., None, :] * frequencies
        cos, sin = jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


NO_ROPE = Rope((0.0,))  # A frequency of zero rotates nothing.
