"""Pools beside garbage collection, `close()`, threads, `fork` and the end of the process."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.probes import assert_experts_intact, eventually, every_expert, finish, start_python
from support.reference import HOSTS, ROUTES, Churn, assert_close, pool_of, random_layer

import jax_moe_offload as jmo


@pytest.fixture
def layer():
    return random_layer(np.random.default_rng(0))


def compile_steps(pool, layer):
    """Programs of three shapes, each long enough to be captured, with their arguments and answers."""

    def step(x, ids, weights):
        return sum(jmo.apply_experts(pool, 0, x, ids, weights * share) for share in (0.1, 0.15, 0.2, 0.25, 0.3))

    calls = [every_expert(layer, tokens) for tokens in (1, 4, 20)]
    return [(jax.jit(step).lower(*call).compile(), call, layer(*call)) for call in calls]


def is_closed(native_pool):
    gc.collect()
    try:
        native_pool.check()
    except jmo.PoolError:
        return True
    return False


@jax.jit
def slowly(x):
    """Returns x after a while, so that what is dispatched behind it has not begun."""
    square = jax.lax.fori_loop(0, 150, lambda _, a: jnp.tanh(a @ a), jnp.full((384, 384), x.ravel()[0]))
    return jnp.where(square.sum() > 1e30, 0, x)


@pytest.mark.parametrize("misses", ["auto", "numpy"])
def test_programs_keep_a_pool_alive_and_it_is_freed_after_them(device, layer, misses):
    pool = pool_of([layer], slots=3, misses=misses)
    steps, native_pool = compile_steps(pool, layer), pool.binding().owner.pool
    del pool
    assert not is_closed(native_pool)
    time.sleep(0.05)
    for _ in range(3):
        for step, call, expected in steps:
            assert_close(step(*call), expected)
    del steps, step
    eventually(lambda: is_closed(native_pool))


def test_a_dropped_pool_finishes_its_calls_and_is_then_freed(device, layer):
    x, ids, weights = every_expert(layer)
    pool = pool_of([layer], slots=3)
    native_pool = pool.binding().owner.pool
    jmo.apply_experts(pool, 0, slowly(x), ids, weights).block_until_ready()
    gc.collect()
    y = jmo.apply_experts(pool, 0, slowly(slowly(x)), ids, weights)
    del pool
    gc.collect()
    assert_close(y, layer(x, ids, weights))
    eventually(lambda: is_closed(native_pool))


@pytest.mark.parametrize("misses", ["auto", "numpy"])
def test_close_lets_dispatched_calls_finish_and_later_ones_give_no_answer(device, layer, misses):
    pool = pool_of([layer], slots=3, misses=misses, policy=Churn())
    steps = compile_steps(pool, layer)
    outputs = [(step(slowly(x), *routing), expected) for step, (x, *routing), expected in steps]
    pool.step()
    pool.close()
    pool.close()
    for y, expected in outputs:
        assert_close(y, expected)
    with pool_of([layer], slots=3) as successor:  # It may well get the same addresses.
        successor.start()
        for step, call, _ in steps * 2:
            try:
                y = np.asarray(step(*call))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "pool is closed" in str(error)
            else:  # A graph replays without its host code, and so cannot raise.
                assert device.platform == "gpu" and np.isnan(y).all()
    for method in (pool.check, pool.step, pool.wait, pool.placement, lambda: jmo.apply_experts(pool, 0, *call)):
        with pytest.raises(jmo.PoolError, match=r"closed.*new one"):
            method()
    assert pool.stats().hits + pool.stats().misses == 5 * 25 * 8


@pytest.mark.parametrize(("misses", "host"), [*((route, "offloaded") for route in ROUTES), ("auto", "disk")])
def test_threads_share_a_pool(device, layer, misses, host):
    def work(seed):
        rng = np.random.default_rng(seed)
        with jax.default_device(device):
            for step in range(30):
                call = layer.inputs(rng, 20 if step % 5 == 0 else 2, 4)
                y = jmo.apply_experts(pool, 0, *call)
                pool.step()
                assert_close(y, layer(*call))
            pool.wait()
            assert_experts_intact(pool, [layer])

    with pool_of([layer], slots=3, misses=misses, host=host, policy=Churn()) as pool, ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
        stats = pool.stats()
    assert stats.hits + stats.misses == 3 * (6 * 20 + 24 * 2) * 4 and stats.swaps > 0


def entries(folder):
    return set(os.listdir(f"/proc/self/{folder}"))


def cpu_seconds(threads):
    fields = [Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split() for thread in threads]
    return sum(int(row[11]) + int(row[12]) for row in fields) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize("host", HOSTS)
def test_an_idle_pool_sleeps_and_a_closed_one_leaves_no_thread_or_file(device, layer, host):
    call = every_expert(layer)
    with pool_of([layer], slots=3, host=host) as pool:  # JAX starts its own threads and opens its own files.
        jmo.apply_experts(pool, 0, *call).block_until_ready()
    threads, files = entries("task"), entries("fd")
    with pool_of([layer], slots=3, host=host, misses="cpu", threads=4, policy=Churn()) as pool:
        pool.step()
        time.sleep(0.05)  # The loader's threads end.
        threads, files = entries("task") - threads, entries("fd") - files
        jmo.apply_experts(pool, 0, *call).block_until_ready()
        pool.step()
        time.sleep(0.2)
        threads &= entries("task")
        before = cpu_seconds(threads)
        time.sleep(0.5)
        assert len(threads) >= 3 and cpu_seconds(threads) - before < 0.1
        assert_close(jmo.apply_experts(pool, 0, *call), layer(*call))
    eventually(lambda: not threads & entries("task"))
    assert len(files & entries("fd")) <= 1  # The listing's own.


PROLOGUE = """
import atexit, os, sys
import jax

# A forked child runs this library's exit handlers but not JAX's, which crash in one.
parent = os.getpid()
atexit.register(lambda: os.getpid() == parent or os._exit(7))

import numpy as np
import jax_moe_offload as jmo
from support.reference import Churn, pool_of, random_layer

faults, real = jmo.native.core.Faults(), jmo.native.backend_for
jmo.native.backend_for = lambda device: faults.wrap(real(device))
layer = random_layer(np.random.default_rng(0), hidden=512, width=256)
x, ids, weights = layer.inputs(np.random.default_rng(0), 8, 4)
pool = pool_of([layer], slots=3, threads=3, policy=Churn(), misses=sys.argv[1], timeout=2)
step = jax.jit(lambda x: jax.numpy.tanh(jmo.apply_experts(pool, 0, x, ids, weights)))
step(x).block_until_ready()
print("ready", flush=True)
"""

ENDINGS = {
    "steps never awaited, after a forked child has exited": """
if (child := os.fork()) == 0:
    pool.close()
    sys.exit()
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert np.isfinite(step(x)).all()
for _ in range(200):
    x = step(x)
    pool.step()
""",
    "stalled workers and copies": """
faults.hold_copies = faults.hold_workers = True
faults.piece_delay_us = 1000
pool.step()
x = step(x)
""",
    "interrupted": """
with pool:
    while True:
        x = step(x)
        pool.step_until(x)
""",
}


@pytest.mark.parametrize(
    ("ending", "misses"), [*((ending, "cpu") for ending in ENDINGS), (next(iter(ENDINGS)), "numpy")]
)
def test_the_process_ends(device, ending, misses):
    process = start_python(device, "-c", PROLOGUE + ENDINGS[ending], misses)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    if ending == "interrupted":
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    finish(process, seconds=25, status=-signal.SIGINT if ending == "interrupted" else 0)
