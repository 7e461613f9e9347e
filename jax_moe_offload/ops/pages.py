"""The pages of a KV cache: `[pages, planes, PAGE_TOKENS, columns]`, where a plane is one head's keys or values.

They hold their entries' bits as integers, since XLA on the CPU updates a bfloat16 array by converting all of it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core

PAGE_TOKENS = core.PAGE_TOKENS


class PageTable(NamedTuple):
    """Where the tokens of one call, and those before them, lie in the pages.

    A call of whole sequences needs no cache. Its table is None, and its own entries stand for the pages.
    """

    table: Any  # int32 [batch, n]: a sequence's page `p` is entry `p % n`, so a short table is a ring
    positions: jax.Array  # int32 [batch, tokens]: consecutive in each sequence
    mask: jax.Array  # bool [batch, tokens]: False for padding, which follows a sequence's real tokens

    def slots(self) -> jax.Array:
        """Each token's `page * PAGE_TOKENS + offset`, or -1 for padding."""
        entries = self.positions // PAGE_TOKENS % self.table.shape[1]
        pages = jnp.take_along_axis(self.table, entries, axis=1, mode="clip")
        return jnp.where(self.mask, pages * PAGE_TOKENS + self.positions % PAGE_TOKENS, -1)

    def counts(self) -> jax.Array:
        return self.mask.sum(axis=1, dtype=jnp.int32)


def pages_shape(*leading: int, planes: int, columns: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*leading, planes, PAGE_TOKENS, columns), f"uint{8 * dtype.itemsize}")


def write_entries(pages: Any, entries: jax.Array, where: PageTable) -> jax.Array:
    """Stores the real tokens' entries `[batch, tokens, planes, columns]`, which have the model's dtype."""
    if where.table is None:
        return entries
    planes, columns = entries.shape[2:]
    flat, slots = pages.reshape(-1, columns), where.slots()[..., None]
    rows = (slots // PAGE_TOKENS * planes + jnp.arange(planes)[None, None]) * PAGE_TOKENS + slots % PAGE_TOKENS
    bits = jax.lax.bitcast_convert_type(entries, pages.dtype)
    return flat.at[jnp.where(slots < 0, len(flat), rows)].set(bits, mode="drop").reshape(pages.shape)
