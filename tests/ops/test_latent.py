"""Latent attention's products by head, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.operations import exact, normal, run
from support.pages import PageMemory, hadamard
from support.reference import assert_same_bits

from jax_moe_offload.native.chain import chain_p
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import latent
from jax_moe_offload.ops.norm import Norm
from jax_moe_offload.ops.pages import PAGE_TOKENS, Directory, PageFormat, PageTable
from jax_moe_offload.ops.rope import Rope


@pytest.mark.parametrize(
    ("dtype", "count", "plain", "value", "interleaved", "rank", "growth"),
    [
        ("bfloat16", 20, 192, 256, True, 512, 0),
        ("float16", 3, 20, 18, False, 512, 0),
        ("bfloat16", 4, 64, 128, True, 256, 0.3),
    ],
)
@pytest.mark.parametrize("block", [0, 64])
def test_queries_entries_and_values(runtime, rng, block, dtype, count, plain, value, interleaved, rank, growth):
    rope = Rope(tuple(1e4 ** -(np.arange(32) / 32)), 1.2)
    heads = latent.LatentHeads(count, rank, plain, 64, value, rope, interleaved, growth, 300)
    matrix, scale = normal(rng, count * (plain + value), rank, dtype=dtype), normal(rng, rank, dtype=dtype)
    table, positions = np.array([[2, 0], [1, 1], [3, 3]], np.int32), np.array([[70], [5], [1000]], np.int32)
    by_token = normal(rng, 3, 1, count * (plain + 64)), normal(rng, 3, 1, rank + 64), normal(rng, 3, 1, count, rank)
    by_token += table, positions, np.array([[True], [False], [True]])
    assert latent.supports(runtime, heads, matrix, 3) == runtime.gpu

    memory = PageMemory(Directory.shape(4, PageFormat(1, rank + 64, matrix.dtype, block=block)), fill=0, mapped=[0, 3])

    def call(runtime, pages, matrix, scale, queries, latents, attended, *where):
        norm = Norm(scale, 0.1)
        found = latent.latent_to_cache(heads, matrix, norm, queries, latents, pages, PageTable(*where), runtime)
        return *found, latent.latent_values(heads, matrix, attended, block, runtime)

    def rotated(x):
        first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)
        turned = (first + 1j * second) * 1.2 * np.exp(1j * positions[..., None] * np.array(rope.frequencies))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    pages, absorbed, values = run(runtime, call, memory.directory(), matrix, scale, *by_token)
    queries, latents, attended = exact(by_token[0]).reshape(3, count, -1), exact(by_token[1]), exact(by_token[2])
    queries = queries * (1 + growth * np.log1p(positions // 300))[..., None]
    to_keys, to_values = np.split(exact(matrix).reshape(count, -1, rank), [plain], axis=1)
    normed = latents[..., :rank] / np.sqrt((latents[..., :rank] ** 2).mean(axis=-1, keepdims=True) + 0.1) * exact(scale)
    entries = np.zeros((4, 1, PAGE_TOKENS, rank + 64))
    entries[[0, 3], :, [70 % 64, 1000 % 64]] = np.concatenate([normed, rotated(latents[..., rank:])], axis=-1)[::2]
    assert relative_error(exact(memory.entries(pages)), hadamard(entries, block)) < (
        0.01 if block else jnp.finfo(dtype).eps
    )
    for found, expected in (
        (absorbed[:, 0, :, :rank], hadamard(np.einsum("thk,hkr->thr", queries[..., :plain], to_keys), block)),
        (absorbed[:, 0, :, rank:], hadamard(rotated(queries[..., plain:]), block)),
        (values, np.einsum("bthr,hvr->bthv", hadamard(attended, block), to_values).reshape(values.shape)),
    ):
        assert relative_error(exact(found), expected) < jnp.finfo(dtype).eps
    alone = run(runtime, call, memory.directory(), matrix, scale, *(array[2:] for array in by_token))
    assert_same_bits(alone[1], absorbed[2:]), assert_same_bits(alone[2], values[2:])


@pytest.mark.parametrize(("rotated", "block", "in_kernel"), [(0, 0, True), (64, 64, True), (0, 64, False)])
def test_the_kernel_writes_int8_pages_only_with_rope(rng, rotated, block, in_kernel):
    heads = latent.LatentHeads(2, 256, 16, rotated, 16, Rope((1.0,) * (rotated // 2)), False)
    matrix, scale = normal(rng, 64, 256, dtype="bfloat16"), normal(rng, 256, dtype="bfloat16")
    where = PageTable(np.zeros((1, 1), np.int32), np.zeros((1, 1), np.int32), np.ones((1, 1), bool))
    pages = Directory.shape(1, PageFormat(1, 256 + rotated, matrix.dtype, block=block))

    def call(handle, *inputs):
        return latent.latent_to_cache(heads, matrix, Norm(scale, 0.1), *inputs, where, Runtime(True, handle))

    projections = normal(rng, 1, 1, 2 * (16 + rotated)), normal(rng, 1, 1, 256 + rotated)
    equations = jax.make_jaxpr(call)(np.zeros(1, np.int32), *projections, pages).eqns
    kernels = [own.params["chain"].links[0].operation for own in equations if own.primitive is chain_p]
    assert ("latent_to_cache" in kernels) == in_kernel
