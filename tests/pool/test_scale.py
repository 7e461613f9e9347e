"""Ten times the tokens, experts or steps costs what the job needs, by counts and memory. And addresses past 4 GiB."""

import jax
import numpy as np
import pytest
from support.probes import MIB, Scripted, memory_growth, swap
from support.reference import HOSTS, Layer, assert_close, assert_same_bits, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.bench.stack import random_layers
from jax_moe_offload.pool import ExpertShape


def compile_call(pool, call):
    return jax.jit(lambda *call: jmo.apply_experts(pool, 0, *call)).lower(*call).compile()


@pytest.mark.parametrize("misses", ["cpu", "upload", "numpy"])
def test_ten_times_the_tokens_move_each_expert_once_in_memory_that_is_linear(device, misses):
    rng = np.random.default_rng(0)
    layer, scratch = random_layer(rng, experts=32), []
    for tokens in (1_000, 10_000):
        call = layer.inputs(rng, tokens, 2)
        with pool_of([layer], slots=4, misses=misses, policy="static") as pool:
            step = compile_call(pool, call)
            with memory_growth() as growth:
                y = step(*call).block_until_ready()
            stats = pool.stats()
        assert_close(y, layer(*call))
        assert stats.uploads + stats.cpu_experts == 28
        scratch.append(step.memory_analysis().temp_size_in_bytes)
    assert scratch[1] <= 10.5 * scratch[0]
    assert growth.peak < 16 * call[0].nbytes + 32 * MIB  # A row for each token and expert would take 32 times x.


@pytest.mark.parametrize("host", HOSTS)
def test_ten_times_the_experts_cost_a_call_nothing(device, host):
    rng, costs = np.random.default_rng(0), []
    call = np.ones((1, 16), np.float32), np.int32([[0, 90, 95, 99]]), np.ones((1, 4), np.float32)
    for experts in (100, 1000):
        layer = random_layer(rng, experts, 16, 16)
        with pool_of([layer], slots=20, host=host, misses="upload", policy="static") as pool:
            step = compile_call(pool, call)
            assert_close(step(*call), layer(*call))
            stats, scratch = pool.stats(), step.memory_analysis().temp_size_in_bytes
            costs.append(
                (stats.uploads + stats.cpu_experts, stats.copies, stats.bytes_read, pool.plan.device_bytes, scratch)
            )
    assert costs[0] == costs[1] and costs[0][0] == 3


@pytest.mark.parametrize(
    ("tokens", "top_k", "calls", "kept", "misses"), [(1, 2, 6000, 4096, "upload"), (512, 512, 20, 17, "numpy")]
)
def test_a_pool_that_is_never_stepped_stays_right_and_bounded(device, tokens, top_k, calls, kept, misses):
    """The routing log keeps 4,096 small calls, or about four million choices of large ones."""
    layer = random_layer(np.random.default_rng(0), 2, 4, 4)
    ids = np.arange(tokens * top_k, dtype=np.int32).reshape(tokens, top_k) % 2
    call = np.ones((tokens, 4), np.float32), ids, np.ones(ids.shape, np.float32)
    with pool_of([layer], slots=0, misses=misses, policy="static", threads=1) as pool:
        step = compile_call(pool, call)
        for _ in range(calls):
            y = step(*call).block_until_ready()
        assert_close(y, layer(*call))
        pool.wait()
        stats = pool.stats()
    assert stats.misses == calls * ids.size
    assert 0 < stats.usage.sum() // ids.size == calls - stats.lost_calls <= kept


@pytest.mark.parametrize("records", [2, 3, 4, 5, 9, 20, 31, 32, 100])
def test_expert_memory_covers_slots_and_staging(device, records, recwarn):
    layer = random_layer(np.random.default_rng(0), experts=32)
    budget, call = records * 3 * layer.gate[0].nbytes + 100, layer.inputs(np.random.default_rng(0), 40, 4)
    with pool_of([layer], expert_memory=budget, misses="upload") as pool:
        assert_close(jmo.apply_experts(pool, 0, *call), layer(*call))
        assert pool.placement().sum() == pool.plan.slots
        assert pool.plan.device_bytes == min(records, 32) * pool.plan.record_bytes <= budget
        if device.platform == "gpu":
            assert sum(array.nbytes for array in pool.binding().owner.arrays) == pool.plan.device_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(("host", "misses"), [("all", "auto"), ("offloaded", "upload")])
def test_slots_and_records_past_4_gib(host, misses):
    """Slots hold 4.7 GiB of the 9.4 GiB, and the last layer's come last."""
    shape, rng = ExpertShape(100, 2048, 512, "bfloat16"), np.random.default_rng(0)
    layers, chosen = random_layers(shape, 16), np.int32([0, 1, 48, 49, 50, 51, 98, 99])
    few = Layer(*(np.stack([part[expert] for expert in chosen]) for part in layers[-1]))
    calls = [few.inputs(rng, tokens, 8) for tokens in (1, 40)]
    with jmo.ExpertPool(resident=0.5, host=host, misses=misses, policy=Scripted(), layers=16) as pool:
        for matrices in layers:
            pool.add_layer(*matrices, layout="out_in")
        places = pool.binding().owner.pool.places().astype(np.int64)
        for kind in (places[places % 2 == 0], places[places % 2 == 1]):
            assert np.ptp(kind) > 1 << 32
        outputs = []
        for moves in ([], [(1599, 1549), (1598, 0), (1550, 1500)]):
            swap(pool, *moves)
            outputs.append([np.asarray(jmo.apply_experts(pool, 15, x, chosen[ids], w)) for x, ids, w in calls])
            for expert in chosen.tolist():
                assert_same_bits(pool.expert_weights(15, expert)[2], layers[15][2][expert])
    for call, before, after in zip(calls, *outputs, strict=True):
        assert_close(before, few(*call))
        assert_same_bits(before, after)
