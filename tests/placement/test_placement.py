"""Policies and profiles in a live pool."""

import jax
import numpy as np
import pytest
from support.reference import HOSTS, assert_close, pool_of, random_layer

import jax_moe_offload as jmo


@pytest.fixture
def layers():
    rng = np.random.default_rng(0)
    return [random_layer(rng, hidden=64) for _ in range(6)]


def choose(pool, layers, layer, ids):
    """Runs and checks a call with these ids [tokens, k]."""
    ids = np.array(ids, np.int32)
    call = np.ones((len(ids), 64), np.float32), ids, np.ones(ids.shape, np.float32)
    assert_close(jmo.apply_experts(pool, layer, *call), layers[layer](*call))


def settle(pool):
    pool.step()
    pool.wait()
    return [np.flatnonzero(row).tolist() for row in pool.placement()]


def test_threshold_swaps_once_the_margin_is_passed(device, layers):
    """The counters of experts 5 and 0 go 0.5 : 0.47, which is within the margin, and then 0.75 : 0.23."""
    with pool_of(layers[:2], slots=3, policy=jmo.Threshold(alpha=0.5, epsilon=0.1)) as pool:
        for _ in range(4):
            choose(pool, layers, 1, [[0]])
        assert settle(pool) == [[0, 1], [0]]
        choose(pool, layers, 1, [[5]])
        assert settle(pool) == [[0, 1], [0]]
        choose(pool, layers, 1, [[5]])
        assert settle(pool) == [[0, 1], [5]]
        assert (pool.stats().hits, pool.stats().misses, pool.stats().swaps) == (4, 2, 1)


def test_threshold_keeps_four_swaps_in_flight_and_one_to_a_layer(faults, layers):
    with pool_of(layers, slots=12, misses="cpu", policy="threshold") as pool:
        for layer in range(6):
            for _ in range(1 + layer):
                choose(pool, layers, layer, [[7, 6]])
        faults.hold_copies = True
        for _ in range(5):
            pool.step()
        assert pool.placement()[:, :2].all()
        faults.hold_copies = False
        pool.wait()
        assert [np.flatnonzero(row).tolist() for row in pool.placement()] == [[0, 1]] * 2 + [[1, 6]] * 4


@pytest.mark.parametrize(("policy", "survive"), [("adaptive", True), ("lru", False)])
def test_decodes_hot_experts_survive_a_long_prompt(device, layers, policy, survive):
    with pool_of(layers[:1], slots=2, policy=policy) as pool:
        for _ in range(40):
            choose(pool, layers, 0, [[6, 7]])
            placement = settle(pool)
        assert placement == [[6, 7]]
        for _ in range(4):
            choose(pool, layers, 0, np.arange(1024).reshape(512, 2) % 6)
            placement = settle(pool)
        assert (placement == [[6, 7]]) == survive


@pytest.mark.parametrize("host", HOSTS)
def test_a_profile_gives_a_warm_start(device, layers, host, tmp_path):
    def misses(pool):
        for _ in range(10):
            choose(pool, layers, 0, [[7, 7, 7]])
            choose(pool, layers, 1, [[3, 5, 6]])
        return pool.stats().misses

    with pool_of(layers[:2], slots=4, host=host, policy="static") as pool:
        assert misses(pool) == 60
        pool.save_profile(tmp_path / "profile.json")
    with pool_of(layers[:2], slots=4, host=host, profile=tmp_path / "profile.json") as pool:
        assert misses(pool) == 0
        assert pool.stats().swaps == 0


@pytest.mark.parametrize("count", [1, 3])
def test_a_profile_of_another_model_is_refused(device, layers, tmp_path, count):
    with pool_of(layers[:2], slots=4) as pool:
        pool.save_profile(tmp_path / "profile.json")
    with pytest.raises(ValueError, match=r"profile.*2 layers"):
        pool_of(layers[:count], slots=4, profile=tmp_path / "profile.json").start()


class Latest:
    """Gives the lowest resident expert's slot to the one chosen last."""

    def reset(self, layers, experts, scores):
        self.shape, self.seen = (layers, experts), []

    def observe(self, usage):
        self.seen += usage.expert.tolist()

    def propose(self, resident, busy, limit):
        if not self.seen or resident.flat[self.seen[-1]] or busy.any():
            return []
        return [(self.seen[-1], np.flatnonzero(resident)[0])]

    def scores(self):
        return np.zeros(self.shape)


def test_a_users_policy_sees_the_routing_and_moves_slots_between_layers(device, layers):
    policy = Latest()
    with pool_of(layers[:2], slots=2, policy=policy) as pool:
        choose(pool, layers, 0, [[2, -1]])
        choose(pool, layers, 1, [[0, 4]] * 20)
        assert settle(pool) == [[], [0, 4]]
        assert policy.seen == [2] + [8, 12] * 20


@pytest.mark.parametrize(
    ("propose", "message"),
    [(lambda *_: [(0, 7)], "expert 0.*cannot come in"), (lambda resident, *_: resident.fill(True), "read-only")],
)
def test_a_policys_mistake_raises_and_harms_nothing(device, layers, propose, message):
    policy = Latest()
    with pool_of(layers[:1], slots=1, policy=policy) as pool:
        policy.propose = propose
        with pytest.raises(ValueError, match=message):
            pool.step()
        del policy.propose
        choose(pool, layers, 0, [[0, 7]])
        assert settle(pool) == [[7]]


def test_shrinking_keeps_the_hottest_without_a_recompile(device, layers):
    x, ids, weights = np.ones((1, 64), np.float32), np.int32([[5, 6]]), np.ones((1, 2), np.float32)
    with pool_of(layers[:1], resident=1.0) as pool:
        step = jax.jit(lambda ids: jmo.apply_experts(pool, 0, x, ids, weights))
        step(ids).block_until_ready()
        pool.shrink(0.25)
        assert np.flatnonzero(pool.placement()).tolist() == [5, 6]
        assert_close(step(ids + 1), layers[0](x, ids + 1, weights))
        assert (step._cache_size(), pool.stats().misses) == (1, 1)
