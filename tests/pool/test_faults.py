"""Slow and failed copies, refused pinning, and workers that stall or throw, all injected through the backend."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.probes import Scripted, assert_experts_intact, eventually, every_expert, swap
from support.reference import HOSTS, ROUTES, Churn, assert_close, assert_same_bits, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.native import card

TIMEOUT = 1.5


@pytest.fixture
def layer():
    return random_layer(np.random.default_rng(0))


def resident(pool):
    return np.flatnonzero(pool.placement()).tolist()


def has_watchdog(device):
    return device.platform == "gpu" and card.device_profile(device).watchdog


def assert_right(pool, layer, tokens=1):
    call = every_expert(layer, tokens)
    assert_close(jmo.apply_experts(pool, 0, *call), layer(*call))


def assert_failed_for_good(pool, layer, step, reason, tmp_path):
    """`step` was compiled before the failure."""
    assert np.isnan(step()).all()
    methods = [pool.check, pool.step, pool.wait, pool.stats, pool.placement, lambda: pool.expert_weights(0, 0)]
    methods += [lambda: pool.save_profile(tmp_path / "profile.json"), lambda: assert_right(pool, layer), pool.close]
    for method in methods:
        with pytest.raises(jmo.PoolError, match=reason):
            method()
    with pool_of([layer], slots=2) as other:
        assert_right(other, layer)


def compiled(pool, call):
    """Six calls in a row, which is enough for a GPU to capture them. It has run twice."""

    @jax.jit
    def run(x, ids, weights):
        for _ in range(6):
            x = x + 0.01 * jmo.apply_experts(pool, 0, x, ids, weights)
        return x

    for _ in range(2):
        assert np.isfinite(run(*call)).all()
    return lambda: run(*call)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("misses", ROUTES)
def test_a_swap_at_every_step_with_late_copies_into_nan(faults, layer, misses, host):
    calls = [every_expert(layer, tokens) for tokens in (1, 2, 20)]
    expected = [layer(*call) for call in calls]
    with pool_of([layer], slots=4, misses=misses, host=host, policy=Churn()) as pool:
        pool.start()
        faults.copy_delay_us, outputs = 200, []
        while len(outputs) < 30 or pool.stats().swaps < 20:
            outputs.append(jmo.apply_experts(pool, 0, *calls[len(outputs) % 3]))
            pool.step()
            jax.block_until_ready(outputs[-3:-2])
        for step, y in enumerate(outputs):
            assert_close(y, expected[step % 3])


@pytest.mark.parametrize("host", HOSTS)
def test_a_slow_call_keeps_the_slots_that_it_is_reading(faults, layer, host):
    """Swaps go on from this thread while another's calls are inside the experts that they evict."""
    with pool_of([layer], slots=4, misses="cpu", host=host, policy=Churn()) as pool:
        calls = [every_expert(layer, tokens) for tokens in (1, 20)]
        expected = [np.asarray(jmo.apply_experts(pool, 0, *call)) for call in calls]
        faults.piece_delay_us, faults.copy_delay_us, outputs = 500, 1, []
        device = pool.device

        def run():
            with jax.default_device(device):
                outputs.extend(np.asarray(jmo.apply_experts(pool, 0, *calls[step % 2])) for step in range(8))

        thread = threading.Thread(target=run)
        thread.start()
        while thread.is_alive():
            pool.step()
            time.sleep(0.0002)
        assert len(outputs) == 8 and pool.stats().swaps > 0
    for step, y in enumerate(outputs):
        if step % 2 and device.platform == "gpu":  # A large call shared between two processors rounds differently.
            assert_close(y, expected[1])
        else:
            assert_same_bits(y, expected[step % 2])


@pytest.mark.parametrize("host", HOSTS)
def test_an_unfinished_swap_blocks_nothing_and_wait_gives_up(faults, layer, host):
    with pool_of([layer], slots=2, misses="cpu", host=host, policy=Scripted(), timeout=TIMEOUT) as pool:
        assert_right(pool, layer)
        faults.hold_copies, pool.policy.moves = True, [(7, 0)]
        for _ in range(3):
            pool.step()
            assert_right(pool, layer)
        if host == "all":
            with pytest.raises(jmo.PoolError, match=f"no swap made progress in {TIMEOUT} s"):
                pool.wait()
        assert resident(pool) == [0, 1]
        faults.hold_copies = False
        pool.wait()
        assert resident(pool) == [1, 7]
        assert_right(pool, layer)


@pytest.mark.parametrize(("host", "copy"), [("all", 0), ("offloaded", 0), ("offloaded", 1), ("disk", 0), ("disk", 1)])
def test_a_failed_copy_cancels_only_its_swap(faults, layer, host, copy):
    """The second copy is the write-back."""
    with pool_of(
        [layer], slots=2, host=host, host_memory="1GiB" if copy and host == "disk" else None, policy=Scripted()
    ) as pool:
        pool.start()
        faults.copy_delay_us = 300
        for _ in range(10):  # More than there are spare slots, so a leak would show.
            faults.copies_until_failure = copy
            with pytest.warns(RuntimeWarning, match=r"swap was cancelled.*injected"):
                swap(pool, (7, 0))
            assert resident(pool) == [0, 1]
        assert_right(pool, layer)
        swap(pool, (7, 0), (6, 1))
        assert (resident(pool), pool.stats().swaps, pool.stats().failed_swaps) == ([6, 7], 2, 10)
        assert_right(pool, layer, 20)
        assert_experts_intact(pool, [layer])


