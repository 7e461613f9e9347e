"""Attention with an indexer, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import exact, normal, on_gpu
from support.pages import PageMemory, allocate, fit_for_int8
from support.reference import assert_same_bits

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import indexed_attention as op
from jax_moe_offload.ops.attention import Softmax
from jax_moe_offload.ops.norm import Norm
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable
from jax_moe_offload.ops.rope import Rope

HEADS, KV_HEADS, SIZE = 6, 2, 128
SOFTMAX = Softmax(KV_HEADS, SIZE, SIZE**-0.5)


class Sequence:
    """One sequence in shuffled pages. Where nothing has been written, they hold NaN, or have no memory."""

    def __init__(self, rng, runtime, indexer, length, dtype, block):
        self.runtime, self.indexer, self.dtype = runtime, indexer, jnp.dtype(dtype)
        self.table = rng.permutation(length // PAGE_TOKENS + 3).astype(np.int32)
        self.scales = normal(rng, 2, indexer.size, dtype=dtype) / 4
        self.projected = normal(rng, length, indexer.heads + 1, indexer.size)
        # As in and after an image: each pair has its own, and the last tokens, which steps take, all share one.
        self.rope_offsets = rng.integers(-400, 0, (length, 8), np.int32) * (PAGE_TOKENS % indexer.group == 0)
        self.rope_offsets[-5 - indexer.group :] = self.rope_offsets[0, 0]
        self.queries, self.gates = normal(rng, length, HEADS, SIZE, dtype=dtype), normal(rng, length, HEADS, SIZE)
        self.entries, at = normal(rng, length, 2 * KV_HEADS, SIZE, dtype=dtype), np.arange(length)
        self.entries = fit_for_int8(rng, self.entries, block) if block else self.entries
        pages = np.full((len(self.table), 2 * KV_HEADS, PAGE_TOKENS, SIZE), np.nan, self.dtype)
        pages[self.table[at // PAGE_TOKENS], :, at % PAGE_TOKENS] = self.entries
        mapped = self.table[: -(-length // PAGE_TOKENS)]
        self.memory = PageMemory.holding(pages, mapped, block)
        self.pages = self.memory.directory()
        self.index_pages, self.index_memories = allocate(indexer.pages(len(self.table), self.dtype), mapped=mapped)

        @jax.jit
        def attend(handle, scales, *arrays):
            norms = op.IndexNorms(Norm(scales[0], 1e-6, 1), Norm(scales[1], 1e-6, 1))
            return op.indexed_attention(indexer, SOFTMAX, norms, *arrays, Runtime(runtime.gpu, handle))

        self.attend = attend

    def call(self, positions, mask):
        own = [array.take(positions, axis=0, mode="clip") for array in (self.projected, self.queries, self.gates)]
        where = PageTable(np.tile(self.table, (len(mask), 1)), positions.astype(np.int32), mask)
        offsets = self.rope_offsets.take(positions, axis=0, mode="clip")
        where = where._replace(rope_offsets=offsets[..., :1] if mask.shape[1] == 1 else offsets)
        inputs = own[0].reshape(*mask.shape, -1), self.index_pages, *own[1:], self.pages, where
        found, self.index_pages = self.attend(self.runtime.handle, self.scales.astype(self.dtype), *inputs)
        return np.asarray(found)

    def turned(self, x, scale, positions):
        x = x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-6) * (exact(scale.astype(self.dtype)) + 1)
        first, second, rest = np.split(x, [8, 16], axis=-1)
        positions = positions + self.rope_offsets[np.ravel(positions)]
        turned = (first + 1j * second) * np.exp(1j * positions * np.array(self.indexer.rope.frequencies))
        return exact(np.concatenate([turned.real, turned.imag, rest], axis=-1).astype(self.dtype))

    def expected(self, position):
        group, whole = self.indexer.group, (position + 1) // self.indexer.group
        keys = exact(self.projected[: whole * group, -1].astype(self.dtype)).reshape(whole, group, self.indexer.size)
        pooled = self.turned(keys.mean(axis=1), self.scales[1], group * np.arange(whole)[:, None])
        query = self.turned(exact(self.projected[position, :-1]), self.scales[0], position)
        best = np.argsort(-np.maximum(query @ pooled.T, 0).sum(axis=0), kind="stable")[: self.indexer.top_groups]
        chosen = np.r_[(best[:, None] * group + np.arange(group)).ravel(), whole * group : position + 1]
        entries = exact(self.entries[chosen])
        queries = exact(self.queries[position]).reshape(KV_HEADS, -1, SIZE)
        weights = np.exp(np.einsum("hgd,shd->hgs", queries, entries[:, :KV_HEADS]) * SOFTMAX.scale)
        attended = np.einsum("hgs,shd->hgd", weights / weights.sum(axis=-1, keepdims=True), entries[:, KV_HEADS:])
        return attended.reshape(HEADS, SIZE) / (1 + np.exp(-self.gates[position]))


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "group", "top_groups", "length"),
    [
        ("bfloat16", 4, 128, 4, 40, 600),
        ("float16", 10, 32, 5, 3, 100),
        ("bfloat16", 1, 32, 1, 400, 600),  # Half its scores are zero, so ties decide, across the reference's turns.
    ],
)
def test_tiles_and_steps_choose_the_best_groups(runtime, rng, dtype, heads, size, group, top_groups, length):
    check_sequence(runtime, rng, dtype, heads, size, group, top_groups, length)


@on_gpu
def test_the_kernels_choose_among_more_groups_than_they_have_threads(runtime, rng):
    check_sequence(runtime, rng, "bfloat16", 4, 128, 4, 512, 9000)


@on_gpu
def test_the_kernels_read_a_list_from_int8_pages(runtime, rng):
    check_sequence(runtime, rng, "bfloat16", 4, 128, 4, 40, 600, block=64)


def check_sequence(runtime, rng, dtype, heads, size, group, top_groups, length, block=0):
    indexer = op.Indexer(heads, size, group, top_groups, Rope(tuple(1e4 ** -(np.arange(8) / 8) / 64)))
    assert op.supports(runtime, indexer, SIZE, jnp.dtype(dtype)) == runtime.gpu
    sequence, errors = Sequence(rng, runtime, indexer, length, dtype, block), []
    segments = 6 if runtime.gpu else 3  # more than the kernels score at once
    for start in range(0, length - 5, (segments - 1) * PAGE_TOKENS):  # A chunk's first segment is empty.
        positions = start - PAGE_TOKENS + np.arange(segments * PAGE_TOKENS).reshape(segments, -1)
        mask = (positions >= start) & (positions < length - 5)
        found = sequence.call(positions * mask[:, :1], mask)
        assert not exact(found[0]).any()
        checked = mask & ((positions % (length // 40) == 0) | (positions < start + 3) | (positions == length - 6))
        for position, own in zip(positions[checked], found[checked], strict=True):
            errors.append(relative_error(exact(own), sequence.expected(position)))
    for position in range(length - 5, length):
        batch = sequence.call(np.array([[3], [position], [7]]), np.array([[False], [True], [False]]))
        errors.append(relative_error(exact(batch[1, 0]), sequence.expected(position)))
        assert not exact(batch[::2]).any()
    assert_same_bits(sequence.call(np.array([[length - 1]]), np.array([[True]])), batch[1:2])
    assert max(errors) < 6e-3
