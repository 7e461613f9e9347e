"""The heads of Mamba-2: a state space whose memory has one size whatever the context. Each keeps a matrix S:

    S = exp(-rate * step) * S + outer(B, step * x);  output = C @ S + skip * x

Axes: h head, t and s tokens of a block, n column of B and C, p column of x.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.drafts import Drafts, for_each_entry
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.sequences import convolve, decays, from_row, in_blocks, slide

State = tuple[Any, Any]  # in float32, the convolution's window [taps - 1, channels] and the memory [h, n, p]


class MambaWeights(NamedTuple):
    convolution: jax.Array  # [channels, 1, taps]
    convolution_bias: jax.Array | None  # [channels]
    norm: jax.Array  # [width]
    log_rate: jax.Array  # float32 [heads], like the next two
    step_bias: jax.Array
    skip: jax.Array


@dataclasses.dataclass(frozen=True)
class MambaHeads:
    """Consecutive heads form `groups`, which share B, C and a norm."""

    count: int
    size: int
    groups: int
    state_size: int
    taps: int  # of the convolution
    epsilon: float

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def channels(self) -> int:
        """The convolved columns: x, B and C."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def state(self) -> State:
        """The shapes of one sequence's."""
        window = jax.ShapeDtypeStruct((self.taps - 1, self.channels), jnp.float32)
        return window, jax.ShapeDtypeStruct((self.count, self.state_size, self.size), jnp.float32)

    def scan(
        self,
        weights: MambaWeights,
        state: State,
        mask: jax.Array,
        projected: jax.Array,
        positions: jax.Array | None = None,
    ) -> tuple[jax.Array, State]:
        """From one sequence's gates, channels and time steps `[tokens, ...]` to the output projection's input.

        It starts anew wherever `positions` is 0.
        """
        (window, memory), tokens, dtype = state, len(mask), weights.norm.dtype
        gates, channels, step = jnp.split(projected, [self.width, self.width + self.channels], axis=-1)
        history, window = slide(window, channels, mask)
        convolved = convolve(history, weights.convolution, positions=positions)
        if weights.convolution_bias is not None:
            convolved += weights.convolution_bias[None]
        x, b_c = jnp.split(jax.nn.silu(convolved), [self.width], axis=-1)
        x, (b, c) = x.reshape(tokens, self.count, -1), jnp.split(b_c.reshape(tokens, -1, self.state_size), 2, axis=1)
        step = jax.nn.softplus(step + weights.step_bias[None])

        blocks = [
            in_blocks(term, mask) for term in (x * step[..., None], b, c, -jnp.exp(weights.log_rate)[None] * step)
        ]
        if positions is not None:
            blocks.append(in_blocks(positions[:, None], mask))
        memory, read = jax.lax.scan(functools.partial(_advance, precision_for(dtype)), memory, blocks)
        y = read.swapaxes(1, 2).reshape(-1, *x.shape[1:])[:tokens] + weights.skip[None, :, None] * x
        normed = norm.in_groups(y.reshape(gates.shape) * jax.nn.silu(gates), weights.norm, self.groups, self.epsilon)
        return normed.astype(dtype), (window, memory)


def reference(
    heads: MambaHeads,
    weights: MambaWeights,
    projected: jax.Array,
    states: State,
    rows: jax.Array,
    drafts: Drafts | None = None,
    pending: Any = None,
) -> tuple[jax.Array, State, Any]:
    def advance(states: State, row: jax.Array, own: jax.Array) -> tuple[jax.Array, State]:
        return from_row(functools.partial(heads.scan, weights), states, row, jnp.ones(1, bool), own)

    return for_each_entry(advance, rows, drafts, states, pending, projected[:, 0])


def supports(runtime: Runtime, heads: MambaHeads) -> bool:
    return runtime.gpu and heads.size % 4 == 0 and heads.size <= 256 and 2 <= heads.taps <= 4


def mamba_step(
    heads: MambaHeads,
    weights: MambaWeights,
    projected: jax.Array,
    states: State,
    rows: jax.Array,
    runtime: Runtime,
    drafts: Drafts | None = None,
    pending: Any = None,
) -> tuple[jax.Array, State, Any]:
    """`heads.scan` on a step's entries, `[batch, 1, ...]`; see `delta_step`. `pending` is as wide as `projected`."""
    if not supports(runtime, heads):
        report_fallback(runtime, f"Mamba with heads of {heads.size} and {heads.taps} taps")
        return reference(heads, weights, projected, states, rows, drafts, pending)
    output = jax.ShapeDtypeStruct((len(rows), 1, heads.width), weights.norm.dtype)
    scratch = jax.ShapeDtypeStruct((len(rows), heads.channels), jnp.float32)
    replayed = None if pending is None else scratch.update(shape=(len(rows), pending.shape[1], heads.channels))
    found = runtime.call(
        "mamba_step",
        inputs={"projected": projected[:, 0]},
        early={"rows": rows, "drafts": drafts and drafts.table},
        weights=weights._asdict(),
        state={"window": states[0], "memory": states[1], "pending": pending},
        results={"output": output, "scratch": scratch, "replayed": replayed},
        groups=heads.groups,
        epsilon=float(heads.epsilon),
    )
    return found["output"], (found["window"], found["memory"]), found.get("pending")


def _advance(precision: str, memory: jax.Array, block: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the memory after a block of tokens, and what each of them reads."""
    einsum, (x, b, c, log_decay, *positions) = functools.partial(jnp.einsum, precision=precision), block
    b, c = (jnp.repeat(term, len(x) // len(b), axis=0) for term in (b, c))
    since_start, until_end, between = decays(log_decay, *positions)
    read = einsum("htn,hnp->htp", c * since_start, memory)
    read += einsum("hts,hsp->htp", between * einsum("htn,hsn->hts", c, b), x)
    return memory * since_start[:, -1:] + einsum("htn,htp->hnp", b * until_end, x), read