@pytest.mark.parametrize(("host", "tokens"), [("disk", 20), ("all", 20), ("offloaded", 20)])
def test_a_failed_upload_fails_the_pool(faults, layer, tmp_path, host, tokens):
    pool = pool_of([layer], slots=2, host=host, misses="upload")
    step = compiled(pool, every_expert(layer, tokens))
    faults.copy_delay_us, faults.copies_until_failure = 300, 1
    assert np.isnan(step()).all()
    assert_failed_for_good(pool, layer, step, "a copy failed: injected", tmp_path)


@pytest.mark.parametrize(("host", "pins"), [("all", 0), ("all", 1), ("all", 3), ("offloaded", 3), ("disk", 1)])
def test_refused_pinning_warns_once_and_changes_no_bit(device, faults, layer, host, pins):
    """The first pin is the mailboxes', without which no call can be captured."""
    calls = [every_expert(layer, tokens) for tokens in (1, 20)]
    with pool_of([layer] * 3, slots=6, host=host) as pool:
        expected = [np.asarray(jmo.apply_experts(pool, 0, *call)) for call in calls]
    faults.pins_until_refusal = pins + has_watchdog(device)
    with pytest.warns(RuntimeWarning) as warnings, pool_of([layer] * 3, slots=6, host=host, policy=Churn()) as pool:
        for call, wanted in zip(calls * 3, expected * 3, strict=True):
            assert_same_bits(np.asarray(jmo.apply_experts(pool, 0, *call)), wanted)
            pool.step()
            pool.wait()
    assert [("refused to pin" in str(warning.message)) for warning in warnings] == [True]
    assert pool.stats().hosted_calls == (3 if pins else 6) and pool.stats().swaps > 0
    assert jnp.arange(4).sum() == 6


@pytest.mark.parametrize("host", ["all", "offloaded"])
@pytest.mark.parametrize("misses", ["auto", "cpu", "upload"])
def test_a_device_that_sees_host_memory_at_other_addresses_keeps_the_fast_path(faults, layer, host, misses):
    """As under WSL2."""
    call = every_expert(layer, 1)
    with pool_of([layer], resident=1.0) as pool:
        expected = np.asarray(jmo.apply_experts(pool, 0, *call))
    faults.shift_addresses = True
    with pool_of([layer] * 3, slots=6, host=host, misses=misses, policy=Churn()) as pool:
        for step in range(30):
            assert_same_bits(np.asarray(jmo.apply_experts(pool, step % 3, *call)), expected)
            pool.step()
        pool.wait()
    assert pool.stats().hosted_calls == 0 < min(pool.stats().swaps, pool.stats().misses)


@pytest.mark.parametrize("host", ["all", "offloaded"])
def test_a_pool_with_nothing_to_pin_still_captures(device, layer, host, recwarn):
    with pool_of([layer], resident=1.0, host=host) as pool:
        assert_right(pool, layer)
        assert pool.stats().hosted_calls == 0
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    ("fault", "reason"), [("hold_workers", "no progress in 1.5 s"), ("workers_throw", "worker failed: injected")]
)
def test_a_worker_that_stalls_or_throws_fails_the_pool_in_time(faults, layer, tmp_path, fault, reason, tokens):
    pool = pool_of([layer], slots=0, misses="cpu", threads=3, timeout=TIMEOUT)
    step = compiled(pool, every_expert(layer, tokens))
    faults.piece_delay_us = 2000  # Without a GPU the caller helps, and must leave the workers some.
    setattr(faults, fault, True)
    started = time.monotonic()
    if has_watchdog(pool.device):  # Until the limit, calls then do without the workers.
        eventually(lambda: np.isnan(step()).all())
    assert np.isnan(step()).all()
    for _ in range(20):  # Were each of these 120 calls to wait out the limit, it would take three minutes.
        assert np.isnan(step()).all()
    assert time.monotonic() - started < TIMEOUT + 10
    faults.piece_delay_us = 0
    setattr(faults, fault, False)  # The late reply arrives now.
    assert_failed_for_good(pool, layer, step, reason, tmp_path)


def test_a_failure_in_the_last_step_is_raised_on_leaving(faults, layer):
    with (
        pytest.raises(jmo.PoolError, match="worker failed: injected"),
        pool_of([layer], slots=0, misses="cpu", threads=3) as pool,
    ):
        step = compiled(pool, every_expert(layer))
        faults.piece_delay_us, faults.workers_throw = 2000, True
        _never_awaited = step()


def test_workers_that_wake_late_answer_the_right_calls(faults, layer):
    rng = np.random.default_rng(1)
    calls = [layer.inputs(rng, 1, 4) for _ in range(12)]
    with pool_of([layer], slots=2, misses="cpu", threads=3) as pool:
        jmo.apply_experts(pool, 0, *calls[-1]).block_until_ready()
        faults.piece_delay_us, faults.hold_workers = 200, True
        release = threading.Timer(0.3, setattr, (faults, "hold_workers", False))
        release.start()
        for call, y in [(call, jmo.apply_experts(pool, 0, *call)) for call in calls]:
            assert_close(y, layer(*call))
        release.join()


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_limit_is_on_time_without_progress(device, faults, tokens):
    if tokens == 1 and has_watchdog(device):
        pytest.skip("under a watchdog, a captured call does not wait so long")
    layer = random_layer(np.random.default_rng(0), experts=128, hidden=64)
    with pool_of([layer], slots=0, misses="cpu", threads=1, timeout=TIMEOUT) as pool:
        assert_right(pool, layer, tokens)
        threads = 2 if pool.device.platform == "gpu" and tokens > 16 else 1  # A hosted call's own thread helps.
        faults.piece_delay_us, started = 4500 * threads, time.monotonic()  # For each of 384 matrices.
        assert_right(pool, layer, tokens)
        assert time.monotonic() - started > TIMEOUT
