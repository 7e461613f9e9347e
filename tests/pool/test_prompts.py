"""The expert calls of a prompt's span: the same bits at any size and by any route, with few waits and early uploads."""

import functools

import jax
import numpy as np
import pytest
from support.operations import on_gpu
from support.reference import Churn, Layer, assert_close, assert_same_bits, mesh_of, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.layers.custom_call import layer_call_by_handle

ROOM = 64 << 20


def engine_call(pool):
    """`(layer, x, ids, weights) -> y`, as the engine compiles it."""
    binding = pool.binding()
    handle = binding.owner.new_handle(pool.device)
    return functools.partial(jax.jit(lambda own, *call: layer_call_by_handle(binding, own)(*call)), handle)


def padded(call, rows):
    x, ids, weights = call
    padding = (0, rows - len(x)), (0, 0)
    return (
        np.pad(x, padding, constant_values=np.nan),
        np.pad(ids, padding, constant_values=-1),
        np.pad(weights, padding),
    )


def skewed(layer, rng, tokens, top_k=4):
    """Some experts have many tokens, and some few or none."""
    x, ids, weights = layer.inputs(rng, tokens, top_k)
    return x, (len(layer.up) * rng.random(ids.shape) ** 4).astype(np.int32), weights


def test_a_resident_span_never_waits_and_is_logged(device):
    rng = np.random.default_rng(0)
    layers = [random_layer(rng, experts, 64, 64, "bfloat16") for experts in (300, 5)]
    calls = [padded(skewed(layers[0], rng, tokens), 512) for tokens in (400, 5)]
    with pool_of(layers, resident=1) as pool:
        experts = engine_call(pool)
        with pool.reading_prompt(400, ROOM) as first, pool.reading_prompt(5, 0) as second:
            found = jax.block_until_ready([experts(first[0], *calls[0]), experts(second[1], *calls[1])])
        for y, layer, call in zip(found, layers, calls, strict=True):
            assert_close(y, layer(*call))
        pool.wait()
        stats, usage = pool.stats(), np.zeros((2, 300), int)
        for index, (layer, (_, ids, _)) in enumerate(zip(layers, calls, strict=True)):
            np.add.at(usage[index], ids[(ids >= 0) & (ids < len(layer.up))], 1)
        np.testing.assert_array_equal(stats.usage, usage)
        assert (stats.hosted_calls, stats.hits, stats.routing_waits) == (2, usage.sum(), 0)
        assert_same_bits(np.asarray(experts(first[0], *calls[0])), np.asarray(found[0]))  # after its span
        assert pool.stats().routing_waits == 1


@pytest.mark.parametrize(
    ("activations", "misses", "host"),
    [
        ("int8", "auto", "offloaded"),
        ("int8", "upload", "all"),
        ("int8", "cpu", "all"),
        ("int8", "auto", "disk"),
        ("int8", "upload", "disk"),
        ("float", "upload", "offloaded"),
    ],
)
def test_a_span_has_the_bits_of_short_resident_calls(device, activations, misses, host):
    rng = np.random.default_rng(1)
    layers = [random_layer(rng, 24, 322, 128, "bfloat16") for _ in range(3)]
    call = padded(skewed(layers[0], rng, 300), 512)

    def pool_with(**options):
        pool = jmo.ExpertPool(activations=activations, threads=2, **options)
        for layer in layers:
            layer.add_to(pool, quantize="int4")
        return pool

    # Floats have one arithmetic above 64 tokens, and integers at any size.
    size = 16 if activations == "int8" else 128
    with pool_with(resident=1) as pool:
        apply = jax.jit(functools.partial(jmo.apply_experts, pool))
        parts = [[array[start : start + size] for array in call] for start in range(0, 512, size)]
        expected = [np.concatenate([apply(np.int32(index), *part) for part in parts]) for index in range(3)]
    memory = "4MiB" if host == "disk" else None  # for about half of the misses
    with pool_with(resident=0.25, misses=misses, host=host, host_memory=memory, policy=Churn()) as pool:
        experts, arrays = engine_call(pool), len(pool.binding().owner.arrays)
        for room in (0, 8 * pool.plan.record_bytes, 30 * pool.plan.record_bytes):
            before = pool.stats()
            with pool.reading_prompt(300, room) as operands:
                runs_ahead = room and misses != "cpu" and (misses, device.platform) != ("auto", "cpu")
                assert ((pool.stats() - before).uploads > 0) == bool(runs_ahead)
                found = []
                for operand in operands:
                    found.append(experts(operand, *call))
                    pool.step()
                for y, wanted in zip(found, expected, strict=True):
                    assert_same_bits(np.asarray(y), wanted)
            stats = pool.stats() - before
            assert stats.hits + stats.misses == 3 * 300 * 4 and stats.uploads + stats.cpu_experts <= 3 * 24
            assert len(pool.binding().owner.arrays) == arrays


def test_a_span_may_outlive_its_pool_on_a_mesh(device):
    layer = random_layer(np.random.default_rng(2), 16)
    pool = pool_of([layer] * 2, resident=0.25, misses="upload", mesh=mesh_of(device, (2,)))
    with pool.reading_prompt(16, 8 * pool.plan.record_bytes) as operands, pool:
        assert operands == [0, 1] and operands[1].sharding == pool.sharding
        assert pool.stats().uploads >= len(pool.devices)


@on_gpu
@pytest.mark.filterwarnings("ignore:the system refused to pin")
@pytest.mark.parametrize("pins", [-1, 0])
def test_the_workers_share_a_long_span_with_int8_activations(faults, pins):
    rng = np.random.default_rng(3)
    one = random_layer(rng, 2, 2048, 512, "bfloat16")
    layer = Layer(*([np.roll(part[e % 2], e, 0) for e in range(64)] for part in (one.gate, one.up, one.down)))
    x, _, weights = one.inputs(rng, 1024, 2)
    call, found = (x, (64 * rng.random((1024, 2)) ** 6).astype(np.int32), weights), []
    faults.pins_until_refusal = pins
    for resident in (1, 0.1):
        with jmo.ExpertPool(resident=resident, activations="int8", policy="static") as pool:
            for _ in range(2):
                layer.add_to(pool, quantize="int4")
            experts = engine_call(pool)
            for _ in range(3):
                with pool.reading_prompt(1024, 40 * pool.plan.record_bytes) as operands:
                    found += [experts(operand, *call) for operand in operands]
            jax.block_until_ready(found)
            stats = pool.stats()
    assert stats.cpu_experts > 0 and stats.uploads > 0
    for y in found[1:]:
        assert_same_bits(np.asarray(y), np.asarray(found[0]))
