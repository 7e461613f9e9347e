"""Manifold-constrained hyper-connections (mHC): several residual streams that mix with each other.

A block reads a gated sum of the streams, and its output is added to each of them times a gate. The gates and the mixing
matrix are linear in the normed streams. Sinkhorn's iteration makes that matrix's rows and columns sum to one, so the
streams neither grow nor fade from layer to layer.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import like, on_tokens
from jax_moe_offload.ops.hyper_connection import Opened
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.norm import Norm, Residual, add_norm

_GPU_STREAMS, _GPU_SPAN, _MOST_GPU_HIDDEN, _GPU_SUMS = 4, 256, 8192, 32  # see ffi/cuda/sinkhorn.cu


@dataclasses.dataclass(frozen=True)
class Mixing:
    streams: int
    hidden: int
    floor: float  # added to the gates that read, and to every sum that Sinkhorn's iteration divides by
    rounds: int  # of that iteration. With none, the streams are only read.

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the logits: for the gates that read, for those that write, and for the mixing matrix."""
        return (self.streams, self.streams, self.streams**2) if self.rounds else (self.streams,)


class GateWeights(NamedTuple):
    """All are float32."""

    matrix: Any  # [sum(widths), streams * hidden]
    bias: Any  # [sum(widths)]
    scales: Any  # [len(widths)]: each multiplies its logits before the bias


def reference(mixing: Mixing, weights: GateWeights | None, norm: Norm, x: Residual, runtime: Runtime) -> Opened:
    total, count, floor = x.total(), mixing.streams, mixing.floor

    def gates_of(products: jax.Array, total: jax.Array) -> jax.Array:
        assert weights is not None
        gain = jax.lax.rsqrt(jnp.mean(total * total, axis=1, keepdims=True) + norm.epsilon)
        scales = jnp.concatenate([jnp.full(n, weights.scales[at]) for at, n in enumerate(mixing.widths)])
        logits = products * gain * scales[None] + weights.bias[None]
        reading, writing, matrix = logits[:, :count], logits[:, count : 2 * count], logits[:, 2 * count :]
        if mixing.rounds:
            matrix = _sinkhorn(mixing, matrix.reshape(-1, count, count)).reshape(matrix.shape)
        return jnp.concatenate([jax.nn.sigmoid(reading) + floor, 2 * jax.nn.sigmoid(writing), matrix], axis=1)

    def read(total: jax.Array, gates: jax.Array) -> jax.Array:
        return (total.reshape(len(total), count, -1) * gates[:, :count, None]).sum(axis=1)

    def write(total: jax.Array, gates: jax.Array, *terms: jax.Array) -> jax.Array:
        matrix = gates[:, 2 * count :].reshape(-1, count, count)
        return Residual(total, terms, gates=gates[:, count : 2 * count], mixing=matrix).total()

    if weights is None:
        gates = jnp.full((*total.shape[:-1], count), 1 / count, jnp.float32)
    else:
        gates = on_tokens(gates_of, linear(total, weights.matrix, runtime), total)
    normed = add_norm(Residual(on_tokens(read, total, gates)), norm, norm.scale.dtype, runtime)[1]
    return normed, lambda *terms: Residual(on_tokens(write, total, gates, *terms))


def supports(runtime: Runtime, mixing: Mixing, norm: Norm) -> bool:
    fits = mixing.streams == _GPU_STREAMS and mixing.hidden % _GPU_SPAN == 0 and mixing.hidden <= _MOST_GPU_HIDDEN
    return runtime.gpu and fits and norm.scale.dtype != jnp.float32


def mix_streams(mixing: Mixing, weights: GateWeights | None, norm: Norm, x: Residual, runtime: Runtime) -> Opened:
    """x is `[..., streams * hidden]`. The block's input is the `norm` of what it reads: without weights, their mean."""
    if not supports(runtime, mixing, norm):
        return reference(mixing, weights, norm, x, runtime)
    tokens, count, dtype = x.x.shape[:-1], mixing.streams, norm.scale.dtype
    floats, inputs = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32), x.as_streams(dtype)
    found = runtime.call(
        "mix_streams",
        inputs={**inputs, "term_mixing": x.mixing},
        weights={"norm": norm.scale, **(weights or GateWeights(None, None, None))._asdict()},
        results={
            "total": None if x.gates is None else like(x.x),
            "normed": jax.ShapeDtypeStruct((*tokens, mixing.hidden), dtype),
            "gates": floats((*tokens, count)) if mixing.rounds else None,
            "mixing": floats((*tokens, count, count)) if mixing.rounds else None,
            "partial": floats((math.prod(tokens), count * mixing.hidden // _GPU_SPAN, _GPU_SUMS)),
        },
        norm=norm.numbers(),
        streams=count,
        floor=float(mixing.floor),
        rounds=mixing.rounds,
    )
    total = inputs["x"] if x.gates is None else found["total"]
    return found["normed"], lambda *terms: Residual(total, terms, gates=found["gates"], mixing=found["mixing"])


def _sinkhorn(mixing: Mixing, logits: jax.Array) -> jax.Array:
    """For `[tokens, from, to]`. A softmax stands for the first division of the rows."""

    def divided(matrix: jax.Array, axis: int) -> jax.Array:
        return matrix / (matrix.sum(axis=axis, keepdims=True) + mixing.floor)

    first = divided(jax.nn.softmax(logits) + mixing.floor, 1)
    return jax.lax.fori_loop(1, mixing.rounds, lambda _, matrix: divided(divided(matrix, 2), 1), first)
