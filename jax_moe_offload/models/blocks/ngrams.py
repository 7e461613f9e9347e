"""Embeddings of a token's latest n-grams, from a table that stays on the host, gated into the residual streams."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.row_state import rows_of, with_row_state
from jax_moe_offload.models.weights import HostWeight, Tree, Weight
from jax_moe_offload.ops.drafts import pending_shape
from jax_moe_offload.ops.ngrams import GateWeights, NgramGate, ngram_rows, ngram_step
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.sequences import slide


@dataclasses.dataclass(frozen=True)
class Ngrams:
    """Each length from 2 to `order` has `heads` rows of the table, which together give `width` values."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    streams: int
    order: int
    heads: int
    width: int
    taps: int  # of the convolution, which are `order` tokens apart
    end_id: int  # In an n-gram, it replaces the tokens before the text's start or before its latest `end_id`.
    epsilon: float

    def weights(self) -> Tree:
        columns = self.streams * self.hidden
        norms = {
            part: Weight.named(f"{self.name}.{part}.weight", columns)
            for part in ("norm_key", "norm_query", "norm_conv")
        }
        return norms | {
            "table": HostWeight((), table=f"{self.name}.ple_embedding", sizes=(self.order, self.heads, self.width)),
            "inputs": self._in.weights(),
            "convolution": Weight.named(f"{self.name}.conv1d.weight", columns, 1, self.taps),
        }

    def cache(self, size: CacheSize) -> LayerCache:
        ids = pending_shape(size.rows, size.drafts, 1, np.int32)
        pending = ids and (ids, pending_shape(size.rows, size.drafts, self._gate.pending_columns))
        return LayerCache(rows=rows_of(self._state, size.rows), pending=pending)

    def scratch_bytes(self, tokens: int) -> int:
        return 4 * (tokens + self.taps * self.order) * (2 * self.width + 5 * self._in.width)

    def __call__(self, weights: Tree, x: Residual, cache: LayerCache, current: Pass) -> tuple[Residual, LayerCache]:
        """Returns the streams with its output added, and the new cache."""
        nothing: Any = None, None
        (recent, windows), (drafted, pending) = cache.rows or nothing, cache.pending or nothing
        gate, own, runtime = self._gate, GateWeights._make(map(weights.get, GateWeights._fields)), current.runtime
        if current.decode:
            ngrams, recent, drafted = self._ngrams_of_step(recent, drafted, current)
        else:
            ngrams, recent = with_row_state(self._latest_ids, self._state[0], recent, current, current.token_ids)
        embedded = ngram_rows(weights["table"], ngrams, own.convolution.dtype, runtime)
        projected = self._in(weights["inputs"], embedded, runtime)
        if current.decode:
            step = windows, current.rows, runtime, current.drafts, pending
            total, windows, pending = ngram_step(gate, own, x, projected, *step)
        else:
            scan = functools.partial(gate.scan, own)
            total, windows = with_row_state(scan, gate.window, windows, current, x.total(), projected)
        return Residual(total), LayerCache(None, cache.rows and (recent, windows), cache.pending and (drafted, pending))

    def _ngrams_of_step(self, recent: jax.Array, drafted: Any, current: Pass) -> tuple[jax.Array, jax.Array, Any]:
        """Integers are exact in any batch, so a step needs no loop over its entries, which would stop its graph."""
        rows, before = jnp.where(current.rows < 0, len(recent), current.rows), recent[current.rows]
        if (drafts := current.drafts) is not None:
            ids, offsets = current.token_ids - self.end_id, drafts.offsets[:, None]
            back, entries = jnp.arange(self.order - 1, 0, -1)[None], jnp.arange(len(rows))[:, None]
            history = jnp.concatenate([before, drafted[current.rows, :, 0]], axis=1)
            places = self.order - 1 + drafts.accepted[:, None] + offsets - back
            before = jnp.where(back <= offsets, ids[entries - back, 0], history[entries, places])
            drafted = drafted.at[jnp.where(drafts.offsets, rows, len(recent)), drafts.offsets - 1].set(ids, mode="drop")
            rows = jnp.where(drafts.offsets, len(recent), rows)
        ngrams, latest = jax.vmap(self._latest_ids)(before, current.mask, current.token_ids)
        return ngrams, recent.at[rows].set(latest, mode="drop"), drafted

    def _latest_ids(self, recent: jax.Array, mask: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`[tokens, order]`, each token's own first. The state counts from `end_id`, so that it starts as zeros."""
        history, recent = slide(recent, token_ids - self.end_id, mask)
        earlier = jnp.stack([history[self.order - 1 - back :][: len(mask)] for back in range(1, self.order)], axis=1)
        earlier = jnp.where(jnp.cumsum(earlier == 0, axis=1) > 0, 0, earlier) + self.end_id
        return jnp.concatenate([token_ids[:, None], earlier], axis=1), recent

    @property
    def _gate(self) -> NgramGate:
        return NgramGate(self.streams, self.hidden, self.taps, self.order, self.epsilon)

    @property
    def _state(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        return jax.ShapeDtypeStruct((self.order - 1,), np.int32), self._gate.window

    @property
    def _in(self) -> Projection:
        outputs = {f"{self.name}.key_proj": self.streams * self.hidden, f"{self.name}.value_proj": self.hidden}
        return Projection(self.width, outputs)
