"""Embeddings of a token's latest n-grams: their rows in a table on the host, and their way into the streams."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint.ngram_table import NgramTable
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import DECODE_ROWS, like
from jax_moe_offload.ops.drafts import Drafts, for_each_entry
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.sequences import convolve, from_row, slide

_LEAST_SCORE = 1e-6  # whose root is taken


def ngram_rows(table: NgramTable, ngrams: jax.Array, dtype: np.dtype, runtime: Runtime) -> jax.Array:
    """From ids `[..., order]` to `[..., width]`. Only a decode step's runtime lists the table; others call Python."""
    rows = jax.ShapeDtypeStruct((*ngrams.shape[:-1], table.width), dtype)
    if id(table) not in runtime.listed or math.prod(ngrams.shape[:-1]) > DECODE_ROWS:
        return jax.pure_callback(table, like(rows, jnp.float32), ngrams, vmap_method="expand_dims").astype(dtype)
    index = runtime.listed[id(table)]
    return runtime.call("ngram_rows", inputs={"ngrams": ngrams}, results={"rows": rows}, table=index)["rows"]


class GateWeights(NamedTuple):
    norm_key: jax.Array  # [streams * hidden], like the next two
    norm_query: jax.Array
    norm_conv: jax.Array
    convolution: jax.Array  # [streams * hidden, 1, taps]


@dataclasses.dataclass(frozen=True)
class NgramGate:
    """How an n-gram's embedding is added to the streams.

    Each stream gates the embedding's value by how well the stream matches a key of its own. It adds that gated value,
    and a causal convolution of it.
    """

    streams: int
    hidden: int
    taps: int
    dilation: int  # tokens from one tap to the next
    epsilon: float

    @property
    def window(self) -> jax.ShapeDtypeStruct:
        """One sequence's state."""
        return jax.ShapeDtypeStruct(((self.taps - 1) * self.dilation, self.streams * self.hidden), np.float32)

    @property
    def pending_columns(self) -> int:
        """The reference keeps a draft's streams, their keys and the value."""
        return (2 * self.streams + 1) * self.hidden

    def scan(
        self, weights: GateWeights, window: jax.Array, mask: jax.Array, x: jax.Array, projected: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """From one sequence's streams, and their keys followed by the value, to the new streams and window."""
        normed = functools.partial(norm.in_groups, groups=self.streams, epsilon=self.epsilon, offset=1)
        keys, value = jnp.split(projected, [x.shape[1]], axis=1)
        products = (normed(keys, weights.norm_key) * normed(x, weights.norm_query)).reshape(len(x), self.streams, -1)
        scores = products.sum(axis=-1, keepdims=True) * self.hidden**-0.5
        gates = jax.nn.sigmoid(jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), _LEAST_SCORE)))
        gated = (gates * value[:, None]).reshape(x.shape)
        history, window = slide(window, normed(gated, weights.norm_conv), mask)
        return x + gated + jax.nn.silu(convolve(history, weights.convolution, self.dilation)), window


def reference(
    gate: NgramGate,
    weights: GateWeights,
    x: Residual,
    projected: jax.Array,
    windows: jax.Array,
    rows: jax.Array,
    drafts: Drafts | None = None,
    pending: Any = None,
) -> tuple[jax.Array, jax.Array, Any]:
    def advance(windows: jax.Array, row: jax.Array, own: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = jnp.split(own, [x.x.shape[-1]], axis=1)
        return from_row(functools.partial(gate.scan, weights), windows, row, jnp.ones(1, bool), *inputs)

    return for_each_entry(
        advance, rows, drafts, windows, pending, jnp.concatenate([x.total(), projected], axis=2)[:, 0]
    )


def supports(runtime: Runtime, gate: NgramGate) -> bool:
    return runtime.gpu and gate.hidden % 8 == 0


def ngram_step(
    gate: NgramGate,
    weights: GateWeights,
    x: Residual,
    projected: jax.Array,
    windows: jax.Array,
    rows: jax.Array,
    runtime: Runtime,
    drafts: Drafts | None = None,
    pending: Any = None,
) -> tuple[jax.Array, jax.Array, Any]:
    """`gate.scan` on a step's entries, `[batch, 1, ...]`. See `delta_step`."""
    if not supports(runtime, gate):
        report_fallback(runtime, f"n-grams on streams of {gate.hidden} columns")
        return reference(gate, weights, x, projected, windows, rows, drafts, pending)
    found = runtime.call(
        "ngram_step",
        inputs={**x.as_streams(weights.convolution.dtype), "projected": projected},
        early={"rows": rows, "drafts": drafts and drafts.table},
        weights=weights._asdict(),
        state={"window": windows, "pending": pending},
        results={"total": like(x.x)},
        streams=gate.streams,
        dilation=gate.dilation,
        epsilon=float(gate.epsilon),
    )
    return found["total"], found["window"], found.get("pending")
