"""Attention for one token of each sequence."""

import jax
import numpy as np

from jax_moe_offload.models.blocks.heads import Heads
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree


def attention_step(
    heads: Heads, weights: Tree, projected: jax.Array, cache: jax.Array, dtype: np.dtype, current: Pass
) -> tuple[jax.Array, jax.Array]:
    """Norms, RoPE, the cache's update, the softmax and the gate: `Heads.__call__` for `projected` `[batch, 1, ...]`.

    A sequence whose mask is false keeps its cache, and its output means nothing.
    """
    return heads(weights, projected, cache, dtype, current)
