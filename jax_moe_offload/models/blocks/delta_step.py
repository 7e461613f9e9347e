"""The gated delta rule for one token of each sequence."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload import native
from jax_moe_offload.models.blocks.delta_heads import DeltaHeads, DeltaState
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree

KERNEL_SIZES = 128, 128, 4, 2  # of keys, of values, taps, and value heads to a key head


def delta_step(
    heads: DeltaHeads, weights: Tree, projected: jax.Array, state: DeltaState, current: Pass
) -> tuple[jax.Array, DeltaState]:
    """From float32 `[batch, 1, sum(heads.widths)]` to the output projection's input, and the new state.

    A sequence whose mask is false keeps its state, and its output means nothing.
    """
    sizes = heads.key_size, heads.value_size, heads.taps, heads.value_heads // heads.key_heads
    if native.is_gpu(current.pool.device) and sizes == KERNEL_SIZES:
        return in_one_kernel(heads, weights, projected, state, current)
    return in_xla(heads, weights, projected, state, current)


def in_one_kernel(
    heads: DeltaHeads, weights: Tree, projected: jax.Array, state: DeltaState, current: Pass
) -> tuple[jax.Array, DeltaState]:
    batch = len(projected)
    mask = jnp.ones((batch, 1), bool) if current.mask is None else current.mask
    output = jax.ShapeDtypeStruct((batch, 1, heads.value_heads * heads.value_size), weights["norm"].dtype)
    call = jax.ffi.ffi_call("jmo_delta_step", (*state, output), input_output_aliases={6: 0, 7: 1})
    vectors = (weights[name] for name in ("convolution", "norm", "log_rate", "step_bias"))
    window, memory, mixed = call(projected, *vectors, mask, *state, epsilon=np.float32(heads.epsilon))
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
