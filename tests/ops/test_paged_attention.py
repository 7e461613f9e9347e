"""Attention over pages. Kernels and the reference are both held to NumPy in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import DTYPES, exact, normal, on_gpu, run
from support.pages import PageMemory, fit_for_int8
from support.reference import assert_same_bits

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import attention
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable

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
