"""The operations around the experts. Kernels and references are both held to NumPy in float64, or to each other."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import DTYPES, exact, normal, on_gpu, run
from support.packings import in_int8, random_tiled
from support.pages import PageMemory, fit_for_int8
from support.reference import assert_close, assert_same_bits

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import attention, qkv, route
from jax_moe_offload.ops.activate import activate
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.norm import Norm, Normed, Residual, add, add_norm
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable
from jax_moe_offload.ops.rope import Rope
from jax_moe_offload.ops.router import Routing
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
        ({"int8": 324, "bfloat16": 4}, 10240, "bfloat16"),
    ],
)
def test_chunk_linear_rounds_packed_weights_to_the_dtype(runtime, rng, bands, columns, dtype):
    (matrix, weights), counts = random_tiled(rng, bands, columns, dtype), np.array([64, 37, 5, 0], np.int32)
    mask, bias = np.arange(PAGE_TOKENS) < counts[:, None], normal(rng, matrix.shape[0], dtype=dtype)
    bias = bias if columns < 8192 else None  # Without one, such long rows are split.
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "kinds"), [(48, ""), (2048, "wn"), (2880, "n"), (8192, "w"), (8200, "nw")])
def test_add_norm(runtime, rng, dtype, hidden, kinds):
    """`kinds` has a letter for each term: wide for float32, narrow for the model's dtype."""

    def call(runtime, x, scale, *terms):
        return add_norm(Residual(x, terms, 0.25), Norm(scale, 0.5, 1.0), dtype, runtime)

    x, scale = normal(rng, 3, 1, hidden), normal(rng, hidden, dtype=dtype)
    terms = [normal(rng, *x.shape, dtype={"w": "float32", "n": dtype}[kind]) for kind in kinds]
    total, normed = run(runtime, call, x, scale, *terms)
    expected = exact(x) + 0.25 * sum(map(exact, terms))
    assert (total.dtype, normed.dtype) == (np.float32, dtype)
    assert_close(total, expected)
    assert_close(normed, expected / np.sqrt((expected**2).mean(axis=-1, keepdims=True) + 0.5) * (exact(scale) + 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "each_normed"), [(2816, True), (52, False), (50, True)])
def test_add_norm_with_norms_of_the_terms(runtime, rng, dtype, hidden, each_normed):
    def call(runtime, x, scales, scalar, *terms):
        norms = [Norm(scale, 0.1 * (index + 1)) for index, scale in enumerate(scales)]
        terms = tuple(map(Normed, terms, norms)) if each_normed else terms
        stream = Residual(x, terms, norm=norms[2], scalar=scalar)
        return *add_norm(stream, norms[3]._replace(gain=0.3), dtype, runtime), add(stream, scales.dtype, runtime)

    def normalized(x, index):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 0.1 * (index + 1)) * exact(scales[index])

    x, scales = normal(rng, 3, 1, hidden), normal(rng, 4, hidden, dtype=dtype)
    terms = normal(rng, *x.shape), normal(rng, *x.shape, dtype=dtype)
    total, normed, alone = run(runtime, call, x, scales, np.float32([0.7]), *terms)
    output = sum(normalized(exact(term), index) if each_normed else exact(term) for index, term in enumerate(terms))
    expected = (x + normalized(output, 2)) * 0.7
    assert_close(total, expected), assert_close(alone, expected)
    assert_close(normed, 0.3 * normalized(expected, 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "relu2"])
def test_activate(runtime, rng, dtype, scaled, activation):
    projected = 3 * normal(rng, 3, 1, 620)
    inner = run(
        runtime, lambda runtime, x: activate(x, activation, 7, 300, scaled, jnp.dtype(dtype), runtime), projected
    )
    _, gate, up, logit, _ = np.split(exact(projected), [7, 307, 607, 608], axis=-1)
    expected, logit = {
        "silu": (gate / (1 + np.exp(-gate)) * up, logit),
        "gelu": (gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up, logit),
        "relu2": (np.maximum(gate, 0) ** 2, up[..., :1]),
    }[activation]
    assert inner.dtype == dtype
    assert_close(inner, expected / (1 + scaled * np.exp(-logit)))


