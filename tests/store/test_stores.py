"""The stores: RAM without duplicates, and files read in place."""

import os
import shutil
import subprocess
import tempfile
import time

import jax
import numpy as np
import pytest
from support import DATA
from support.probes import (
    Scripted,
    assert_experts_intact,
    every_expert,
    finish,
    memory_growth,
    on_disk,
    run_all,
    start_python,
    swap,
)
from support.reference import HOSTS, Churn, Layer, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.bench.stack import random_layers
from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertShape, loader


@pytest.fixture
def layer():
    return random_layer(np.random.default_rng(0), dtype="bfloat16")


@pytest.mark.parametrize("options", [{"resident": 0.75}, {"slots": 48}, {"slots": 48, "layers": 4}])
def test_offloaded_keeps_no_duplicates_even_while_loading(device, layer, options):
    """Without a GPU the slots are RAM too. Duplicates would add 48 records."""
    shape = ExpertShape(16, 2048, 512, "bfloat16")
    layers = random_layers(shape, 4)
    with pool_of([layer], slots=3, host="offloaded") as pool:
        run_all(pool, layer)  # The runtime's own first allocations are not the pool's.
    with memory_growth() as growth, jmo.ExpertPool(host="offloaded", threads=2, **options) as pool:
        for matrices in layers:
            pool.add_layer(*matrices, layout="out_in")
        pool.start()
    plan = pool.plan
    assert plan.host_records == 16 + plan.swap_staging
    planned = plan.host_bytes + (plan.device_bytes if device.platform == "cpu" else 0)
    assert 8 * shape.record_bytes < growth.peak < planned + 16 * shape.record_bytes


@pytest.mark.parametrize("host", HOSTS)
def test_thousands_of_swaps_with_failures_lose_no_byte(faults, host):
    rng = np.random.default_rng(0)
    layers = [random_layer(rng, 24, 64, 64, "float16") for _ in range(2)]
    for layer in layers:  # Any bits at all, NaN payloads included.
        for array in (layer.gate, layer.up, layer.down):
            array.view(np.uint16)[:] = rng.integers(0, 1 << 16, array.shape)
    with pool_of(layers, slots=20, host=host, policy=Churn(moves=20)) as pool:
        pool.start()
        with pytest.warns(RuntimeWarning, match=r"old placement stands.*injected"):
            while pool.stats().swaps < 2000:
                faults.copies_until_failure = int(rng.integers(30))
                pool.step()
                pool.wait()
        faults.copies_until_failure = -1
        stats = pool.stats()
        assert stats.failed_swaps > 20 and pool.placement().sum() == 20
        assert stats.bytes_swapped == stats.swaps * pool.plan.record_bytes * (2 if host == "offloaded" else 1)
        assert_experts_intact(pool, layers)


@pytest.mark.parametrize("misses", ["cpu", "upload"])
@pytest.mark.parametrize("offset", [0, 1, 1234, 4094, (1 << 32) + 6])
def test_a_mapped_file_is_read_in_place(device, layer, tmp_path, monkeypatch, offset, misses):
    stored = on_disk(tmp_path / "experts", layer, offset)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # A copy would have nowhere to go.
    with pool_of([stored], slots=0, host="disk", misses=misses) as pool:
        del stored
        assert run_all(pool, layer).bytes_read == 8 * pool.plan.record_bytes
        assert_experts_intact(pool, [layer])
    (tmp_path / "experts").unlink()


def test_a_store_that_nearly_fills_the_ram_loads_past_the_page_cache(device, tmp_path, monkeypatch):
    """A matrix takes two reads, from an odd offset."""
    layer, opened, real = random_layer(np.random.default_rng(0), 1, 1088, 1024), [], core.File
    stored = on_disk(tmp_path / "experts", layer, 1236)
    monkeypatch.setattr(core, "File", lambda path, cached: opened.append(cached) or real(path, cached))
    for copies in 3, 1.5:
        monkeypatch.setattr(loader, "free_ram", lambda needed, _, copies=copies: int(copies * needed))
        with pool_of([stored], slots=0) as pool:
            assert_experts_intact(pool, [layer])
    assert opened == [True, False]


