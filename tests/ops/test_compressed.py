"""The kernels of DeepSeek-V4 and GLM-5.3, against the plain JAX that tests/models holds to transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import relative_error
from support.mixers import errors_of_kernels
from support.operations import exact, normal, on_gpu, run
from support.packings import random_tiled
from support.pages import PageMemory
from support.reference import assert_close, assert_same_bits

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import build_decoder
from jax_moe_offload.ops import activate, best_groups, grouped_linear, route, sinkhorn
from jax_moe_offload.ops.delta_chunk import delta_chunk
from jax_moe_offload.ops.delta_heads import DeltaHeads, DeltaState, DeltaWeights
from jax_moe_offload.ops.delta_step import delta_step
from jax_moe_offload.ops.key_lists import Groups
from jax_moe_offload.ops.norm import Norm, Residual
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable
from jax_moe_offload.ops.router import Routing


@pytest.mark.parametrize(("packing", "tokens", "columns"), [(None, 3, 64), ("q8_0", 1, 512), ("q8_0", 11, 320)])
def test_each_group_meets_its_own_columns(runtime, rng, packing, tokens, columns):
    check_groups(runtime, rng, packing, tokens, 96, columns)


@on_gpu
@pytest.mark.parametrize("packing", [None, "q8_0"])
def test_groups_in_a_chunk(runtime, rng, packing):
    check_groups(runtime, rng, packing, 2 * PAGE_TOKENS, 256, 320)


def test_groups_of_a_matrix_in_several_formats(runtime, rng):
    matrix, weights = random_tiled(rng, {"q8_0": 32, "int4": 32}, 64, "float32")
    x = normal(rng, 3, 2, 64)
    found = run(runtime, lambda runtime, x, matrix: grouped_linear.grouped_linear(x, matrix, runtime), x, matrix)
    assert_close(found, np.einsum("tgc,grc->tgr", exact(x), exact(np.stack(weights))).reshape(3, -1))


def check_groups(runtime, rng, packing, tokens, rows, columns):
    x, matrix = normal(rng, tokens, 3, columns, dtype="bfloat16"), normal(rng, 3 * rows, columns, dtype="bfloat16")
    matrix, (weights,) = random_tiled(rng, {packing: 3 * rows}, columns, "bfloat16") if packing else (matrix, [matrix])

    def call(runtime, x, matrix):
        runtime = dataclasses.replace(runtime, segment_tokens=jnp.full(2, PAGE_TOKENS, jnp.int32))
        assert grouped_linear.supports(runtime, tokens, 3, matrix)
        return grouped_linear.grouped_linear(x, matrix, runtime)

    expected = np.einsum("tgc,grc->tgr", exact(x), exact(weights).reshape(3, rows, columns))
    assert relative_error(exact(run(runtime, call, x, matrix)), expected.reshape(tokens, -1)) < 4e-3


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "rounds", "weighted", "terms"),
    [
        ("bfloat16", 3, 4096, 20, True, "wn"),
        ("float16", 77, 768, 3, True, "n"),
        ("bfloat16", 2, 256, 1, True, ""),
        ("bfloat16", 3, 512, 0, True, "w"),
        ("bfloat16", 3, 512, 0, False, "wn"),
    ],
)
def test_streams_mix(runtime, rng, dtype, tokens, hidden, rounds, weighted, terms):
    mixing = sinkhorn.Mixing(4, hidden, 1e-2, rounds)
    logits, scale = sum(mixing.widths), normal(rng, hidden, dtype=dtype)
    drawn = normal(rng, logits, 4 * hidden) * hidden**-0.5, normal(rng, logits), normal(rng, len(mixing.widths))
    weights = sinkhorn.GateWeights(*drawn) if weighted else None
    terms = tuple(normal(rng, tokens, 1, hidden, dtype={"w": "float32", "n": dtype}[kind]) for kind in terms)
    pending = (normal(rng, tokens, 1, 4), normal(rng, tokens, 1, 4, 4)) if terms else (None, None)
    by_token = 3 * normal(rng, tokens, 1, 4 * hidden), terms, *pending, normal(rng, tokens, 1, hidden)

    def results(mix, by_token):
        def call(runtime, weights, scale, x, terms, gates, matrix, output):
            norm = Norm(scale, 0.1)
            assert sinkhorn.supports(runtime, mixing, norm)
            normed, join = mix(mixing, weights, norm, Residual(x, terms, gates=gates, mixing=matrix), runtime)
            return normed, join(output).total() if rounds else None

        return run(runtime, call, weights, scale, *by_token)

    found, expected = results(sinkhorn.mix_streams, by_token), results(sinkhorn.reference, by_token)
    assert relative_error(exact(found[0]), exact(expected[0])) < jnp.finfo(dtype).eps
    assert not rounds or relative_error(exact(found[1]), exact(expected[1])) < 1e-4
    assert_same_bits(results(sinkhorn.mix_streams, jax.tree.map(lambda own: own[1:2], by_token))[0], found[0][1:2])


@on_gpu
@pytest.mark.parametrize("by_token", [False, True])
def test_the_root_of_the_softplus_routes(runtime, rng, by_token):
    routing, logits = Routing(6, "sqrtsoftplus", scale=1.5), 12 * normal(rng, 5, 256)
    bias, looked_up = (None, rng.integers(256, size=(5, 6), dtype=np.int32)) if by_token else (normal(rng, 256), None)
    choices = np.full((5, 1, 6), route.OWN_CHOICE, np.int32)

    def call(runtime, logits, bias, looked_up):
        return route.route(routing, 256, logits, bias, choices, 0, runtime, None, looked_up)

    ids, weights = run(runtime, call, logits, bias, looked_up)
    expected = route.reference(routing, logits, bias, choices[:, 0], None, looked_up)
    np.testing.assert_array_equal(ids, expected[0])
    assert_close(weights, exact(expected[1]))


@on_gpu
def test_a_limit_caps_a_dense_mlp(runtime, rng):
    projected, settings = 3 * normal(rng, 2, 128), ("silu", 0, 64, False)
    found = run(runtime, lambda runtime, x: activate.activate(x, *settings, np.float32, runtime, 1.5), projected)
    assert_close(found, exact(activate.reference(projected, *settings, 1.5)))


@on_gpu
@pytest.mark.parametrize(("tokens", "of_tokens"), [(1, False), (PAGE_TOKENS, False), (1, True)])
def test_heads_with_weights_of_either_sign_choose_the_best_groups(runtime, rng, tokens, of_tokens):
    choice, pages = best_groups.Choice(64, 128, Groups(4), 100, of_tokens), 90
    memory = PageMemory.holding(normal(rng, pages, 1, 16, 128, dtype="bfloat16"))
    starts = np.array([0, 6, 89, 20, 3, 70], np.int32)[:, None] * PAGE_TOKENS + 18 * (tokens == 1)
    positions, table = starts + np.arange(tokens, dtype=np.int32), np.tile(rng.permutation(pages), (6, 1))
    where = PageTable(
        table.astype(np.int32), positions, np.arange(tokens) < np.array([[64], [64], [50], [0], [9], [64]])
    )
    queries, projected = normal(rng, 6, tokens, 64, 128, dtype="bfloat16"), normal(rng, 6, tokens, 72)

    def call(runtime, queries, projected, pooled, where):
        assert best_groups.supports(runtime, choice, queries.dtype)
        expected = best_groups.reference(choice, queries, projected[..., 8:], pooled, where, runtime)
        found = best_groups.best_groups(choice, queries, projected, 8, pooled, where, runtime)
        return found, expected, choice.lengths(where)

    found, expected, lengths = jax.device_get(run(runtime, call, queries, projected, memory.directory(), where))
    for token in zip(*np.nonzero(lengths), strict=True):
        assert sorted(found[token][: lengths[token]]) == sorted(expected[token][: lengths[token]])


@on_gpu
@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_attention_in_chunks_and_steps(runtime, rng, ratio):
    config = dict(
        model_type="deepseek_v4", hidden_size=256, num_hidden_layers=1, compress_ratios=[ratio], index_topk=90
    )
    mixer = build_decoder(Config(config | dict(q_lora_rank=128, o_lora_rank=128))).layers[0].mixer
    for errors in errors_of_kernels(mixer, runtime, rng, prompt=758, steps=14):
        assert np.median(errors) < 0.01 and errors.max() < 0.2, errors  # Rounding may change which entry is chosen.


@on_gpu
@pytest.mark.parametrize("kind", ["linear_attention", "indexed_attention"])
def test_glms_mixers_in_chunks_and_steps(runtime, rng, kind):
    config = dict(model_type="glm5_next", hidden_size=256, num_hidden_layers=1, mlp_layer_types=["sparse"])
    config |= dict(layer_types=[kind], linear_num_heads=4, linear_lower_bound=-0.1, index_kpool=4, index_topk=400)
    mixer = build_decoder(Config(config)).layers[0].mixer
    for errors in errors_of_kernels(mixer, runtime, rng, prompt=758, steps=14):
        assert np.median(errors) < 0.01 and errors.max() < (0.02 if kind == "linear_attention" else 0.3), errors


@on_gpu
@pytest.mark.parametrize("lower_bound", [-5.0, 0.0])
def test_a_decay_for_each_column(runtime, rng, lower_bound):
    """Some columns forget everything at once, and some nothing."""
    heads = DeltaHeads(3, 3, 128, 128, 4, 1e-6, "sigmoid", by_column=True, lower_bound=lower_bound)
    weights = DeltaWeights(normal(rng, heads.channels, 1, 4), normal(rng, 128), normal(rng, 3), 9 * normal(rng, 384))
    states = DeltaState(normal(rng, 4, 3, heads.window_columns), normal(rng, 4, 3, 128, 128))
    mask = np.arange(PAGE_TOKENS) < np.array([[64], [43], [0], [17]])
    widths = heads.channels + 8, 384, 384
    projected = [np.where(mask[..., None], normal(rng, *mask.shape, width), np.nan) for width in widths]

    def call(runtime, weights, states, projected, *apart):
        chunk = delta_chunk(heads, weights, projected, states, jnp.arange(4) == 1, jnp.asarray(mask), runtime, apart)
        rows, firsts = jnp.array([2, 0, -1, 1], jnp.int32), tuple(own[:, 0] for own in apart)
        step = delta_step(heads, weights, projected[:, 0], states, rows, runtime, apart=firsts)
        return chunk[0][mask], chunk[1].memory[mask[:, 0]], step[0], step[1].memory

    both = (run(dataclasses.replace(runtime, gpu=gpu), call, weights, states, *projected) for gpu in (True, False))
    for found, expected in zip(*both, strict=True):
        assert relative_error(exact(found), exact(expected)) < 2e-4
