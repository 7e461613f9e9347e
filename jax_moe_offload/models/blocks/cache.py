"""What attention remembers: `[batch, max_context, rows, columns]`, an entry for each position.

It holds the entries' bits as integers, since XLA on the CPU updates a bfloat16 array by converting all of it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import Pass


def cache_shape(batch: int, max_context: int, rows: int, columns: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, max_context, rows, columns), f"uint{8 * dtype.itemsize}")


def write_cache(cache: jax.Array, entries: jax.Array, current: Pass) -> jax.Array:
    """Stores the real tokens' entries `[batch, tokens, rows, columns]`, which have the model's dtype."""
    batch, max_context = cache.shape[:2]
    entries = jax.lax.bitcast_convert_type(entries, cache.dtype)
    if batch == 1 and current.mask is None:  # XLA fuses this form with RoPE, and updates the cache in place.
        start = current.positions[0, 0]
        return jax.lax.dynamic_update_slice_in_dim(cache, entries, start, axis=1, allow_negative_indices=False)
    rows = current.positions if current.mask is None else jnp.where(current.mask, current.positions, max_context)
    return cache.at[jnp.arange(batch)[:, None], rows].set(entries, mode="drop")


def read_cache(cache: jax.Array, dtype: np.dtype, current: Pass) -> jax.Array:
    """The entries of the context in use."""
    return jax.lax.bitcast_convert_type(cache[:, : current.context], dtype)
