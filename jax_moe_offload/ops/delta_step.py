"""The gated delta rule for a decode step."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.delta_heads import DeltaHeads, DeltaState, DeltaWeights
from jax_moe_offload.ops.drafts import Drafts, for_each_entry
from jax_moe_offload.ops.fallback import report_fallback


def pending_columns(heads: DeltaHeads) -> int:
    """The room for one draft in `pending`.

    The kernel keeps each head's inputs, correction and decay there. The reference keeps the draft's row of `projected`.
    """
    return heads.window_columns + heads.value_heads * (heads.value_size + 4 + heads.by_column * heads.key_size)


def reference(
    heads: DeltaHeads,
    weights: DeltaWeights,
    projected: jax.Array,
    states: DeltaState,
    rows: jax.Array,
    drafts: Drafts | None = None,
    pending: Any = None,
) -> tuple[jax.Array, DeltaState, Any]:
    def advance(states: DeltaState, row: jax.Array, own: jax.Array) -> tuple[jax.Array, DeltaState]:
        history = jnp.concatenate([heads.from_window(states.window[row]), own[:, : heads.channels]])
        query, key, value, beta, log_decay = (term[0] for term in heads.inputs(weights, history, own).for_value_heads())
        # Both sums read the old memory, so that they share a kernel and the update can be made in place.
        decayed = states.memory[row] * jnp.exp(log_decay).reshape(heads.value_heads, -1, 1)
        recalled, read = ((decayed * vector[..., None]).sum(axis=-2) for vector in (key, query))
        correction = (value - recalled) * beta[:, None]
        read += (query * key).sum(axis=-1, keepdims=True) * correction
        memory = decayed + key[..., None] * correction[:, None, :]
        states = DeltaState(states.window.at[row].set(heads.to_window(history[1:])), states.memory.at[row].set(memory))
        return heads.output(weights, read[None], own)[0], states

    return for_each_entry(advance, rows, drafts, states, pending, projected)


def supports(runtime: Runtime, heads: DeltaHeads) -> bool:
    """The kernels apply `lower_bound` only with a decay for each column, and then take no shared keys."""
    has_decay = heads.key_heads == heads.value_heads if heads.by_column else not heads.lower_bound
    return runtime.gpu and has_decay and heads.key_size == heads.value_size == 128 and 2 <= heads.taps <= 4


def delta_step(
    heads: DeltaHeads,
    weights: DeltaWeights,
    projected: jax.Array,
    states: DeltaState,
    rows: jax.Array,
    runtime: Runtime,
    drafts: Drafts | None = None,
    pending: Any = None,
    apart: tuple[jax.Array, ...] = (),
) -> tuple[jax.Array, DeltaState, Any]:
    """From float32 `[batch, sum(heads.widths)]` to the output projection's input, the new states and `pending`.

    `projected` may have further columns, which are skipped. For `apart`, see `DeltaHeads.joined`.
    `rows` `[batch]` gives each entry's row of `states`. One of -1 is padding: it changes no state, and gives zeros.
    """
    if not supports(runtime, heads):
        sizes = f"heads of {heads.key_size} by {heads.value_size}, {heads.taps} taps and this form of decay"
        report_fallback(runtime, f"a delta net with {sizes}")
        return reference(heads, weights, heads.joined(projected, *apart), states, rows, drafts, pending)
    output = jax.ShapeDtypeStruct((len(rows), heads.value_heads * heads.value_size), weights.norm.dtype)
    found = runtime.call(
        "delta_step",
        early={"rows": rows, "drafts": drafts and drafts.table},
        weights=weights._asdict(),
        state={**states._asdict(), "pending": pending},
        results={"output": output},
        **heads.for_kernels(projected, *apart),
    )
    return found["output"], DeltaState(found["window"], found["memory"]), found.get("pending")
