"""The kernels of the delta net and of Mamba, held to their references."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import DTYPES, exact, normal, on_gpu, run
from support.reference import assert_close, assert_same_bits

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import delta_chunk, delta_step, mamba
from jax_moe_offload.ops.delta_heads import DeltaHeads, DeltaState, DeltaWeights
from jax_moe_offload.ops.pages import PAGE_TOKENS


def delta_inputs(rng, dtype, tokens, key_heads=3, taps=4):
    heads = DeltaHeads(key_heads, 6, 128, 128, taps, 1e-6, "sigmoid" if taps == 3 else "silu")
    vectors = normal(rng, 128, dtype=dtype), normal(rng, 6) - 3, normal(rng, 6)
    weights = DeltaWeights(normal(rng, heads.channels, 1, taps, dtype=dtype), *vectors)
    windows = jax.vmap(heads.to_window)(normal(rng, 4, taps - 1, heads.channels))
    states = DeltaState(np.asarray(windows), normal(rng, 4, 6, 128, 128))
    return heads, (weights, normal(rng, tokens, sum(heads.widths)), states)


@on_gpu
@pytest.mark.parametrize(("dtype", "key_heads", "taps"), list(zip(DTYPES, (3, 2, 6), (4, 3, 2), strict=True)))
def test_delta_step(runtime, rng, dtype, key_heads, taps):
    (heads, inputs), rows = delta_inputs(rng, dtype, 3, key_heads, taps), np.array([3, -1, 0], np.int32)
    assert delta_step.supports(runtime, heads)
    found = run(runtime, lambda runtime, *inputs: delta_step.delta_step(heads, *inputs, runtime), *inputs, rows)
    expected = jax.jit(functools.partial(delta_step.reference, heads))(*inputs, rows)
    assert_close(found[0], exact(expected[0]))
    assert_same_bits(found[1].window, expected[1].window)
    assert_close(found[1].memory, exact(expected[1].memory))
    assert_same_bits(found[1].memory[1:3], inputs[2].memory[1:3])


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "biased"),
    [
        ("bfloat16", mamba.MambaHeads(8, 64, 2, 128, 4, 1e-5), True),
        ("float32", mamba.MambaHeads(6, 80, 3, 150, 2, 1e-5), False),
        ("float16", mamba.MambaHeads(3, 12, 1, 7, 3, 1e-5), True),
    ],
)
def test_mamba_step(runtime, rng, dtype, heads, biased):
    convolution = normal(rng, heads.channels, 1, heads.taps, dtype=dtype)
    bias, scale = normal(rng, heads.channels, dtype=dtype) if biased else None, normal(rng, heads.width, dtype=dtype)
    weights = mamba.MambaWeights(convolution, bias, scale, *normal(rng, 3, heads.count))
    states, rows = tuple(normal(rng, 4, *part.shape) for part in heads.state), np.array([3, -1, 0], np.int32)
    inputs = normal(rng, 3, 1, heads.width + heads.channels + heads.count), states, rows
    assert mamba.supports(runtime, heads)
    found = run(runtime, lambda runtime, *inputs: mamba.mamba_step(heads, *inputs, runtime), weights, *inputs)
    wide = jax.tree.map(lambda array: array.astype(np.float32), weights)
    output, (window, memory), _ = jax.jit(functools.partial(mamba.reference, heads))(wide, *inputs)
    assert_close(found[0], exact(output))
    assert_same_bits(found[1][0], window)
    assert_close(found[1][1], exact(memory))
    assert_same_bits(found[1][1][1:3], states[1][1:3])


def test_a_block_without_a_kernel_is_reported_once_and_only_on_a_gpu(rng, caplog):
    heads = DeltaHeads(1, 1, 24, 40, 4, 1e-6)
    weights = DeltaWeights(normal(rng, heads.channels, 1, 4), normal(rng, 40), *normal(rng, 2, 1))
    states = DeltaState(normal(rng, 1, 3, heads.window_columns), normal(rng, 1, 1, 24, 40))
    for gpu, reports in ((False, 0), (True, 1), (True, 1)):
        step = functools.partial(delta_step.delta_step, heads, runtime=Runtime(gpu, None))
        jax.eval_shape(step, weights, normal(rng, 1, sum(heads.widths)), states, np.zeros(1, np.int32))
        assert caplog.text.count("no GPU kernel takes a delta net with heads of 24 by 40") == reports


@pytest.mark.parametrize(
    ("key_heads", "by_column", "lower_bound", "in_kernel"),
    [(1, False, 0.0, True), (2, True, -5.0, True), (2, False, -5.0, False), (1, True, 0.0, False)],
)
def test_the_delta_kernels_take_only_the_decays_that_they_compute(key_heads, by_column, lower_bound, in_kernel):
    heads = DeltaHeads(key_heads, 2, 128, 128, 4, 1e-6, by_column=by_column, lower_bound=lower_bound)
    assert delta_step.supports(Runtime(True, None), heads) == in_kernel


@on_gpu
@pytest.mark.parametrize(
    ("counts", "continues"),
    [((64, 64, 43, 0), (0, 1, 1, 0)), ((1, 0, 64, 17), (0, 0, 0, 1)), ((64, 64, 64, 64), (0, 0, 1, 0))],
)
@pytest.mark.parametrize(
    ("dtype", "key_heads", "taps", "of_output", "of_memory"),
    [("float32", 3, 4, 1e-4, 1e-5), ("float32", 6, 2, 1e-4, 1e-5), ("bfloat16", 2, 3, 4e-3, 2e-3)],
)
def test_delta_chunk(runtime, rng, counts, continues, dtype, key_heads, taps, of_output, of_memory):
    """Segments that go on from the one before, that start from their own row, and that are empty."""
    heads, (weights, projected, states) = delta_inputs(rng, dtype, 4 * PAGE_TOKENS, key_heads, taps)
    mask, continues = np.arange(PAGE_TOKENS) < np.array(counts)[:, None], np.array(continues, bool)
    projected, real = np.where(mask[..., None], projected.reshape(*mask.shape, -1), np.nan), mask[:, 0]
    assert delta_chunk.supports(runtime, heads)

    def call(runtime, *inputs):
        return delta_chunk.delta_chunk(heads, *inputs, runtime)

    # The reference stays in float32. Rounded to bfloat16, two right outputs could be neighbours 2**-7 apart.
    inputs, wide = (projected, states, continues, mask), jax.tree.map(lambda own: own.astype(np.float32), weights)
    found = run(runtime, call, weights, *inputs)
    expected = run(dataclasses.replace(runtime, gpu=False), call, wide, *inputs)
    assert relative_error(exact(found[0])[mask], exact(expected[0])[mask]) < of_output
    assert relative_error(exact(found[1].memory)[real], exact(expected[1].memory)[real]) < of_memory
    assert_same_bits(np.asarray(found[1].window)[real], np.asarray(expected[1].window)[real])

    # The last real segment has the same bits in the first place of a chunk, from the state that came before it.
    last = np.flatnonzero(real)[-1]
    before = jax.tree.map(lambda own: np.roll(own, 1, axis=0), found[1]) if continues[last] else states
    projected, before, mask = jax.tree.map(lambda own: np.roll(own, -last, axis=0), (projected, before, mask))
    again = run(runtime, call, weights, projected, before, np.zeros(4, bool), mask)
    assert_same_bits(np.asarray(again[0])[0, mask[0]], np.asarray(found[0])[last, mask[0]])
    assert_same_bits(again[1].memory[0], found[1].memory[last])


@pytest.mark.parametrize("size", [2, 11, 64])
def test_the_triangular_inverse_survives_repeated_keys(size, device):
    """One key with a beta of one gives a triangle of ones, whose powers grow too large for a series to be summed."""
    matrices = np.stack([np.ones((size, size)), np.random.default_rng(0).uniform(-0.3, 0.3, (size, size))])
    inverse = jax.jit(functools.partial(delta_chunk._unit_lower_inverse, precision="highest"))(
        matrices.astype(np.float32)
    )
    np.testing.assert_allclose(inverse, np.linalg.inv(np.tril(matrices, -1) + np.eye(size)), atol=1e-5)
