"""Any order of calls, steps, waits, faults, saves and a close keeps the promises."""

import os
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.probes import assert_experts_intact
from support.reference import HOSTS, ROUTES, Churn, assert_close, assert_same_bits, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.native import core
from jax_moe_offload.placement import POLICIES

EXAMPLES = int(os.environ.get("JMO_TEST_EXAMPLES", "4"))  # for each route and store
EXPERTS, TOP_K = 6, 3
LAYERS = [random_layer(np.random.default_rng(index), EXPERTS, 40, 24) for index in range(2)]


class Machine(RuleBasedStateMachine):
    def __init__(self, faults, folder, **options):
        super().__init__()
        self.faults, self.profile, self.options = faults, folder / "profile.json", options
        self.pool, self.saved = None, False
        self.calls, self.pending, self.answers = 0, [], {}

    @initialize(slots=st.sampled_from([4, 1, 7, 11, 0, 12]), policy=st.sampled_from(["churn", *POLICIES]))
    def open(self, slots, policy):
        self.faults.copy_delay_us = 0
        self.slots, self.chosen, self.slots_seen = slots, 0, set()
        options = {"policy": Churn() if policy == "churn" else policy, "profile": self.profile if self.saved else None}
        self.pool = pool_of(LAYERS, slots=slots, **options, **self.options)
        self.decode(4)

    def call(self, tokens):
        """Leaves the call running. Ids repeat, some are out of range, and every sixth call has the same inputs."""
        self.calls += 1
        layer, rng = self.calls % 2, np.random.default_rng(self.calls % 6)
        x, _, weights = LAYERS[layer].inputs(rng, tokens, TOP_K)
        ids = rng.integers(-1, EXPERTS + 1, weights.shape, np.int32)
        y = jmo.apply_experts(self.pool, layer, x, ids, weights)
        self.pending.append(((self.calls % 6, tokens), y, LAYERS[layer](x, ids, weights)))
        self.chosen += np.count_nonzero((ids >= 0) & (ids < EXPERTS))

    @rule(tokens=st.sampled_from([17, 16, 1, 0, 90]), calls=st.sampled_from([4, 1]), stepping=st.booleans())
    def prompt(self, tokens, calls, stepping):
        for _ in range(calls):
            self.call(tokens)
            if stepping:
                self.pool.step()

    @rule(steps=st.sampled_from([8, 3]))
    def decode(self, steps):
        for _ in range(steps):
            self.call(1)
            self.pool.step()

    @rule()
    def step(self):
        self.pool.step()

    @rule()
    def wait(self):
        self.pool.wait()
        assert self.pool.placement().sum() == self.slots

    @rule(most=st.sampled_from([1000, 50, 0]))
    def delay_copies(self, most):
        self.faults.copy_delay_us = most

    @rule(copy=st.integers(0, 2))
    def fail_a_swaps_copy(self, copy):
        self.wait()
        self.call(1)  # The policy then has something to propose.
        self.check_outputs()  # A call's own upload must not take the failure, which would be the end of the pool.
        self.faults.copies_until_failure = copy
        self.pool.step()
        self.pool.wait()
        self.faults.copies_until_failure = -1

    @rule()
    def save_profile(self):
        self.pool.save_profile(self.profile)
        self.saved = True

    @rule()
    def check_outputs(self):
        for key, y, expected in self.pending:
            assert_close(y, expected)
            if self.is_exact(tokens=key[1]):
                assert_same_bits(y, self.answers.setdefault(key, y))
        self.pending.clear()
        stats = self.pool.stats()
        assert stats.hits + stats.misses == self.chosen

    @rule()
    def no_expert_is_lost(self):
        assert_experts_intact(self.pool, LAYERS)

    @rule(slots=st.sampled_from([5, 2, 9, 0, 12]), policy=st.sampled_from(["churn", *POLICIES]))
    def close_and_reopen(self, slots, policy):
        self.pool.close()
        self.check_outputs()
        with pytest.raises(jmo.PoolError, match="closed"):
            self.pool.step()
        self.open(slots, policy)

    @invariant()
    def each_slot_has_one_owner_within_the_budget(self):
        placement, plan = self.pool.placement().ravel(), self.pool.plan
        places = self.pool.binding().owner.pool.places()
        np.testing.assert_array_equal(places % 2 == 0, placement)
        owned = places[places != core.ON_DISK]
        assert len(set(owned.tolist())) == len(owned)
        self.slots_seen.update(places[placement].tolist())
        assert self.slots <= placement.sum() <= len(self.slots_seen) <= plan.slots + plan.swap_staging

    def is_exact(self, tokens):
        two_processors = self.options["misses"] == "cpu" and self.pool.device.platform == "gpu"
        return self.options["misses"] != "numpy" and (tokens <= core.EXACT_TOKENS or not two_processors)

    def teardown(self):
        self.faults.copies_until_failure = -1
        if self.pool is not None:
            with self.pool:
                self.check_outputs()
                self.no_expert_is_lost()
                self.wait()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("misses", ROUTES)
def test_state_machine(faults, tmp_path, misses, host):
    limits = settings(
        max_examples=EXAMPLES, stateful_step_count=25, deadline=None, database=None, suppress_health_check=HealthCheck
    )

    @seed(f"{misses} {host}")
    def machine():
        return Machine(faults, tmp_path, misses=misses, host=host, host_memory="1MiB" if host == "disk" else None)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a swap was cancelled.*injected")
        run_state_machine_as_test(machine, settings=limits)
