"""Tools for plain JAX that goes along one sequence at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.pages import PageTable

BLOCK = 64  # tokens that a recurrence takes as one set of matrix products
STRETCH = 2048  # tokens, over all the sequences, for which its backward pass holds temporaries


class Ring(NamedTuple):
    """Row state that is indexed by position, so that a rejected draft's is simply written again."""

    values: Any  # [rows, capacity, ...]: position `p` is at `p % capacity`


def for_each_sequence(step: Callable[..., Any], rows: jax.Array, carry: Any, *inputs: Any) -> tuple[jax.Array, Any]:
    """For decode: `step(carry, row, *own inputs)` gives an output and the new carry. A row of -1 gives zeros.

    There is one loop for every size of batch, over its real sequences, so each gets the same arithmetic in any batch.
    """

    def pad(array: jax.Array, value: int = 0) -> jax.Array:
        return jnp.pad(array, [(0, DECODE_ROWS - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=value)

    def step_at(carry: Any, index: Any) -> tuple[jax.Array, Any]:
        return step(carry, *jax.tree.map(lambda array: array[index], padded))

    def advance(turn: jax.Array, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        output, carry = step_at(state[1], real[turn])
        return state[0].at[real[turn]].set(output), carry

    padded = jax.lax.optimization_barrier((pad(rows, -1), *jax.tree.map(pad, inputs)))
    real, one = jnp.argsort(padded[0] < 0), jax.eval_shape(step_at, carry, 0)[0]
    outputs = jnp.zeros((DECODE_ROWS, *one.shape), one.dtype)
    outputs, carry = jax.lax.fori_loop(0, (padded[0] >= 0).sum(), advance, (outputs, carry))
    return outputs[: len(rows)], carry


def by_sequence(function: Callable[..., jax.Array], where: PageTable, *by_token: Any) -> jax.Array:
    """Calls `function(table, length, *own)` for each real segment of a chunk, or each real sequence of a step."""
    counts = where.counts()
    arrays = where.table, jnp.where(counts > 0, where.positions[:, 0] + counts, 0), *by_token
    if where.positions.shape[1] > 1:
        jitted = jax.jit(function)

        def unless_empty(own: tuple[jax.Array, ...]) -> jax.Array:
            return jax.lax.cond(own[1] > 0, jitted, lambda *own: jnp.zeros_like(jitted(*own)), *own)

        return jax.lax.map(unless_empty, arrays)
    return for_each_sequence(lambda _, row, *own: (function(*own), None), counts - 1, None, *arrays)[0]


def from_row(scan: Callable[..., Any], states: Any, row: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, Any]:
    """Runs `scan(state, *inputs) -> (output, state)` on one row of `states`."""
    # Apart from the update, or XLA would copy every row to keep the one that it reads.
    output, state = scan(jax.lax.optimization_barrier(jax.tree.map(lambda array: array[row], states)), *inputs)
    return output, jax.tree.map(lambda array, new: array.at[row].set(new), states, state)


def along_segments(scan: Callable[..., Any], states: Any, continues: jax.Array, *inputs: Any) -> tuple[jax.Array, Any]:
    """Runs `scan(state, *inputs) -> (output, state)` on a chunk's segments in turn. Returns the state after each."""

    def advance(last: Any, segment: Any) -> tuple[Any, Any]:
        own, follows, *rest = segment
        output, state = scan(jax.tree.map(lambda *both: jnp.where(follows, *both), last, own), *rest)
        return state, (output, state)

    return jax.lax.scan(advance, jax.tree.map(lambda array: array[0], states), (states, continues, *inputs))[1]


def stretch_tokens(batch: int, tokens: int) -> int:
    """The tokens of each sequence in one stretch of `from_start`: whole blocks, in stretches of about equal length."""
    stretches = -(-tokens // max(STRETCH // batch, BLOCK))
    return -(-tokens // (stretches * BLOCK)) * BLOCK


def from_start(scan: Callable[..., Any], shapes: Any, mask: jax.Array, *inputs: jax.Array) -> jax.Array:
    """Runs `scan(state, mask, *inputs) -> (output, state)` on whole sequences `[batch, tokens, ...]`, from zeros.

    Long ones go a stretch at a time. `grad` keeps only the state between stretches, and computes each of them again.
    """
    tokens, size = mask.shape[1], stretch_tokens(*mask.shape)

    def cut(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -tokens % size), *[(0, 0)] * (array.ndim - 1)])
        return padded.reshape(-1, size, *array.shape[1:])

    def run(*own: jax.Array) -> jax.Array:
        state = jax.tree.map(lambda leaf: jnp.zeros_like(own[1], leaf.dtype, leaf.shape), shapes)
        if size >= tokens:
            return scan(state, *own)[0]
        advance = jax.checkpoint(lambda state, stretch: scan(state, *stretch)[::-1], prevent_cse=False)
        outputs = jax.lax.scan(advance, state, tuple(map(cut, own)))[1]
        return outputs.reshape(-1, *outputs.shape[2:])[:tokens]

    return jax.vmap(run)(mask, *inputs)


def slide(window: jax.Array, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the window of earlier inputs followed by x `[tokens, ...]`, and the window after its real tokens."""
    history = jnp.concatenate([window, x])
    return history, jax.lax.dynamic_slice_in_dim(history, mask.sum(dtype=jnp.int32), len(window))


def convolve(history: jax.Array, kernel: jax.Array, dilation: int = 1, positions: jax.Array | None = None) -> jax.Array:
    """Causally, each channel by its own taps `[channels, 1, taps]`. `history` is from `slide`.

    With each token's position in its document, no tap reaches into an earlier one.
    """
    taps = kernel.astype(jnp.float32).transpose(2, 1, 0)
    reach = (len(taps) - 1) * dilation

    def term(index: int) -> jax.Array:
        product = history[index * dilation :][: len(history) - reach] * taps[index]
        return product if positions is None else jnp.where(positions[:, None] >= reach - index * dilation, product, 0)

    first, *others = map(term, range(len(taps)))
    return sum(others, first)


def in_blocks(term: jax.Array, mask: jax.Array) -> jax.Array:
    """From `[tokens, heads, ...]` to `[blocks, heads, BLOCK, ...]`. Padding becomes zeros, which change no state."""
    tokens, *rest = term.shape
    size = min(tokens, BLOCK)
    term = jnp.where(mask.reshape(tokens, *[1] * len(rest)), term, 0)
    term = jnp.pad(term, [(0, -tokens % size), *[(0, 0)] * len(rest)])
    return term.reshape(-1, size, *rest).swapaxes(1, 2)


def decays(log_decay: jax.Array, positions: jax.Array | None = None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The decays in a block `[..., t]`: since its start and until its end, `[..., t, 1]`, and between its tokens.

    `positions`, of the same rank, are the tokens' positions in their documents. With them, all decays from one document
    to the next are zero.
    """
    elapsed = jnp.cumsum(log_decay, axis=-1)
    between = jnp.tril(jnp.exp(jnp.tril(elapsed[..., :, None] - elapsed[..., None, :])))
    since_start, until_end = jnp.exp(elapsed)[..., None], jnp.exp(elapsed[..., -1:] - elapsed)[..., None]
    if positions is None:
        return since_start, until_end, between
    index = jax.lax.broadcasted_iota(jnp.int32, positions.shape, positions.ndim - 1)
    start = index - positions  # of each token's document; negative if that was in an earlier block
    return (
        jnp.where((start < 0)[..., None], since_start, 0),
        jnp.where((index >= start[..., -1:])[..., None], until_end, 0),
        jnp.where(index[..., None, :] >= start[..., :, None], between, 0),
    )
