"""The thread that steps a pool beside a GPU's decode loop. These run it on either backend."""

import threading
import time
import types

import numpy as np
import pytest
from support.probes import wait_for
from support.reference import Churn, assert_same_bits, pool_of, random_layer

from jax_moe_offload import PoolError, apply_experts
from jax_moe_offload.pool import stepper as module
from jax_moe_offload.pool.stepper import Stepper


@pytest.fixture
def layer(device, monkeypatch):
    monkeypatch.setattr(module, "is_gpu", lambda device: True)
    return random_layer(np.random.default_rng(0))


def test_swaps_land_during_a_token_and_stop_after_it(layer):
    call = layer.inputs(np.random.default_rng(1), 2, 4)
    with pool_of([layer], slots=4, policy=Churn()) as pool, Stepper(pool) as stepper:
        expected = np.asarray(apply_experts(pool, 0, *call))
        for token in range(1, 6):
            with stepper.token():
                assert_same_bits(apply_experts(pool, 0, *call), expected)
                wait_for(lambda least=5 * token: pool.stats().swaps >= least)
            stepper.rest()
            swaps = pool.stats().swaps
            time.sleep(0.01)
            assert pool.stats().swaps == swaps


@pytest.mark.parametrize("tokens", [1, 1000])
def test_a_policys_error_reaches_the_loop(layer, tokens):
    policy, done = Churn(), 0
    policy.propose = lambda *_: 1 / 0
    with pool_of([layer], slots=4, policy=policy) as pool, pytest.raises(ZeroDivisionError), Stepper(pool) as stepper:
        while done < tokens:
            with stepper.token():
                wait_for(lambda: stepper._failure)
            done += 1
    assert done == 1


def test_a_failed_call_is_named_before_its_token_is_read(layer):
    with pytest.raises(PoolError, match="a fault"), pool_of([layer], slots=4) as pool, Stepper(pool) as stepper:
        with stepper.token():
            pool.binding().owner.pool.fail("a fault")
        pytest.fail("the token came through")


def test_an_interrupt_leaves_no_thread(layer):
    with pool_of([layer], slots=4, policy=Churn()) as pool:
        with pytest.raises(KeyboardInterrupt), Stepper(pool) as stepper, stepper.token():
            raise KeyboardInterrupt
        assert not any(thread.name.startswith("moe-stepper") for thread in threading.enumerate())


@pytest.mark.parametrize("resident", [0.5, 1])
def test_it_steps_seldom_only_while_every_expert_is_resident(layer, monkeypatch, resident):
    pauses = []
    monkeypatch.setattr(module, "time", types.SimpleNamespace(sleep=lambda s: (pauses.append(s), time.sleep(s))))
    with pool_of([layer], resident=resident) as pool, Stepper(pool) as stepper, stepper.token():
        wait_for(lambda: pauses)
        assert (pauses[0] > module.POLL_SECONDS) == (resident == 1)
        pool.shrink(0.25)
        wait_for(lambda: pauses[-1] == module.POLL_SECONDS)