@pytest.mark.parametrize("host", HOSTS)
def test_a_file_replaced_after_mapping_is_not_mistaken_for_the_map(device, layer, tmp_path, host):
    stored = on_disk(tmp_path / "experts", layer)
    on_disk(tmp_path / "newer", random_layer(np.random.default_rng(1), dtype="bfloat16"))
    os.replace(tmp_path / "newer", tmp_path / "experts")
    with pool_of([stored], slots=2, host=host) as pool:
        run_all(pool, layer)


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize(
    ("options", "copies", "waits"),
    [({"host": "disk"}, 1, 0), ({"host": "disk", "grouped_uploads": False}, 3, 3), ({"host": "all"}, 1, 0)],
)
def test_copies_and_waits_for_each_missed_expert(device, layer, tmp_path, tokens, options, copies, waits):
    stored = on_disk(tmp_path / "experts", layer, 1234)
    options = options | ({"host_memory": "1GiB"} if options["host"] == "disk" else {})
    with pool_of([stored], slots=2, misses="upload", policy="static", **options) as pool:
        stats = run_all(pool, layer, tokens)
    queued = 6 * copies * stats.hosted_calls  # A captured call queues none.
    assert stats.hosted_calls == (tokens > 1 or "grouped_uploads" in options)
    assert (stats.uploads, stats.copies, stats.waits) == (6, queued, 6 * waits)
    assert (stats.bus_wait_seconds > 0) == (waits > 0)


@pytest.mark.parametrize("kind", ["converted", "padded", "transposed", "biased", "interleaved"])
def test_tensors_that_need_work_are_converted_as_they_are_read(device, tmp_path, monkeypatch, kind):
    sizes = {"hidden": 50, "width": 7} if kind == "padded" else {}
    layer = random_layer(np.random.default_rng(0), dtype="bfloat16", biases=kind == "biased", **sizes)
    stored = on_disk(tmp_path / "experts", layer, 10, transposed=kind == "transposed")
    if kind == "interleaved":
        layer, stored = (Layer(x.gate[:, ::2], x.gate[:, 1::2], x.down[:, :, :32]) for x in (layer, stored))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with jmo.ExpertPool(slots=2, host="disk", misses="upload", threads=2) as pool:
        stored.add_to(pool, dtype="float32" if kind == "converted" else None)
        assert run_all(pool, layer).bytes_read == 6 * pool.plan.record_bytes


