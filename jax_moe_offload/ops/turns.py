"""RoPE that pairs neighbouring columns at the end of each head, as DeepSeek-V4's does."""

import jax
import jax.numpy as jnp

from jax_moe_offload.ops.rope import Rope


def turns_at(rope: Rope, positions: jax.Array) -> jax.Array:
    """Each pair's cosine and sine, interleaved: float32 `[..., 2 * pairs]`. XLA computes them once for all layers."""
    angles = positions.astype(jnp.float32)[..., None] * rope.as_array().reshape(*[1] * positions.ndim, -1)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(*positions.shape, -1) * rope.magnitude


def turn_last(x: jax.Array, turns: jax.Array, back: bool = False) -> jax.Array:
    """Applies `turns` to the last columns of `[..., heads, size]`, or with `back` undoes them. Returns float32."""
    plain, rotated = jnp.split(x.astype(jnp.float32), [x.shape[-1] - turns.shape[-1]], axis=-1)
    first, second = rotated[..., 0::2], rotated[..., 1::2]
    cos, sin = turns[..., None, 0::2], turns[..., None, 1::2] * (-1 if back else 1)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return jnp.concatenate([plain, turned.reshape(rotated.shape)], axis=-1)
