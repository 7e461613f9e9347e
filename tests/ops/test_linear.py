"""Dense layers, plain and packed, against NumPy in float64."""

import dataclasses

import jax
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import DTYPES, exact, normal, on_gpu, run
from support.packings import in_int8, random_tiled
from support.reference import assert_close, assert_same_bits

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.ops.tiled import take_rows


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(1, 131, 64), (3, 70, 2368), (16, 33, 4160), (9, 16, 512), (53, 9, 128), (2, 5, 50)]
)
def test_linear(runtime, rng, dtype, tokens, rows, columns):
    x, matrix = normal(rng, 1, tokens, columns, dtype=dtype), normal(rng, rows, columns, dtype=dtype)
    bias = normal(rng, rows + 1, dtype=dtype) if tokens > 1 else None

    def call(runtime, x, matrix, bias):
        return linear(x, matrix, runtime, bias)

    y = run(runtime, call, x, matrix, bias)
    assert_close(y, exact(x) @ exact(matrix).T + (0 if bias is None else exact(bias[:rows])))
    if tokens <= 16:
        assert_same_bits(run(runtime, call, x[:, -1:], matrix, bias), y[:, -1:])


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [("bfloat16", 131, 64), ("float16", 70, 50), ("bfloat16", 9, 128), ("bfloat16", 8258, 448), ("float16", 8193, 192)],
)
def test_chunk_linear(runtime, rng, dtype, rows, columns):
    """A block takes two segments: here both real, one or both empty, and a last one alone. Padding is NaN."""
    counts = np.array([64, 37, 0, 1, 0, 0, 64, 0, 17], np.int32)
    mask, matrix = np.arange(PAGE_TOKENS) < counts[:, None], normal(rng, rows, columns, dtype=dtype)
    x = normal(rng, *mask.shape, columns, dtype=dtype)
    x[~mask] = np.nan

    @jax.jit
    def call(handle, x, matrix, counts):
        return linear(x, matrix, Runtime(runtime.gpu, handle, segment_tokens=counts))

    assert "dot_general" not in call.lower(runtime.handle, x, matrix, counts).as_text()
    found = np.asarray(call(runtime.handle, x, matrix, counts))
    assert_close(found[mask], exact(x[mask]) @ exact(matrix).T)
    moved = np.asarray(call(runtime.handle, np.roll(x, 1, axis=0), matrix, np.roll(counts, 1)))
    assert_same_bits(np.roll(moved, -1, axis=0)[mask], found[mask])


