"""Hyper-connections: several residual streams side by side.

A block reads a gated mean of the streams, and its output is added to each of them times a gate.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, like, on_tokens
from jax_moe_offload.ops.linear import Affine
from jax_moe_offload.ops.norm import Norm, Residual, in_groups
from jax_moe_offload.ops.tiled import Tiled, describe_bands, stored

_MOST_HIDDEN, _MOST_STREAMS, _MOST_STREAM_RANKS = 6144, 12, 2560  # that a block's threads and shared memory hold

# The block's input, and a function from the terms of its output to the new streams.
Opened = tuple[jax.Array, Callable[..., Residual]]


@dataclasses.dataclass(frozen=True)
class Streams:
    count: int
    hidden: int
    rank: int  # of the gates' bottleneck
    injects: bool  # The block's output joins the streams. Otherwise they are only read.


class MixingWeights(NamedTuple):
    norm: Norm  # of each stream apart
    down: Any  # an `Affine`, or a function like it: to the bottleneck, and then to each stream's gate if it injects
    up: Any


def reference(streams: Streams, weights: MixingWeights, x: Residual, runtime: Runtime) -> Opened:
    total, norm, count = x.total(), weights.norm, streams.count

    def gated_mean(normed: jax.Array, logits: jax.Array) -> jax.Array:
        return (normed * jax.nn.sigmoid(logits)).reshape(len(normed), count, -1).mean(axis=1)

    def inject(total: jax.Array, logits: jax.Array, *terms: jax.Array) -> jax.Array:
        return Residual(total, terms, gates=2 * jax.nn.sigmoid(logits / count)).total()

    normed = on_tokens(lambda rows: in_groups(rows, norm.scale, count, norm.epsilon, norm.offset), total)
    inner, logits, _ = jnp.split(
        weights.down(normed, runtime), [streams.rank, streams.rank + count * streams.injects], -1
    )
    inner = on_tokens(lambda rows: jax.nn.silu(rows / count), inner)
    mixed = on_tokens(gated_mean, normed, weights.up(inner, runtime)).astype(norm.scale.dtype)
    return mixed, lambda *terms: Residual(on_tokens(inject, total, logits, *terms))


def supports(runtime: Runtime, streams: Streams, weights: MixingWeights, tokens: int) -> bool:
    """For a prompt, cuBLAS is the quicker."""
    if not runtime.gpu or tokens > DECODE_ROWS or weights.norm.scale.dtype == jnp.float32:
        return False
    is_whole = streams.hidden % core.ROW_MULTIPLE == streams.rank % core.ROW_MULTIPLE == 0
    fits = streams.hidden <= _MOST_HIDDEN and streams.count <= _MOST_STREAMS
    fits &= streams.count * streams.rank <= _MOST_STREAM_RANKS
    return is_whole and fits and _is_bare_matrix(weights.down) and _is_bare_matrix(weights.up)


def hyper_connection(streams: Streams, weights: MixingWeights, x: Residual, runtime: Runtime) -> Opened:
    """x is `[..., count * hidden]`, and the block's input `[..., hidden]` in the model's dtype."""
    tokens, dtype = x.x.shape[:-1], weights.norm.scale.dtype
    if not supports(runtime, streams, weights, math.prod(tokens)):
        return reference(streams, weights, x, runtime)
    floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    found = runtime.call(
        "hyper_connection",
        inputs=x.as_streams(dtype),
        weights={"norm": weights.norm.scale, "down": stored(weights.down.matrix), "up": stored(weights.up.matrix)},
        results={
            "total": like(x.x),
            "mixed": jax.ShapeDtypeStruct((*tokens, streams.hidden), dtype),
            "gates": floats((*tokens, streams.count)) if streams.injects else None,
            "normed": like(x.x),
            "partial": floats((*tokens, streams.count, streams.rank + streams.count)),
        },
        norm=weights.norm.numbers(),
        down_bands=describe_bands(weights.down.matrix),
        up_bands=describe_bands(weights.up.matrix),
        streams=streams.count,
        rank=streams.rank,
    )
    return found["mixed"], lambda *terms: Residual(found["total"], terms, gates=found["gates"])


def _is_bare_matrix(projection: Any) -> bool:
    if not isinstance(projection, Affine) or projection.bias is not None or projection.adapter is not None:
        return False
    return not isinstance(projection.matrix, Tiled) or projection.matrix.input_order is None
