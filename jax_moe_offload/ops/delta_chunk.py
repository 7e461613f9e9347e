"""The gated delta rule for a chunk of prompts.

The reference is the WY form. Within a block of tokens, each correction depends linearly on the earlier ones and on the
memory at the block's start. One triangular inverse resolves the first dependence for all blocks at once, so only the
memory goes block by block.

Axes: n block, h head, t and s tokens of a block, k key column, v value column.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.delta_heads import DeltaHeads, DeltaInputs, DeltaState, DeltaWeights
from jax_moe_offload.ops.delta_step import supports
from jax_moe_offload.ops.sequences import BLOCK, along_segments, decays, from_start, in_blocks, slide

_KERNEL_TERMS = 34  # for each token and head: `DeltaChunk::Terms` in ffi/cuda/chunk.h
_KERNEL_RUN = 16
_HEADS_AT_ONCE = 8  # for which the reference holds a block's decays from every token to every other, in every column


def reference_scratch_bytes(heads: DeltaHeads) -> int:
    """For one block."""
    rows = BLOCK * (5 * heads.key_size + 5 * heads.value_size + 4 * BLOCK)
    by_column = heads.by_column * 3 * min(heads.value_heads, _HEADS_AT_ONCE) * BLOCK * BLOCK * heads.key_size
    return 4 * (heads.value_heads * (rows + 2 * heads.key_size * heads.value_size) + by_column)


def reference(
    inputs: DeltaInputs, memory: jax.Array, mask: jax.Array, precision: str, positions: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the new memory, and what the queries read."""
    einsum = functools.partial(jnp.einsum, precision=precision)
    query, key, value, beta, log_decay = (in_blocks(term, mask) for term in inputs.for_value_heads())

    positions = None if positions is None else in_blocks(positions[:, None], mask)
    if log_decay.shape == key.shape:
        since_start, until_end, with_keys, with_queries = _by_column(query, key, log_decay, positions)
    else:
        since_start, until_end, between = decays(log_decay, positions)
        with_keys, with_queries = (between * einsum("nhtk,nhsk->nhts", own, key) for own in (key, query))
    solve = _unit_lower_inverse(beta[..., None] * with_keys, precision) * beta[..., None, :]
    targets = einsum("nhts,nhsv->nhtv", solve, value)
    probes = einsum("nhts,nhsk->nhtk", solve, key * since_start)

    def advance(memory: jax.Array, block: Any) -> tuple[jax.Array, Any]:
        target, probe, keys, decay = block
        correction = target - einsum("htk,hkv->htv", probe, memory)
        return memory * decay + einsum("htk,htv->hkv", keys, correction), (memory, correction)

    blocks = targets, probes, key * until_end, since_start[..., -1, :, None]
    memory, (starts, corrections) = jax.lax.scan(advance, memory, blocks)
    read = einsum("nhtk,nhkv->nhtv", query * since_start, starts)
    read += einsum("nhts,nhsv->nhtv", with_queries, corrections)
    return memory, read.swapaxes(1, 2).reshape(-1, *inputs.value.shape[1:])[: len(mask)]


def delta_chunk(
    heads: DeltaHeads,
    weights: DeltaWeights,
    projected: jax.Array,
    states: DeltaState,
    continues: jax.Array,
    mask: jax.Array,
    runtime: Runtime,
    apart: tuple[jax.Array, ...] = (),
) -> tuple[jax.Array, DeltaState]:
    """From float32 `[segments, tokens, ...]`, as in `delta_step`, to the output projection's input and each state."""
    if supports(runtime, heads):
        return _in_kernel(heads, weights, (projected, *apart), states, continues, mask, runtime)
    projected = heads.joined(projected, *apart)

    def scan(memory: jax.Array, own: DeltaInputs, mask: jax.Array) -> tuple[jax.Array, ...]:
        return reference(own, memory, mask, precision_for(weights.norm.dtype))[::-1]

    channels = projected[..., : heads.channels]
    latest = jnp.roll(channels[:, 1 - heads.taps :], 1, axis=0)  # A segment that another follows is full.
    windows = jnp.where(continues[:, None, None], latest, jax.vmap(heads.from_window)(states.window))
    histories, windows = jax.vmap(slide)(windows, channels, mask)
    inputs = jax.vmap(functools.partial(heads.inputs, weights))(histories, projected)
    read, memories = along_segments(scan, states.memory, continues, inputs, mask)
    output = jax.vmap(functools.partial(heads.output, weights))(read, projected)
    return output, DeltaState(jax.vmap(heads.to_window)(windows), memories)


