"""The gated delta rule for one token of each sequence."""

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.delta_heads import DeltaHeads, DeltaState, DeltaWeights
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.sequences import for_each_sequence


def reference(
    heads: DeltaHeads, weights: DeltaWeights, projected: jax.Array, states: DeltaState, rows: jax.Array
) -> tuple[jax.Array, DeltaState]:
    def advance(states: DeltaState, row: jax.Array, own: jax.Array) -> tuple[jax.Array, DeltaState]:
        history = jnp.concatenate([heads.from_window(states.window[row]), own[:, : heads.channels]])
        query, key, value, beta, log_decay = (term[0] for term in heads.inputs(weights, history, own).for_value_heads())
        # Both sums read the old memory, so that they share a kernel and the update can be made in place.
        decayed = states.memory[row] * jnp.exp(log_decay)[:, None, None]
        recalled, read = ((decayed * vector[..., None]).sum(axis=-2) for vector in (key, query))
        correction = (value - recalled) * beta[:, None]
        read += (query * key).sum(axis=-1, keepdims=True) * correction
        memory = decayed + key[..., None] * correction[:, None, :]
        states = DeltaState(states.window.at[row].set(heads.to_window(history[1:])), states.memory.at[row].set(memory))
        return heads.output(weights, read[None], own)[0], states

    return for_each_sequence(advance, rows, states, projected[:, None])


def supports(runtime: Runtime, heads: DeltaHeads) -> bool:
    return runtime.gpu and heads.key_size == heads.value_size == 128 and 2 <= heads.taps <= 4


def delta_step(
    heads: DeltaHeads,
    weights: DeltaWeights,
    projected: jax.Array,
    states: DeltaState,
    rows: jax.Array,
    runtime: Runtime,
) -> tuple[jax.Array, DeltaState]:
    """From float32 `[batch, sum(heads.widths)]` to the output projection's input, and the new states.

    `projected` may have further columns, which are skipped.
    `rows` `[batch]` gives each sequence's row of `states`. One of -1 is padding: it changes no state, and gives zeros.
    """
    if not supports(runtime, heads):
        sizes = f"heads of {heads.key_size} by {heads.value_size} and {heads.taps} taps"
        report_fallback(runtime, f"a delta net with {sizes}")
        return reference(heads, weights, projected[:, : sum(heads.widths)], states, rows)
    output = jax.ShapeDtypeStruct((len(rows), heads.value_heads * heads.value_size), weights.norm.dtype)
    found = runtime.call(
        "delta_step",
        inputs={"projected": projected},
        early={"rows": rows},
        weights=weights._asdict(),
        state=states._asdict(),
        results={"output": output},
        epsilon=float(heads.epsilon),
        key_heads=heads.key_heads,
        sigmoid_gate=heads.gate == "sigmoid",
    )
    return found["output"], DeltaState(found["window"], found["memory"])