def test_arrays_in_memory_go_to_a_file_that_leaves_no_trace(device, layer, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    copy = Layer(layer.gate.copy(), layer.up.copy(), layer.down.copy())
    with pool_of([copy], slots=2, host="disk") as pool:
        copy.gate[:] = np.nan
        assert run_all(pool, layer).bytes_read > 0
        assert not list(tmp_path.glob("jax-moe-offload*"))


@pytest.mark.parametrize("cached", [False, True])
def test_host_memory_caches_the_disk(device, tmp_path, cached):
    layer = random_layer(np.random.default_rng(0), experts=64)
    record = 3 * layer.gate[0].nbytes
    with pool_of(
        [on_disk(tmp_path / "experts", layer)], slots=0, host="disk", host_memory=64 * record * cached
    ) as pool:
        assert (64 - pool.cached().sum()) * record == run_all(pool, layer).bytes_read > 0
        again = run_all(pool, layer).bytes_read
        assert pool.plan.host_bytes <= (64 if cached else 20) * record
    assert again == 0 if cached else again >= 44 * record


def test_a_short_read_cancels_a_swap_and_a_later_read_is_fresh(device, layer, tmp_path):
    path = tmp_path / "experts"
    with pool_of([on_disk(path, layer)], slots=2, host="disk", policy=Scripted()) as pool:
        pool.start()
        whole, status = path.read_bytes(), path.stat()
        os.truncate(path, len(whole) - 100)
        for _ in range(10):  # More than there are spare slots or staging entries.
            with pytest.warns(RuntimeWarning, match="experts ends before byte"):
                swap(pool, (7, 0))
        assert np.flatnonzero(pool.placement()).tolist() == [0, 1]
        path.write_bytes(whole)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        swap(pool, (7, 0))
        assert np.flatnonzero(pool.placement()).tolist() == [1, 7]
        run_all(pool, layer)


@pytest.mark.parametrize("misses", ["cpu", "upload", "numpy"])
def test_a_short_read_fails_a_call_by_name(device, layer, tmp_path, misses):
    path = tmp_path / "experts"
    pool = pool_of([on_disk(path, layer)], slots=2, host="disk", misses=misses)
    pool.start()
    os.truncate(path, path.stat().st_size - 100)
    assert np.isnan(np.asarray(jmo.apply_experts(pool, 0, *every_expert(layer)), np.float32)).all()
    with pytest.raises(jmo.PoolError, match="experts ends before byte"):
        pool.close()


def overwrite(path, how):
    status, other = path.stat(), bytes(reversed(path.read_bytes()))
    time.sleep(0.02)  # A file's times have ticks of up to 10 ms.
    with path.open("r+b") as file:
        file.seek(len(other) // 3 if how == "one weight" else 0)
        file.write(b"\x01\x02" if how == "one weight" else other)
    if how == "keeping the mtime":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("how", "misses"), [("whole", "cpu"), ("whole", "numpy"), ("one weight", "upload"), ("keeping the mtime", "cpu")]
)
def test_a_file_that_is_overwritten_fails_a_call_by_name(device, layer, tmp_path, how, misses):
    pool = pool_of([on_disk(tmp_path / "experts", layer)], slots=2, host="disk", misses=misses)
    pool.start()
    overwrite(tmp_path / "experts", how)
    assert np.isnan(np.asarray(jmo.apply_experts(pool, 0, *every_expert(layer)), np.float32)).all()
    with pytest.raises(jmo.PoolError, match="experts was written to while in use"):
        pool.close()


def test_a_file_may_be_moved_replaced_or_removed_while_in_use(device, layer, tmp_path):
    path = tmp_path / "experts"
    with pool_of([on_disk(path, layer)], slots=2, host="disk") as pool:
        pool.start()
        time.sleep(0.02)
        path.chmod(0o400)
        path.rename(tmp_path / "moved").unlink()
        path.write_bytes(b"another model")
        assert run_all(pool, layer).bytes_read > 0


@pytest.mark.parametrize("host", ["all", "offloaded"])
def test_a_layer_that_fails_to_load_leaves_the_pool_usable(device, layer, tmp_path, host):
    damaged = on_disk(tmp_path / "experts", layer)
    os.truncate(tmp_path / "experts", 3 * layer.gate.nbytes - 100)
    with pool_of([layer], resident=0.5, host=host, policy=Churn()) as pool:
        with pytest.raises(jmo.PoolError, match="experts ends before byte"):
            damaged.add_to(pool)
        assert layer.add_to(pool) == 1
        pool.step()
        pool.wait()
        assert pool.placement().sum() == 8
        assert_experts_intact(pool, [layer, layer])


REFUSED = """
import ctypes, sys
import numpy as np
from support.reference import pool_of, random_layer
from support.probes import on_disk, run_all

layer = random_layer(np.random.default_rng(0))
for name in ("refuses-open", "refuses-read"):
    with pool_of([on_disk(f"{sys.argv[1]}/{name}", layer, 1236)], slots=2, host="disk", misses="upload") as pool:
        assert run_all(pool, layer).bytes_read == 6 * pool.plan.record_bytes
print(*(ctypes.c_int.in_dll(ctypes.CDLL(None), name).value for name in ("refused_opens", "refused_reads")))
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_file_system_that_refuses_direct_io(tmp_path):
    source, library = DATA / "refuse_direct_io.c", tmp_path / "refuse.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-o", library, source], check=True)
    process = start_python(jax.devices("cpu")[0], "-c", REFUSED, tmp_path, LD_PRELOAD=str(library))
    opens, reads = map(int, finish(process).split())
    assert opens == 1 and 1 <= reads < 24  # It gives up on the first refusal, and does not try all 24 tensors.