ATTENTIONS = {  # heads, KV heads, key size, value size, window, sinks, gates
    "256 with gates": (16, 2, 256, 256, None, False, True),
    "128": (6, 2, 128, 128, None, False, False),
    "64 with a window and sinks": (8, 1, 64, 64, 100, True, False),
    "64 in groups of one": (3, 3, 64, 64, None, True, False),
    "256 with a window": (16, 8, 256, 256, 100, False, False),
    "128 with sinks": (40, 2, 128, 128, 40, True, False),
    "512": (16, 2, 512, 512, None, False, False),
    "192 by 128": (16, 2, 192, 128, 129, True, False),
    "a latent of 256": (32, 1, 320, 256, None, False, False),
    "latent": (40, 1, 576, 512, None, False, False),
    "a size with no kernel": (4, 2, 12, 12, 70, True, True),
}
FOR_DECODE = "256 with a window", "128 with sinks"  # whose kernel is another for one token
CALLS = {  # tokens, and each sequence's first position and real tokens
    "decode": (1, [(0, 1), (63, 1), (5, 0), (64, 1), (8500, 1)]),
    "short chunk": (16, [(1000, 11)]),
    "first chunk": (512, [(0, 450)]),
    "long chunk": (1100, [(130, 1030)]),
}
TOO_SLOW = {
    ("latent", "long chunk"),
    *itertools.product(("192 by 128", "a latent of 256"), ("first chunk", "long chunk")),
}