def _in_kernel(
    heads: DeltaHeads,
    weights: DeltaWeights,
    projected: tuple[jax.Array, ...],
    states: DeltaState,
    continues: jax.Array,
    mask: jax.Array,
    runtime: Runtime,
) -> tuple[jax.Array, DeltaState]:
    decayed = mask.size // _KERNEL_RUN, heads.value_heads, _KERNEL_RUN + 1, heads.key_size
    found = runtime.call(
        "delta_chunk",
        early={"counts": mask.sum(axis=1, dtype=jnp.int32), "continues": continues.astype(jnp.int32)},
        weights=weights._asdict(),
        state=states._asdict(),
        results={
            "output": jax.ShapeDtypeStruct((*mask.shape, heads.value_heads * heads.value_size), weights.norm.dtype),
            "convolved": jax.ShapeDtypeStruct((mask.size, heads.channels), jnp.float32),
            "terms": jax.ShapeDtypeStruct((mask.size, heads.value_heads, _KERNEL_TERMS), jnp.float32),
            "decayed": jax.ShapeDtypeStruct(decayed, jnp.float32) if heads.by_column else None,
        },
        **heads.for_kernels(*projected),
    )
    return found["output"], DeltaState(found["window"], found["memory"])


def delta_sequences(
    heads: DeltaHeads, weights: DeltaWeights, projected: jax.Array, mask: jax.Array, positions: jax.Array | None = None
) -> jax.Array:
    """`delta_chunk` for whole sequences `[batch, tokens, ...]`, which start from no state and leave none.

    They start anew wherever `positions` is 0.
    """

    def scan(state: Any, mask: jax.Array, projected: jax.Array, positions: jax.Array | None = None) -> Any:
        history, window = slide(state[0], projected[:, : heads.channels], mask)
        inputs = heads.inputs(weights, history, projected, positions)
        memory, read = reference(inputs, state[1], mask, precision_for(weights.norm.dtype), positions)
        return heads.output(weights, read, projected), (window, memory)

    sizes = (heads.taps - 1, heads.channels), (heads.value_heads, heads.key_size, heads.value_size)
    shapes = tuple(jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes)
    return from_start(scan, shapes, mask, projected, *([] if positions is None else [positions]))


def _by_column(query: jax.Array, key: jax.Array, log_decay: jax.Array, positions: Any) -> Any:
    """The decays since a block's start and until its end, and how much keys and queries overlap earlier keys.

    Each column's decay between two tokens is one exponential. As a quotient of two it could overflow.
    """

    @jax.checkpoint
    def of_head(own: Any) -> Any:
        query, key, log_decay, positions = jax.tree.map(jnp.transpose, own)
        since_start, until_end, between = decays(log_decay, positions)
        overlaps = ((later[:, :, None] * between * key[:, None, :]).sum(axis=0) for later in (key, query))
        return since_start[..., 0].T, until_end[..., 0].T, *overlaps

    blocks, heads = key.shape[:2]
    positions = None if positions is None else positions.repeat(heads, axis=1)[..., None]
    flat = jax.tree.map(lambda term: term.reshape(-1, *term.shape[2:]), (query, key, log_decay, positions))
    found = jax.lax.map(of_head, flat, batch_size=math.gcd(heads, _HEADS_AT_ONCE))
    return (term.reshape(blocks, heads, *term.shape[1:]) for term in found)


def _unit_lower_inverse(matrices: jax.Array, precision: str) -> jax.Array:
    """The inverse of the identity plus the part of `matrices` below the diagonal.

    The inverse of `[[A, 0], [C, B]]` has `-B' C A'` in its corner, so each round doubles the diagonal blocks' size.
    """
    matmul = functools.partial(jnp.matmul, precision=precision)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, matrices.shape, matrices.ndim - axis) for axis in (2, 1))

    def corners(level: int | jax.Array) -> jax.Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrices, 0)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - matmul(inverse, matmul(corners(level), inverse))

    pairs = (row == column).astype(matrices.dtype) - corners(0)
    return jax.lax.fori_loop(1, (matrices.shape[-1] - 1).bit_length(), double, pairs)