@on_gpu
@pytest.mark.parametrize(
    ("bands", "columns", "dtype"),
    [
        ({"bfloat16": 41, "q4_k": 70, "q6_k": 16, "float32": 1}, 2304, "bfloat16"),
        ({"q8_0": 4200, "nvfp4": 33}, 544, "float16"),
        ({"iq3_s": 40, "iq2_xxs": 70, "iq1_m": 16, "iq2_s": 3}, 512, "bfloat16"),
        ({"iq3_xxs": 40, "iq2_xs": 70, "iq1_s": 16, "q3_k": 3}, 256, "float16"),
        ({"q2_0": 100, "q5_k": 20, "iq4_nl": 16, "q2_k": 30}, 768, "bfloat16"),
        ({"fp8": 130, "int8": 5, "int4": 64}, 50, "bfloat16"),
        ({"bfloat16": 256, "int8": 1025}, 2048, "bfloat16"),
        ({"int8": 324, "bfloat16": 4}, 10240, "bfloat16"),
    ],
)
def test_chunk_linear_rounds_packed_weights_to_the_dtype(runtime, rng, bands, columns, dtype):
    (matrix, weights), counts = random_tiled(rng, bands, columns, dtype), np.array([64, 37, 5, 0], np.int32)
    mask, bias = np.arange(PAGE_TOKENS) < counts[:, None], normal(rng, matrix.shape[0], dtype=dtype)
    bias = bias if columns % 2048 else None  # Without one, such rows are split.
    x = normal(rng, *mask.shape, columns, dtype=dtype)

    @jax.jit
    def call(handle, x, matrix, bias, counts):
        return linear(x, matrix, Runtime(runtime.gpu, handle, segment_tokens=counts), bias)

    found, rounded = np.asarray(call(runtime.handle, x, matrix, bias, counts)), np.concatenate(weights).astype(x.dtype)
    assert_close(found[mask], exact(x[mask]) @ exact(rounded).T + (0 if bias is None else exact(bias)))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("bands", "columns", "dtype"),
    [
        ({"bfloat16": 40, "q4_k": 70, "q6_k": 16, "float32": 1}, 2304, "bfloat16"),
        ({"q8_0": 300, "nvfp4": 33}, 544, "float16"),
        ({"iq3_s": 40, "iq2_xxs": 70, "iq1_m": 16, "iq2_s": 3}, 512, "bfloat16"),
        ({"iq3_xxs": 40, "iq2_xs": 70, "iq1_s": 16, "q3_k": 3}, 256, "float16"),
        ({"q2_0": 100, "nvfp4_blocks": 20, "iq4_nl": 16}, 320, "bfloat16"),
        ({"fp8": 130, "int8": 5}, 50, "float32"),
    ],
)
def test_linear_and_rows_of_packed_matrices(runtime, rng, bands, columns, dtype, int8):
    matrix, weights = random_tiled(rng, bands, columns, dtype, int8_activations=int8)
    x, ids = normal(rng, 90, columns, dtype=dtype), np.array([[0, 39, 40], [126, -4, 9999]], np.int32)

    def call(runtime, x, ids, matrix):
        return [linear(x[:count], matrix, runtime) for count in (1, 11, 64, 90)], take_rows(matrix, ids, runtime)

    (one, few, many, prompt), rows = run(runtime, call, x, ids, matrix)
    meets = [in_int8(x) if int8 and format.is_integer else exact(x) for format, _ in matrix.bands]
    expected = np.concatenate([met @ band.T for met, band in zip(meets, weights, strict=True)], axis=1)
    assert_close(many, expected[:64])
    assert_same_bits(few, many[:11]), assert_same_bits(one, many[:1])
    assert relative_error(prompt, expected) < 0.02
    np.testing.assert_array_equal(rows, np.concatenate(weights).take(ids, axis=0, mode="clip"))
    copies = run(runtime, lambda runtime, matrix, ids: take_rows(matrix, ids, runtime, 0.5, 3), matrix, ids)
    np.testing.assert_array_equal(copies, np.tile(0.5 * np.asarray(rows), 3))


@on_gpu
@pytest.mark.parametrize("int8", [False, True])
def test_a_head_gives_a_few_tokens_the_bits_of_one(runtime, rng, int8):
    """So tall a matrix takes deeper stacks for a few tokens. Each band ends inside a stack."""
    matrix, weights = random_tiled(rng, {"int8": 65557, "q6_k": 150}, 2048, "bfloat16", int8_activations=int8)
    x = normal(rng, 4, 2048, dtype="bfloat16")

    def call(runtime, x, matrix):
        return [linear(own, matrix, runtime) for own in (x, x[:2], x[3:])]

    four, two, one = run(runtime, call, x, matrix)
    assert_close(four, np.concatenate([(in_int8(x) if int8 else exact(x)) @ band.T for band in weights], axis=1))
    assert_same_bits(two, four[:2]), assert_same_bits(one, four[3:])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("order", [(0, 2, 5, 1, 4, 3), (1, 3, 0, 2)])
def test_linear_puts_x_in_the_order_of_the_stored_columns(runtime, rng, order, int8):
    matrix, (weights,) = random_tiled(rng, {"q4_k": 16}, 768, "float32", input_order=order, int8_activations=int8)
    x, bias = normal(rng, 2, 768), normal(rng, 16)
    y = run(runtime, lambda runtime, x, matrix, bias: linear(x, matrix, runtime, bias), x, matrix, bias)
    stored = np.concatenate([np.split(x, len(order), axis=1)[place] for place in order], axis=1)
    assert_close(y, (in_int8(stored) if int8 else stored) @ weights.T + bias)


def test_a_weight_that_the_runtime_does_not_list_is_refused(runtime, rng):
    def call(runtime, x, matrix):
        return linear(x, matrix, dataclasses.replace(runtime, listed={id(matrix): 7}))

    with pytest.raises(jax.errors.JaxRuntimeError, match="lists no dense weight 7"):
        run(
            runtime, call, normal(rng, 1, 64, dtype="bfloat16"), normal(rng, 8, 64, dtype="bfloat16")
        ).block_until_ready()
