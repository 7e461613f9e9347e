"""The gated delta rule for a chunk of a prompt, as matrix products (the WY form).

Within a block of tokens, each correction depends linearly on the earlier ones and on the memory at the block's start.
One triangular inverse resolves the first dependence for all blocks at once, so only the memory goes block by block.

Axes: n block, b batch, h head, t and s tokens of a block, k key column, v value column.
"""

import functools

import jax
import jax.numpy as jnp

from jax_moe_offload.models.blocks.delta_heads import DeltaHeads, DeltaInputs, DeltaState
from jax_moe_offload.models.weights import Tree

BLOCK = 64


def chunk_scratch_bytes(heads: DeltaHeads, batch: int, tokens: int) -> int:
    blocks = -(-tokens // BLOCK)
    rows = BLOCK * (5 * heads.key_size + 5 * heads.value_size + 4 * BLOCK)
    return 4 * batch * blocks * heads.value_heads * (rows + 2 * heads.key_size * heads.value_size)


def delta_chunk(
    heads: DeltaHeads, weights: Tree, projected: jax.Array, state: DeltaState, mask: jax.Array | None
) -> tuple[jax.Array, DeltaState]:
    """From float32 `[batch, tokens, sum(heads.widths)]` to the output projection's input, and the new state."""
    batch, tokens, _ = projected.shape
    mask = jnp.ones((batch, tokens), bool) if mask is None else mask
    history = jnp.concatenate([state.window, projected[..., : heads.channels]], axis=1)
    latest = mask.sum(axis=1, keepdims=True) + jnp.arange(heads.taps - 1)[None]
    window = jnp.take_along_axis(history, latest[..., None], axis=1, mode="clip")

    # A 16-bit model's inputs have fewer bits than TF32 keeps.
    precision = "highest" if weights["convolution"].dtype == jnp.float32 else "default"
    read, memory = _apply_rule(heads.inputs(weights, history, projected), state.memory, mask, precision)
    return heads.output(weights, read, projected), DeltaState(window, memory)


@functools.partial(jax.jit, static_argnames="precision")  # traced once for all layers
def _apply_rule(inputs: DeltaInputs, memory: jax.Array, mask: jax.Array, precision: str) -> tuple[jax.Array, jax.Array]:
    einsum = functools.partial(jnp.einsum, precision=precision)
    batch, tokens = mask.shape
    query, key, value, strength, log_decay = (_in_blocks(term, mask) for term in inputs)

    elapsed = jnp.cumsum(log_decay, axis=-1)
    since_start, until_end = jnp.exp(elapsed)[..., None], jnp.exp(elapsed[..., -1:] - elapsed)[..., None]
    between = jnp.tril(jnp.exp(jnp.minimum(elapsed[..., :, None] - elapsed[..., None, :], 0)))
    overlap = strength[..., None] * between * einsum("nbhtk,nbhsk->nbhts", key, key)
    solve = _unit_lower_inverse(overlap, precision) * strength[..., None, :]
    targets = einsum("nbhts,nbhsv->nbhtv", solve, value)
    probes = einsum("nbhts,nbhsk->nbhtk", solve, key * since_start)
    keys, decays = key * until_end, since_start[..., -1:, :]

    def advance(n: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        memory, starts, corrections = carry
        correction = corrections[n] - einsum("bhtk,bhkv->bhtv", probes[n], memory)
        after = memory * decays[n] + einsum("bhtk,bhtv->bhkv", keys[n], correction)
        return after, starts.at[n].set(memory), corrections.at[n].set(correction)

    # Filled from this layer's own work. The zeros of a scan's results, XLA would make and hold for all layers at once.
    starts = jnp.broadcast_to(targets[..., :1, :], (len(keys), *memory.shape))
    memory, starts, corrections = jax.lax.fori_loop(0, len(keys), advance, (memory, starts, targets))
    read = einsum("nbhtk,nbhkv->nbhtv", query * since_start, starts)
    read += einsum("nbhts,nbhsv->nbhtv", between * einsum("nbhtk,nbhsk->nbhts", query, key), corrections)
    return read.transpose(1, 0, 3, 2, 4).reshape(batch, -1, *inputs.value.shape[2:])[:, :tokens], memory


def _in_blocks(term: jax.Array, mask: jax.Array) -> jax.Array:
    """From `[b, tokens, h, ...]` to `[n, b, h, t, ...]`. Padding becomes zeros, which neither decay nor correct."""
    batch, tokens, *rest = term.shape
    size = min(tokens, BLOCK)
    term = jnp.where(mask.reshape(batch, tokens, *[1] * len(rest)), term, 0)
    term = jnp.pad(term, [(0, 0), (0, -tokens % size), *[(0, 0)] * len(rest)])
    return jnp.moveaxis(term.reshape(batch, -1, size, *rest), (1, 2), (0, 3))


def _unit_lower_inverse(matrices: jax.Array, precision: str) -> jax.Array:
    """The inverse of the identity plus the part of `matrices` below the diagonal.

    The inverse of `[[A, 0], [C, B]]` has `-B' C A'` in its corner, so each round doubles the diagonal blocks' size.
    """
    matmul = functools.partial(jnp.matmul, precision=precision)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, matrices.shape, matrices.ndim - axis) for axis in (2, 1))

    def corners(level: int | jax.Array) -> jax.Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrices, 0)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - matmul(inverse, matmul(corners(level), inverse))

    pairs = (row == column).astype(matrices.dtype) - corners(0)
    return jax.lax.fori_loop(1, (matrices.shape[-1] - 1).bit_length(), double, pairs)
