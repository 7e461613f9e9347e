"""The kernel that makes queries and cache entries, against its reference."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import DTYPES, exact, normal, on_gpu, run
from support.pages import PageMemory

from jax_moe_offload.ops import qkv
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable
from jax_moe_offload.ops.rope import Rope


@on_gpu
@pytest.mark.parametrize(("dtype", "block"), [*((dtype, 0) for dtype in DTYPES), ("bfloat16", 64), ("float32", 64)])
@pytest.mark.parametrize(
    ("size", "pairs", "norms", "options"),
    [
        (256, 32, (1, 1), dict(gated=True, norm_offset=1.0)),
        (128, 64, (6, 2), dict(clip=1.1)),
        (64, 32, None, {}),
        (256, 128, (1, 1), dict(normed_values="values")),
        (512, 256, (1, 1), dict(normed_values="keys")),
        (192, 32, None, dict(narrow_values=128, value_scale=0.7)),
        (128, 32, (1, 1), dict(gate_columns=6)),
        (128, 1, None, dict(gate_columns=6 * 128, normed_values="values")),
    ],
)
def test_qkv_to_cache(runtime, rng, dtype, block, size, pairs, norms, options):
    dtype, rope = jnp.dtype(dtype), Rope(tuple(1e6 ** -(np.arange(pairs) / pairs)), 1.2)
    heads = qkv.Heads(6, 2, size, rope, 0.1, **options)
    scales = (None, None) if norms is None else tuple(normal(rng, n * size, dtype=dtype) for n in norms)
    positions = np.array([[62], [120_000]], np.int32) + np.arange(3, dtype=np.int32)
    where = PageTable(np.array([[3, 0], [2, 1]], np.int32), positions, np.array([[1, 1, 1], [1, 0, 0]], bool))
    if options.get("gated"):  # In a prompt each pair has an offset of its own, and in a step they share one.
        where = where._replace(rope_offsets=rng.integers(-60, 1, (2, 3, 1 if block else pairs), np.int32))
    before, projected = normal(rng, 4, 4, PAGE_TOKENS, size, dtype=dtype), normal(rng, 2, 3, sum(heads.widths))
    assert qkv.supports(runtime, heads, block)

    def call(op):
        memory = PageMemory.holding(before, block=block)
        inputs = scales, projected, memory.directory(), where
        pages, *others = run(runtime, lambda runtime, *inputs: op(heads, *inputs, dtype, runtime), *inputs)
        return memory.entries(pages), *others

    found, expected, tolerance = call(qkv.qkv_to_cache), call(qkv.reference), 2 * jnp.finfo(dtype).eps + 1e-5
    assert relative_error(exact(found[0]), exact(expected[0])) < (0.02 if block else tolerance)
    assert relative_error(exact(found[1]), exact(expected[1])) < tolerance
    np.testing.assert_array_equal(found[2], expected[2])
