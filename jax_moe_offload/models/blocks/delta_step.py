"""The gated delta rule for one token of each sequence."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload import native
from jax_moe_offload.layers.addressed import call_kernel
from jax_moe_offload.models.blocks.delta_heads import DeltaHeads, DeltaState
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree


def delta_step(
    heads: DeltaHeads, weights: Tree, projected: jax.Array, state: DeltaState, current: Pass
) -> tuple[jax.Array, DeltaState]:
    """From float32 `[batch, 1, sum(heads.widths)]` to the output projection's input, and the new state.

    A sequence whose mask is false keeps its state, and its output means nothing.
    """
    if native.is_gpu(current.pool.device) and heads.fit_kernel:
        return in_one_kernel(heads, weights, projected, state, current)
    return in_xla(heads, weights, projected, state, current)


def in_one_kernel(
    heads: DeltaHeads, weights: Tree, projected: jax.Array, state: DeltaState, current: Pass
) -> tuple[jax.Array, DeltaState]:
    batch = len(projected)
    mask = jnp.ones((batch, 1), bool) if current.mask is None else current.mask
    output = jax.ShapeDtypeStruct((batch, 1, heads.value_heads * heads.value_size), weights["norm"].dtype)
    operands, epsilon = (projected, mask, *state), np.float32(heads.epsilon)
    vectors = [weights[name] for name in ("convolution", "norm", "log_rate", "step_bias")]
    window, memory, mixed = call_kernel(
        "jmo_delta_step", (*state, output), current.pool, operands, vectors, {2: 0, 3: 1}, epsilon=epsilon
    )
    return mixed, DeltaState(window, memory)


def in_xla(
    heads: DeltaHeads, weights: Tree, projected: jax.Array, state: DeltaState, current: Pass
) -> tuple[jax.Array, DeltaState]:
    history = jnp.concatenate([state.window, projected[..., : heads.channels]], axis=1)
    query, key, value, strength, log_decay = (term[:, 0] for term in heads.inputs(weights, history, projected))

    # Both sums read the old memory, so that they share a kernel and the update can be made in place.
    decayed = state.memory * jnp.exp(log_decay)[..., None, None]
    recalled, read = ((decayed * vector[..., None]).sum(axis=-2) for vector in (key, query))
    correction = (value - recalled) * strength[..., None]
    read += (query * key).sum(axis=-1, keepdims=True) * correction
    window, memory = history[:, 1:], decayed + key[..., None] * correction[..., None, :]

    if current.mask is not None:
        window = jnp.where(current.mask[:, :, None], window, state.window)
        memory = jnp.where(current.mask[:, :, None, None], memory, state.memory)
    return heads.output(weights, read[:, None], projected), DeltaState(window, memory)
