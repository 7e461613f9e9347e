"""host="disk": the device, RAM and the disk hold different experts, and a miss to the disk is read in pieces."""

import functools
import threading

import jax
import numpy as np
import pytest
from support.packings import random_packed
from support.probes import on_disk
from support.reference import assert_close, assert_same_bits, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertShape, plan_pool

GIB = 1 << 30


def mapped(path, array):
    """The same array in a file, at an offset that direct reads cannot start from."""
    path.write_bytes(bytes(36) + array.tobytes())
    return np.memmap(path, np.uint8, "r", 36).view(array.dtype).reshape(array.shape)


def records_of(pool):
    pool.start()
    record = np.empty(pool.plan.record_bytes, np.uint8)
    pool.binding().owner.pool.read_record(1, record.ctypes.data)
    return record


@pytest.mark.parametrize("packing", ["q4_k", "iq2_xxs", "fp8", "uint8", "nvfp4", "gptq4", "bfloat16"])
def test_a_record_read_in_pieces_is_the_one_packed_whole(device, tmp_path, packing):
    """Gate and up have two pieces or more. All but GGUF's types have ragged rows, and some share scales across rows."""
    rng, hidden, width = np.random.default_rng(0), 2048, {"q4_k": 512, "iq2_xxs": 512, "gptq4": 384}.get(packing, 288)
    layer, parts, stored = random_layer(rng, 2, hidden, width, "bfloat16", biases=True), [], []
    for name in "gate", "up", "down":
        parts.append(part := getattr(layer, name))
        if packing == "bfloat16":
            stored.append(mapped(tmp_path / name, part))
            continue
        parts[-1], _ = random_packed(rng, packing, *part.shape)
        arrays = {key: value for key, value in vars(parts[-1]).items() if isinstance(value, np.ndarray)}
        stored.append(jmo.Packed(packing, **{key: mapped(tmp_path / (name + key), a) for key, a in arrays.items()}))
    records = []
    for host, matrices in ("all", parts), ("disk", stored), ("disk", parts):
        with jmo.ExpertPool(slots=0, host=host, threads=1) as pool:
            pool.add_layer(*matrices, layout="out_in", **layer.biases)
            records.append(records_of(pool))
    assert records[0].tobytes() == records[1].tobytes() == records[2].tobytes()


def test_ram_follows_the_policys_scores_and_no_bit_changes(device, tmp_path):
    rng = np.random.default_rng(0)
    layer = random_layer(rng, 96, 64, 64)
    x, _, weights = layer.inputs(rng, 1, 4)
    hot = np.arange(72, 96, dtype=np.int32)  # They start on disk, and only RAM and the slots together hold them.
    steps = [rng.permutation(hot)[None, :4] for _ in range(120)]
    with pool_of([layer], resident=1) as pool:
        apply = jax.jit(functools.partial(jmo.apply_experts, pool, 0))
        expected = [np.asarray(apply(x, ids, weights)) for ids in steps]
    memory = 52 * 3 * layer.gate[0].nbytes
    with pool_of([on_disk(tmp_path / "experts", layer)], slots=8, host="disk", host_memory=memory) as pool:
        apply, kept = jax.jit(functools.partial(jmo.apply_experts, pool, 0)), pool.cached().sum()
        assert (
            16 <= kept == 96 - 8 - pool.plan.on_disk <= 32
            and not pool.cached()[0, hot].any()
            and pool.plan.host_bytes <= memory
        )
        for ids, wanted in zip(steps, expected, strict=True):
            assert_same_bits(np.asarray(apply(x, ids, weights)), wanted)
            pool.step()
            pool.wait()
        stats = pool.stats()
        assert (pool.cached() ^ pool.placement())[0, hot].all() and pool.cached().sum() == kept
        assert stats.bytes_read == len(hot) * pool.plan.record_bytes and stats.swaps > 0 == stats.hosted_calls


def test_ram_for_every_expert_without_a_slot_leaves_the_disk_alone(faults):
    rng = np.random.default_rng(0)
    layer = random_layer(rng, 32, 64, 64)
    with pool_of([layer], slots=8, host="disk", host_memory="1GiB", policy="lru", timeout=5) as pool:
        apply = jax.jit(functools.partial(jmo.apply_experts, pool, 0))
        pool.start()
        faults.hold_reads = True
        for tokens in [1] * 20 + [40]:
            assert np.isfinite(apply(*layer.inputs(rng, tokens, 4))).all()
            pool.step()
        pool.wait()
        assert (pool.cached() ^ pool.placement()).all() and pool.stats().swaps > 0
        assert pool.plan.host_records == 24 + pool.plan.swap_staging + pool.plan.upload_staging + core.FEWEST_PASSING


@pytest.mark.parametrize("watchdog", [False, True])
def test_a_slow_read_is_waited_for_and_one_past_the_limit_fails_by_name(faults, watchdog):
    """The first takes longer than a kernel may wait on a card that drives a display."""
    faults.watchdog, layer = watchdog, random_layer(np.random.default_rng(0), 64, 64, 64)
    pool, (x, _, weights) = (
        pool_of([layer], slots=2, host="disk", timeout=1),
        layer.inputs(np.random.default_rng(1), 1, 2),
    )

    @jax.jit
    def run(ids):  # Enough calls for a GPU to capture them.
        return sum(jmo.apply_experts(pool, 0, x, ids + 2 * step, weights) for step in range(6))

    ids = np.int32([[0, 1]])
    run(ids).block_until_ready()
    faults.hold_reads = True
    threading.Timer(0.4, setattr, (faults, "hold_reads", False)).start()
    assert_close(run(ids + 20), sum(layer(x, ids + 20 + 2 * step, weights) for step in range(6)))
    faults.hold_reads = True
    assert np.isnan(run(ids + 40)).all()
    faults.hold_reads = False
    with pytest.raises(jmo.PoolError, match="a read from disk did not finish in 1 s"):
        pool.close()


def test_records_of_each_size_share_the_ram_without_padding():
    mixture = [("iq2_xxs", "iq2_xxs", "q2_k")] * 20 + [("q4_k",) * 3] * 20
    shape = ExpertShape(256, 4096, 2048, "bfloat16", packing=mixture)
    plan = plan_pool(shape, 40, gpu=True, resident=0.25, host="disk", host_memory=40 * GIB)
    assert 39.9 * GIB < plan.host_bytes <= 40 * GIB
    assert plan.host_records * shape.mean_record_bytes(40) > 0.99 * plan.host_bytes
