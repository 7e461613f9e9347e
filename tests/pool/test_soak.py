"""A long decode loop that runs ahead, with as many swaps as steps. Races in the map or the mailbox show here."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.probes import MIB, resident_bytes
from support.reference import Churn, assert_close, pool_of, random_layer

import jax_moe_offload as jmo

LAYERS, TOP_K, BATCHES = 2, 8, 32
# One dispatch holds several decode steps, or else Python would set the pace and the device would seldom be busy.
STEPS_PER_DISPATCH = 8


def decoder(pool):
    @jax.jit
    def decode(x, ids, weights):
        outputs = []
        for step in range(STEPS_PER_DISPATCH):
            y = x[step]
            for layer in range(LAYERS):
                y = jmo.apply_experts(pool, layer, y, ids[step, layer], weights)
            outputs.append(y)
        return jnp.stack(outputs)

    return decode


def device_bytes(device):
    return (device.memory_stats() or {}).get("bytes_in_use", 0)


@pytest.mark.parametrize(("host", "misses"), [("all", "auto"), ("offloaded", "cpu"), ("disk", "upload")])
def test_soak(device, host, misses):
    on_gpu = device.platform == "gpu"
    goal = 2_000 if not on_gpu else 10_000 if host == "disk" else 100_000
    experts, rng = 1024 if on_gpu else 128, np.random.default_rng(0)
    layers = [random_layer(rng, experts, 64, 64, "bfloat16", biases=True) for _ in range(LAYERS)]
    x = rng.standard_normal((BATCHES, STEPS_PER_DISPATCH, 1, 64), np.float32)
    ids = rng.integers(0, experts, (BATCHES, STEPS_PER_DISPATCH, LAYERS, 1, TOP_K), np.int32)
    weights = rng.uniform(0.2, 0.5, (1, TOP_K)).astype(np.float32)
    batches = jax.device_put([(*batch, weights) for batch in zip(x, ids, strict=True)])

    with pool_of(layers, resident=1.0) as pool:
        decode = decoder(pool)
        expected = [np.asarray(decode(*batch)) for batch in batches]
    assert_close(expected[0][0], layers[1](layers[0](x[0, 0], ids[0, 0, 0], weights), ids[0, 0, 1], weights))

    memory = experts // 2 * 3 * layers[0].up[0].nbytes if host == "disk" else None  # for half of the misses
    with pool_of(layers, resident=0.5, host=host, host_memory=memory, misses=misses, policy=Churn(moves=64)) as pool:
        decode, in_flight = decoder(pool), collections.deque()
        dispatched, warm = 0, None

        def check_oldest():
            index, y = in_flight.popleft()
            assert np.asarray(y).tobytes() == expected[index % BATCHES].tobytes(), f"dispatch {index} differs"

        while dispatched * STEPS_PER_DISPATCH < goal or pool.stats().swaps < goal:
            assert dispatched < 2 * goal, "swaps have stopped"
            in_flight.append((dispatched, decode(*batches[dispatched % BATCHES])))
            dispatched += 1
            pool.step()
            if len(in_flight) > 2:
                check_oldest()
            if dispatched == goal // STEPS_PER_DISPATCH // 5:
                warm = resident_bytes(), device_bytes(device)
        while in_flight:
            check_oldest()
        pool.wait()
        assert resident_bytes() - warm[0] < 16 * MIB
        assert device_bytes(device) - warm[1] < MIB
        stats = pool.stats()
        assert pool.placement().mean() == 0.5
    assert stats.hits + stats.misses == dispatched * STEPS_PER_DISPATCH * LAYERS * TOP_K
    assert 0.3 < stats.hit_rate < 0.7
    assert (decode._cache_size(), stats.failed_swaps, stats.lost_calls) == (1, 0, 0)
    assert stats.hosted_calls == 0 and (stats.bytes_read > 0) == (host == "disk")
