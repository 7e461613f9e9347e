"""The entries of a decode step, on the device: each sequence's latest token, followed by its drafts.

The noise of a draw is keyed by the seed and the position. So an entry's sample is the token that a step of its own
would have given, and a draft is accepted if it equals the sample before it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.engine.sampler import NO_TOKEN
from jax_moe_offload.engine.state import Cursor
from jax_moe_offload.ops.drafts import Drafts

# In a result, in the place of a token: the entry was a draft that was not accepted, or it was not run.
REJECTED, ABSENT = -2, -3


class Entries(NamedTuple):
    """All are int32 `[size]`."""

    rows: jax.Array  # -1 for padding, for a row that has stopped, and for a draft that was not made
    offsets: jax.Array  # see `Drafts`
    tokens: jax.Array
    positions: jax.Array

    @staticmethod
    def of(cursors: Cursor, batch: jax.Array, size: int) -> "Entries":
        """The first `size` entries of `batch`; see `Lineup.batch`."""
        rows, offsets = batch[:size, 0], batch[:size, 1]
        own = jnp.maximum(rows, 0)
        tokens = cursors.token[own]
        if size > 1:
            tokens = jnp.where(offsets, cursors.drafts[own, offsets - 1], tokens)
        live = (rows >= 0) & cursors.live[own] & (tokens >= 0)
        offsets = jnp.where(live & (size > 1), offsets, 0)
        return Entries(jnp.where(live, rows, -1), offsets, jnp.maximum(tokens, 0), cursors.position[own] + offsets)

    @property
    def own(self) -> jax.Array:
        """`rows` with 0 for -1, so that they can serve as indices."""
        return jnp.maximum(self.rows, 0)

    def drafts(self, cursors: Cursor) -> Drafts:
        return Drafts.of(self.offsets, jnp.where(self.rows < 0, 0, cursors.accepted[self.own]))

    def counts(self, cursors: Cursor) -> jax.Array:
        """`[size, vocabulary]`: how often each entry's answer has had each token, if its drafts are right."""
        counts, size = cursors.counts[self.own], len(self.rows)
        if size == 1:
            return counts
        return counts.at[jnp.arange(size)[:, None], self.tokens[None]].add(self._drafts_up_to().astype(jnp.int32))

    def advance(self, cursors: Cursor, result: jax.Array, samples: jax.Array) -> tuple[Cursor, jax.Array]:
        """Moves each row on by its accepted drafts and one token more, which it also puts in `result` for the host."""
        goes_on = (samples != NO_TOKEN) & ~cursors.is_stop[self.own, samples]
        is_wrong = self.tokens != jnp.roll(jnp.where(goes_on, samples, NO_TOKEN), 1)
        kept = (self.rows >= 0) & ~(self._drafts_up_to() & is_wrong[None]).any(axis=1)
        is_last = kept & ~jnp.roll(kept & (self.offsets > 0), -1)
        counted, moved = (jnp.where(which, self.rows, len(cursors.live)) for which in (kept, is_last))
        cursors = cursors._replace(
            token=cursors.token.at[moved].set(samples, mode="drop"),
            position=cursors.position.at[moved].set(self.positions + 1, mode="drop"),
            live=cursors.live.at[moved].set(goes_on, mode="drop"),
            accepted=cursors.accepted.at[moved].set(self.offsets, mode="drop"),
            counts=cursors.counts.at[counted, samples].add(1, mode="drop"),
        )
        tokens = jnp.where(kept, samples, jnp.where(self.rows < 0, ABSENT, REJECTED))
        return cursors, result.at[: len(tokens), 0].set(tokens)

    def _drafts_up_to(self) -> jax.Array:
        """bool `[size, size]`: for each entry, the drafts of its sequence up to itself."""
        back = jnp.arange(len(self.rows))[:, None] - jnp.arange(len(self.rows))[None]
        return (back >= 0) & (back < self.offsets[:, None])