def paged_inputs(rng, sizes, call, dtype, block=0):
    """Pages in a random order. Whatever no query may see is NaN, as a reused page could hold, or has no memory."""
    (heads, kv_heads, key_size, value_size, window, sinks, gates), (tokens, sequences) = sizes, call
    planes = 1 if kv_heads == 1 and key_size > value_size else 2 * kv_heads
    lengths = [-(-(start + tokens) // PAGE_TOKENS) for start, _ in sequences]
    pages, order = (
        np.full((sum(lengths) + 1, planes, PAGE_TOKENS, key_size), np.nan, dtype),
        rng.permutation(sum(lengths)),
    )
    table, entries, mapped = np.full((len(sequences), max(lengths) + 1), len(pages) - 1, np.int32), [], []
    for index, ((start, count), own) in enumerate(
        zip(sequences, np.split(order, np.cumsum(lengths)[:-1]), strict=True)
    ):
        table[index, : len(own)] = own
        drawn = normal(rng, start + count, planes, key_size, dtype=dtype)
        entries.append(fit_for_int8(rng, drawn, block) if block else drawn)
        seen = np.arange(max(0, start - window + 1) if window else 0, start + count)
        pages[own[seen // PAGE_TOKENS], :, seen % PAGE_TOKENS] = entries[-1][seen]
        mapped += [*own[seen // PAGE_TOKENS]] * (count > 0)
    starts, counts = np.array(sequences, np.int32).T[..., None]
    where = PageTable(table, starts + np.arange(tokens, dtype=np.int32), np.arange(tokens) < counts)
    queries = normal(rng, len(sequences), tokens, heads, key_size, dtype=dtype)
    extras = normal(rng, heads) + 2 if sinks else None, normal(rng, *queries.shape[:3], value_size) if gates else None
    memory = PageMemory.holding(pages, mapped, block)
    return (queries, memory.directory(), where, *extras), entries, memory


def exact_attention(softmax, queries, entries, position, sinks, biases=None):
    """For one token."""
    entries = exact(entries[max(0, position - (softmax.window or 10**9) + 1) : position + 1]).swapaxes(0, 1)
    keys, values = entries[: softmax.kv_heads], entries[-softmax.kv_heads :, :, : softmax.value_size]
    weights = np.exp(exact(queries).reshape(softmax.kv_heads, -1, keys.shape[-1]) @ keys.swapaxes(1, 2) * softmax.scale)
    if biases is not None:
        near = min(biases.shape[1], weights.shape[2])
        weights[..., -near:] *= np.exp(biases[:, :near][:, ::-1]).reshape(len(keys), -1, near)
    total = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks).reshape(len(keys), -1, 1))
    return (weights @ values / total).reshape(len(queries), -1)


@pytest.mark.parametrize(
    ("name", "call", "dtype"),
    [
        *(
            (name, call, "bfloat16")
            for name in ATTENTIONS
            for call in CALLS
            if (name, call) not in TOO_SLOW and (call == "decode" or name not in FOR_DECODE)
        ),
        ("latent", "decode", "float16"),
        *(("64 with a window and sinks", call, dtype) for call in ("decode", "first chunk") for dtype in DTYPES[::2]),
    ],
)
def test_attention(runtime, rng, name, call, dtype):
    _, kv_heads, key_size, value_size, window, *_ = ATTENTIONS[name]
    softmax = attention.Softmax(kv_heads, value_size, 2 * key_size**-0.5, window)
    inputs, entries, _memory = paged_inputs(rng, ATTENTIONS[name], CALLS[call], jnp.dtype(dtype))
    queries, pages, where, sinks, gates = inputs

    def chosen(runtime, *inputs):
        return attention.attention(softmax, *inputs, dtype=jnp.float32, runtime=runtime)

    found, plain = (
        np.asarray(run(runtime, chosen, *inputs)),
        run(runtime, lambda runtime, *inputs: attention.reference(softmax, *inputs, runtime=runtime), *inputs),
    )
    tolerance = 1e-5 if dtype == "float32" or not runtime.gpu else 6e-3  # The tensor cores take rounded weights.
    assert relative_error(found, np.asarray(plain)) < tolerance
    assert not found[~where.mask].any()
    real = np.argwhere(where.mask)
    for sequence, token in (*real[:: len(real) // 8 + 1], real[-1]):
        at = sequence, token
        expected = exact_attention(softmax, queries[at], entries[sequence], where.positions[at], sinks)
        assert relative_error(found[at], expected if gates is None else expected / (1 + np.exp(-gates[at]))) < tolerance
    if call == "decode":
        last = jax.tree.map(lambda array: array[-1:], (queries, where, gates))
        assert_same_bits(run(runtime, chosen, last[0], pages, last[1], sinks, last[2]), found[-1:])


@pytest.mark.parametrize(("call", "window"), [("decode", None), ("short chunk", 100)])
def test_attention_with_biases_sinks_for_each_token_and_softplus_gates(runtime, rng, call, window):
    softmax, sizes = attention.Softmax(2, 128, 0.1, window, softplus_gates=True), (6, 2, 128, 128, window, False, True)
    (queries, pages, where, _, gates), entries, _memory = paged_inputs(rng, sizes, CALLS[call], jnp.dtype("bfloat16"))
    sinks, biases = normal(rng, *queries.shape[:3]) + 4, 2 * normal(rng, *queries.shape[:3], 70)

    def both(runtime, *inputs):
        found = attention.attention(softmax, *inputs, dtype=jnp.float32, runtime=runtime)
        return found, attention.reference(softmax, *inputs, runtime=runtime)

    for found in map(np.asarray, run(runtime, both, queries, pages, where, sinks, 4 * gates, biases)):
        for at in map(tuple, np.argwhere(where.mask)):
            expected = exact_attention(softmax, queries[at], entries[at[0]], where.positions[at], sinks[at], biases[at])
            assert relative_error(found[at], expected * np.logaddexp(0, 4 * gates[at])) < (
                6e-3 if runtime.gpu else 1e-5
            )


@on_gpu
@pytest.mark.parametrize(
    ("name", "dtype", "block", "warpgroups"),
    [
        *((name, "bfloat16", block, True) for name in ("192 by 128", "a latent of 256") for block in (0, 64)),
        *((name, "bfloat16", 0, True) for name in ("64 with a window and sinks", "128", "256 with a window", "512")),
        *((name, "bfloat16", 0, own) for name in ("256 with gates", "latent") for own in (True, False)),
        *((name, "float16", 64, True) for name in ("256 with gates", "latent")),
    ],
)
def test_a_segment_has_the_same_bits_anywhere_in_a_chunk(runtime, rng, monkeypatch, name, dtype, block, warpgroups):
    monkeypatch.setattr(attention, "_WARPGROUPS", warpgroups)
    _, kv_heads, key_size, value_size, window, *_ = ATTENTIONS[name]
    softmax = attention.Softmax(kv_heads, value_size, 4 * key_size**-0.5, window)
    chunk = PAGE_TOKENS, [(0, 64), (4416, 64), (0, 0), (1024, 37), (960, 64), (2048, 1)]
    inputs, entries, _memory = paged_inputs(rng, ATTENTIONS[name], chunk, jnp.dtype(dtype), block)
    queries, pages, where, sinks, gates = inputs

    @jax.jit
    def call(handle, *inputs):
        return attention.attention(softmax, *inputs, dtype=jnp.float32, runtime=Runtime(runtime.gpu, handle))

    found = np.asarray(call(runtime.handle, *inputs))
    assert np.isfinite(found).all()
    assert not found[~where.mask].any()
    for at in map(tuple, np.argwhere(where.mask & (np.arange(PAGE_TOKENS) % 9 == 0)[None])):
        expected = exact_attention(softmax, queries[at], entries[at[0]], where.positions[at], sinks)
        assert relative_error(found[at], expected if gates is None else expected / (1 + np.exp(-gates[at]))) < 6e-3
    shorter = where._replace(mask=where.mask & (np.arange(PAGE_TOKENS) < 21)[None])
    queries, moved, gates = jax.tree.map(lambda array: array[::-1], (queries, shorter, gates))
    again = np.asarray(call(runtime.handle, queries, pages, moved, sinks, gates))[::-1]
    assert_same_bits(again[shorter.mask], found[shorter.mask])


INT8_ON_GPU = [  # It has a kernel for each size, and another for one token.
    *((name, "decode", "bfloat16") for name in ATTENTIONS),
    *((name, "short chunk", "bfloat16") for name in ATTENTIONS if name not in FOR_DECODE),
    *((name, "first chunk", "float16") for name in ("128", "latent")),
    ("latent", "decode", "float16"),
]


@pytest.mark.parametrize(
    ("device", "name", "call", "dtype"),
    [
        ("cpu", "64 with a window and sinks", "decode", "float32"),
        *(("cpu", name, "short chunk", "bfloat16") for name in ("128 with sinks", "latent", "a size with no kernel")),
        *(pytest.param("gpu", *case, marks=pytest.mark.gpu) for case in INT8_ON_GPU),
    ],
    indirect=["device"],
)
def test_attention_reads_int8_pages_as_it_reads_their_values(runtime, rng, name, call, dtype):
    _, kv_heads, key_size, value_size, window, *_ = ATTENTIONS[name]
    softmax, block = attention.Softmax(kv_heads, value_size, 2 * key_size**-0.5, window), np.gcd(64, key_size)
    inputs, _, memory = paged_inputs(rng, ATTENTIONS[name], CALLS[call], jnp.dtype(dtype), int(block))
    plain = PageMemory.holding(memory.entries(inputs[1]).astype(dtype))

    def call(runtime, queries, *others):
        return attention.attention(softmax, queries, *others, dtype=queries.dtype, runtime=runtime)

    found = run(runtime, call, *inputs)
    assert np.isfinite(exact(found)).all()
    assert_same_bits(found, run(runtime, call, inputs[0], plain.directory(), *inputs[2:]))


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


@on_gpu
@pytest.mark.parametrize(
    ("experts", "routing", "biased", "traced"),
    [
        (260, Routing(4), False, False),
        (260, Routing(4, scale=2.0), False, True),
        (60, Routing(4, renormalize=False), False, False),
        (160, Routing(4, renormalize=False, scale=16.0, groups=8, top_groups=3), False, False),
        (160, Routing(4, renormalize=False, groups=8, top_groups=3, group_best=1), False, False),
        (600, Routing(4), False, False),
        (128, Routing(4, "sigmoid"), True, False),
        (256, Routing(4, "sigmoid", scale=2.5, groups=8, top_groups=2), True, False),
        (8, Routing(4, "sigmoid", groups=8, top_groups=5), True, False),
    ],
)
def test_route(runtime, rng, experts, routing, biased, traced):
    projected = normal(rng, 16, 700) + 9 * (np.arange(700) >= experts).astype(np.float32)
    choices, bias = np.full((16, 3, 4), route.OWN_CHOICE, np.int32), normal(rng, experts) / 4 if biased else None
    choices[1], choices[3, 2], choices[4, 1] = -1, [7, 0, 3, 2], 5
    assert route.supports(runtime, routing, experts)

    def call(runtime, projected, bias, choices, layer, scales):
        return route.route(routing, experts, projected, bias, choices, layer if traced else 2, runtime, scales)

    ids, weights = run(runtime, call, projected, bias, choices, 2, None)
    expected = route.reference(routing, projected[:, :experts], bias, choices[:, 2])
    np.testing.assert_array_equal(ids, expected[0])
    assert_close(weights, exact(expected[1]))
    scales, real = normal(rng, experts), np.asarray(ids) >= 0
    scaled = run(runtime, call, projected, bias, choices, 2, scales)[1]
    assert_close(np.asarray(scaled)[real], (exact(weights) * scales[ids])[real])
