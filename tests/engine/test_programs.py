"""The fixed set of programs: nothing compiles twice, no buffer moves, and a decode step has few arguments."""

import gc
import threading
import time
import weakref
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lru_cache import LRUCache
from support.checkpoints import SMALL_CONFIGS
from support.probes import wait_for
from support.reference import pool_of, random_layer

from jax_moe_offload import load
from jax_moe_offload.bench.compiling import compilations, disk_cache, random_requests
from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.readback import Readback
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.engine import compiler
from jax_moe_offload.engine.programs import Key
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.engine.state import STEPS_AHEAD
from jax_moe_offload.loading.setup import Setup

PROMPT = np.arange(5, dtype=np.int32)
KERNEL_SIZES = dict(hidden_size=192, head_dim=64, linear_num_key_heads=1, linear_num_value_heads=2)
KERNEL_SIZES |= dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4, vocab_size=256)


def distinct_tensor(name, shape):
    """So that one weight's address cannot stand for another's."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return (noise * (shape[-1] ** -0.5 if len(shape) > 1 else 1)).astype(jnp.bfloat16)


def checkpoint(**changes):
    found = random_checkpoint(
        {"model_type": "qwen3_5_moe", **SMALL_CONFIGS["qwen3_5_moe"], **KERNEL_SIZES, **changes}, None
    )
    found.tensors.read = distinct_tensor
    return found


@pytest.fixture
def driver(device):
    layers = dict(num_hidden_layers=6, layer_types=["linear_attention", "full_attention"] * 3)
    setup = Setup.of(checkpoint(**layers), None, None, 64, None, 1, {"resident": 0.5, "device": device})
    model = setup.load(lambda *_: None)
    with model.pool:
        yield Driver(model, setup.plan.layout)


def test_after_warm_up_no_request_compiles(device):
    with load(checkpoint(), resident=0.5, max_context=200, max_batch=8, device=device) as llm:
        with compilations() as seen:
            llm.warm_up(wait=False)
        assert seen
        programs = llm._engine._programs()
        assert Key("decode", 2) in programs.missing(programs.every_key())
        wait_for(lambda: not programs.missing([Key("score")]))  # It is compiled while the engine is idle.
        llm.warm_up()
        requests = random_requests(200, 170, 256)
        with compilations() as seen:
            streams = [llm.stream(one.prompt, one.max_new_tokens, **vars(one.sampling)) for one in requests]
            for stream in streams[:150]:
                stream.start()
            answers = [stream.result() for stream in streams]
            llm.score([PROMPT, requests[0].prompt]), llm.logits(PROMPT)
        assert not seen
        assert sum(answer.cached_tokens > 0 for answer in answers) > 10


def test_a_model_loaded_again_finds_every_program_on_disk(device, tmp_path):
    def answer(llm):
        return llm.generate(PROMPT, 6, 1.0, seed=0).token_ids

    jax.clear_caches()  # A program that an earlier test left in memory would never reach this folder.
    events = []
    jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event.rpartition("/")[2]))
    try:
        with disk_cache(str(tmp_path)), load(checkpoint(), max_context=64, device=device) as first:
            expected, compiled = answer(first), events.count("cache_misses")
            jax.clear_caches()
            with load(checkpoint(), resident=0.5, max_context=100, device=device) as second:
                first.close()  # The second must not run on the first one's pool.
                events.clear()
                assert answer(second) == expected
    finally:
        jax.monitoring.unregister_event_listener(listener)
    assert compiled > 8 and events.count("cache_hits") > 8 and "cache_misses" not in events


def test_compiled_code_is_freed_with_its_model(device):
    def programs_after_a_load():
        with load(checkpoint(num_hidden_layers=2), max_context=64, device=device) as llm:
            llm.generate(PROMPT, 2)
        del llm
        gc.collect()
        return len(device.client.live_executables())

    assert programs_after_a_load() >= programs_after_a_load()  # The first also fills JAX's own caches.


@pytest.mark.filterwarnings("error:Error reading persistent")
def test_a_program_does_not_read_its_twin_from_disk_half_written(device, tmp_path, monkeypatch):
    writing, put = threading.Event(), LRUCache.put

    def put_slowly(cache, key, value):
        (entry := cache.path / f"{key}-cache").write_bytes(value[:8])
        writing.set()
        time.sleep(0.5)
        entry.unlink()
        put(cache, key, value)

    def source(is_second):
        def twin(x):
            assert not is_second or writing.wait(60)
            return x + 1

        return compiler.Source(twin, (jax.ShapeDtypeStruct((3,), jnp.int32),))

    x, sharding = jnp.arange(3), jax.sharding.SingleDeviceSharding(device)
    monkeypatch.setattr(LRUCache, "put", put_slowly)
    monkeypatch.setattr(compiler, "usable_cores", lambda: 2)
    with disk_cache(str(tmp_path)):
        programs = compiler.compile_all([source(False), source(True)], sharding, lambda *_: None)
    assert [program(x).tolist() for program in programs] == [[1, 2, 3]] * 2


def test_decode_moves_no_buffer_and_sends_nothing_to_the_device(driver):
    for sampling in (Sampling(), Sampling(1.0, top_p=0.9, logprobs=2)):
        places, requests = set(), [Request(PROMPT, 12, sampling, reuse=False)] * 3
        driver.step_seconds(requests)
        with driver.start(requests) as run:
            run.loop.step()
            while run.loop.scheduler.sequences():
                with jax.transfer_guard_host_to_device("disallow_explicit"):
                    run.loop.step()
                leaves = jax.block_until_ready(jax.tree.leaves(run.loop.runner.state))
                places.add(frozenset(leaf.unsafe_buffer_pointer() for leaf in leaves))
        assert len(places) == 1


def test_layers_share_programs_and_kernels_find_weights_by_address(driver):
    programs = driver.programs
    assert programs.kinds == [0, 1, 2, 1, 2, 1, 6]  # The first has no layer before it, and the last none of its own.
    (passed,) = programs[Key("decode", 1)].weights
    assert len(passed) <= len(jax.tree.leaves(programs.model.weights)) - 6 * 6


def test_a_listed_weight_lives_until_its_pool_is_closed(device):
    with pool_of([random_layer(np.random.default_rng(0))]) as pool:
        array = jnp.ones(8)
        pool.binding().owner.list_weight(array)
        alive = weakref.ref(array)
        del array
        gc.collect()
        assert alive() is not None
    gc.collect()
    assert alive() is None


def test_readback_keeps_its_order_in_a_few_buffers(device):
    increment, count = jax.jit(lambda count: count + 1, donate_argnums=0), jax.device_put(np.zeros(2, np.int32), device)
    copies, seen, places = Readback(count), [], set()
    for _ in range(20):
        copies.take(count := increment(count))
        if len(copies) > STEPS_AHEAD:
            seen.append(np.array(oldest := copies.oldest())[0])
            places.add(oldest.unsafe_buffer_pointer())
    assert seen == list(range(1, 21 - STEPS_AHEAD))
    assert len(places) == STEPS_AHEAD + 1
