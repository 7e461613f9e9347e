"""Inkling's kernels against their references, which the family's tests hold to transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import exact, normal, on_gpu, run
from support.reference import assert_same_bits

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import depth_mix, relative_heads, short_convolution
from jax_moe_offload.ops.norm import Residual


def assert_agree(found, expected, tolerance):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_error(exact(ours), exact(theirs)) < tolerance


@pytest.mark.parametrize(("heads", "dtype"), [(0, "bfloat16"), (2, "float32")])
def test_a_steps_convolution_takes_drafts_and_forgets_rejected_ones(runtime, rng, heads, dtype):
    sizes = short_convolution.ShortConvolution(200, 4, heads)
    kernel, x = normal(rng, *sizes.kernel_shape), normal(rng, 1, 24, 200 + 4 * heads, dtype=dtype)
    expected = short_convolution.convolve_whole(sizes, kernel, jnp.asarray(x), np.arange(24)[None])[0]
    ring = np.full((3, 16, 200), np.nan, np.float32)

    @jax.jit
    def step(handle, kernel, x, ring, rows, positions):
        ring, own = short_convolution.InputRing(ring), Runtime(runtime.gpu, handle)
        y, ring = short_convolution.convolve_step(sizes, kernel, x, ring, rows, positions, own)
        return y[:, 0], ring.inputs

    for start, right in ((0, 2), (2, 8), (10, 1), (11, 5), (16, 8)):
        entries = np.concatenate([x[0, start:][:right], normal(rng, 9 - right, x.shape[2], dtype=dtype)])[:, None]
        rows, positions = np.int32([1] * 8 + [-1]), np.arange(start, start + 9, dtype=np.int32)[:, None]
        y, ring = step(runtime.handle, kernel, entries, ring, rows, positions)
        assert relative_error(exact(y[:right]), exact(expected[start:][:right])) < 1e-5
        assert not y[-1].any() and np.isnan(ring[::2]).all()


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "hidden", "queries", "norms", "outputs", "messages", "replaces"),
    [
        ("bfloat16", 2304, 1, 1, 1, (), False),
        ("bfloat16", 2304, 1, 1, 3, (5, 6), True),
        ("float16", 2304, 3, 3, 3, (), None),
        ("float32", 328, 3, 3, 3, (5,), False),
        ("float32", 48, 0, 3, 3, (), None),
    ],
)
def test_depth_mix(runtime, rng, dtype, hidden, queries, norms, outputs, messages, replaces):
    mix = depth_mix.DepthMix(hidden, 0.1, (1, 2, 4) if queries else (1,), messages, outputs)
    weights = depth_mix.MixWeights(
        normal(rng, queries, hidden) if queries else None,
        normal(rng, norms * hidden, dtype=dtype),
        normal(rng, outputs, hidden),
        (normal(rng, outputs * 64, 2 * hidden) / hidden**0.5).astype(dtype),
        *(normal(rng, 2, outputs * hidden, 64) / 8).astype(dtype),
    )
    x, term = 3 * normal(rng, 3, 1, 7 * hidden), normal(rng, 3, 1, hidden)
    assert depth_mix.supports(runtime, mix, weights, 3)

    def call(op, x, term):
        def own(runtime, weights, x, term):
            stream = Residual(x) if replaces is None else depth_mix.SlotUpdate(x, (term,), slot=2, replaces=replaces)
            return op(mix, weights, stream, runtime)

        return run(runtime, own, weights, x, term)

    found = call(depth_mix.depth_mix, x, term)
    assert_agree(found, call(depth_mix.reference, x, term), 2 * jnp.finfo(dtype).eps + 2e-5)
    assert_same_bits(call(depth_mix.depth_mix, x[2:], term[2:])[1][-1], found[1][-1][2:])


@on_gpu
@pytest.mark.parametrize(("dtype", "relative_size", "reach"), [("bfloat16", 16, 1024), ("float32", 5, 70)])
def test_relative_heads(runtime, rng, dtype, relative_size, reach):
    heads = relative_heads.RelativeHeads(6, 2, 128, relative_size, reach, 11.0, relative_size**0.5, 0.3, 100)
    shapes = (6, 128), (6, relative_size), (relative_size, reach)
    weights = relative_heads.RelativeWeights(*(normal(rng, *shape, dtype=dtype) for shape in shapes))
    inputs = normal(rng, 3, 1, sum(heads.widths) + 2), *normal(rng, 2, 3, 1, 256), np.int32([[5], [99], [5000]])
    assert relative_heads.supports(runtime, heads, 3)
    found = run(runtime, lambda runtime, *own: relative_heads.relative_heads(heads, *own, runtime), weights, *inputs)
    assert_agree(found, run(runtime, lambda _, *own: relative_heads.reference(heads, *own), weights, *inputs), 1e-5)
