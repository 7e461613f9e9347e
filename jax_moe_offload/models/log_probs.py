"""Each token's log-probability, from a few rows of logits at a time."""

import jax
import jax.numpy as jnp

from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.tiled import as_floats

_ROWS = 256


def chunk_tokens(batch: int, tokens: int) -> int:
    """How many tokens of each sequence have their logits computed at a time."""
    return min(tokens, max(1, _ROWS // batch))


def log_probs(decoder: Decoder, weights: Tree, normed: jax.Array, targets: jax.Array, runtime: Runtime) -> jax.Array:
    """From the head's input `[batch, tokens, hidden]` to float32 like `targets`. `grad` recomputes the logits."""
    name = "embedding" if decoder.tied else "head"
    head = {name: as_floats(weights[name], runtime)}  # A packed one is decoded once, not for each chunk.
    batch, tokens = targets.shape
    size = chunk_tokens(batch, tokens)

    def in_chunks(array: jax.Array) -> jax.Array:
        """Each has the whole batch, which may be spread over a mesh."""
        padded = jnp.pad(array, [(0, 0), (0, -tokens % size), *[(0, 0)] * (array.ndim - 2)])
        return padded.reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = decoder.head(head, chunk[0], runtime)
        return jnp.take_along_axis(logits, chunk[1][..., None], axis=-1)[..., 0] - jax.nn.logsumexp(logits, axis=-1)

    return jax.lax.map(score, (in_chunks(normed), in_chunks(targets))).swapaxes(0, 1).reshape(batch, -1)[:, :tokens]
