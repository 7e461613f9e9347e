"""Drafts of speculative decoding. Each is one more entry of a step's batch, with its sequence's row and next position.

A draft may be rejected. State that is indexed by position is then simply written again. State that is updated in place
commits late: a step stores it after a sequence's first entry, and keeps the drafts' inputs as `pending`. The next step
begins by replaying those that were accepted. ffi/cuda/drafts.h is the other side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.ops.arrays import DECODE_ROWS

MOST_DRAFTS = 7  # of one sequence in one step


class Drafts(NamedTuple):
    """Which entries of a step are drafts."""

    table: jax.Array  # int32 [batch, 3]: the offsets, how many drafts follow a first entry, and the accepted

    @staticmethod
    def of(offsets: jax.Array, accepted: jax.Array) -> "Drafts":
        """Both are int32 `[batch]`, and zero for padding."""
        entries = jnp.arange(len(offsets))
        following = ((entries - offsets)[None] == entries[:, None]).sum(axis=1, dtype=jnp.int32) - (offsets == 0)
        return Drafts(jnp.stack([offsets, following, accepted], axis=1))

    @property
    def offsets(self) -> jax.Array:
        """How many entries of the same sequence come before each."""
        return self.table[:, 0]

    @property
    def accepted(self) -> jax.Array:
        """How many drafts of its sequence's last step were accepted."""
        return self.table[:, 2]


def pending_shape(rows: int, drafts: int, columns: int, dtype: Any = np.float32) -> jax.ShapeDtypeStruct | None:
    return jax.ShapeDtypeStruct((rows, drafts, columns), dtype) if drafts else None


def for_each_entry(
    advance: Callable[..., Any], rows: jax.Array, drafts: Drafts | None, states: Any, pending: Any, x: jax.Array
) -> tuple[jax.Array, Any, Any]:
    """Runs `advance(states, row, own) -> (output, states)` on each entry of x `[batch, columns]`, as `[1, columns]`.

    It returns the outputs, with zeros for a row of -1, the states and `pending`, which may be wider than x. One loop
    serves replays, first entries and drafts in every size of batch, so all get the same arithmetic.
    """
    batch, columns = x.shape
    table = jnp.zeros((batch, 3), jnp.int32) if drafts is None else drafts.table
    padded = (jnp.pad(array, ((0, DECODE_ROWS - batch), (0, 0))) for array in (rows[:, None] + 1, table, x))
    numbers, table, x = jax.lax.optimization_barrier(tuple(padded))
    rows, (offsets, following, accepted) = numbers[:, 0] - 1, table.T
    real, one = jnp.argsort(rows < 0), jax.eval_shape(advance, states, 0, x[:1])[0]

    def run_entry(turn: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        (outputs, states, pending, saved), entry = carry, real[turn]
        row, offset = rows[entry], offsets[entry]
        replays = jnp.where(offset == 0, accepted[entry], 0)

        def input_at(index: jax.Array | int) -> jax.Array:
            own = x[entry] if pending is None else jnp.where(index < replays, pending[row, index, :columns], x[entry])
            return own[None]

        # The input comes through the loop's state, so that XLA fuses nothing of its origin into the arithmetic.
        def run_token(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            return *advance(carry[1], row, carry[2]), input_at(index + 1)

        if saved is not None:
            saved = _update_if(offset == 1, saved, lambda _: jax.tree.map(lambda array: array[row], states))
        output, states, _ = jax.lax.fori_loop(0, replays + 1, run_token, (outputs[0], states, input_at(0)))
        if saved is not None:
            is_last_draft = (offset > 0) & (offset == following[entry - offset])
            states = _update_if(is_last_draft, states, lambda own: jax.tree.map(_with_row(row), own, saved))
            pending = pending.at[row, jnp.where(offset, offset - 1, DECODE_ROWS), :columns].set(x[entry], mode="drop")
        return outputs.at[entry].set(output), states, pending, saved

    has_drafts = batch > 1 and pending is not None
    saved = jax.tree.map(lambda array: jnp.zeros(array.shape[1:], array.dtype), states) if has_drafts else None
    carry = jnp.zeros((DECODE_ROWS, *one.shape), one.dtype), states, pending, saved
    outputs, states, pending, _ = jax.lax.fori_loop(0, (rows >= 0).sum(), run_entry, carry)
    return outputs[:batch], states, pending


def _with_row(row: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return lambda array, value: array.at[row].set(value)


def _update_if(condition: jax.Array, arrays: Any, update: Callable[[Any], Any]) -> Any:
    """A loop of one turn or none works in place, where a conditional would copy the arrays."""
    return jax.lax.fori_loop(0, condition.astype(jnp.int32), lambda _, own: update(own), arrays)
