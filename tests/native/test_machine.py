"""Workers and memory follow what a container allows, not what its host has."""

import os

import pytest

import jax_moe_offload as jmo
from jax_moe_offload.native import machine
from jax_moe_offload.native.hardware import describe_hardware


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Puts the process in the control group /pod/job of a host with 64 cores, and writes that group's files."""
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def write(files):
        for name, text in {"own": "4:cpu,cpuacct:/pod/job\n3:memory:/pod/job\n0::/pod/job", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "9000000 100000"}, 64),
        ({"pod/cpu.max": "350000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ({"other/cpu.max": "100000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/pod/job/cpu.cfs_quota_us": "250000", "cpu/pod/job/cpu.cfs_period_us": "50000"}, 5),
    ],
)
def test_workers_follow_the_quota(limit, device, files, cores):
    limit(files)
    assert machine.usable_cores() == cores
    assert jmo.ExpertPool().options.threads == (cores if device.platform == "cpu" else max(1, cores - 2))


def test_workers_follow_the_affinity_mask(limit, monkeypatch):
    limit({"cpu.max": "800000 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 40, 41})
    assert machine.usable_cores() == 3


@pytest.mark.parametrize("name", ["memory.max", "pod/memory.max", "memory/pod/job/memory.limit_in_bytes"])
def test_memory_follows_the_lowest_limit(limit, name):
    limit({"pod/job/memory.max": "max", "memory/memory.limit_in_bytes": str(1 << 62), name: "123456789"})
    assert machine.usable_memory() == 123456789


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 900 * 1024),
        ({"pod/memory.max": "500000", "pod/memory.current": "450000"}, 50000),
        (
            {
                "pod/job/memory.max": "500000",
                "pod/job/memory.current": "450000",
                "pod/job/memory.stat": "anon 100000\nfile 350000\nshmem 50000\nactive_file 1000\ninactive_file 299000",
            },
            350000,
        ),
        (
            {
                "memory/pod/memory.limit_in_bytes": "500000",
                "memory/pod/memory.usage_in_bytes": "450000",
                "memory/pod/memory.stat": "inactive_file 7\ntotal_inactive_file 20000",
            },
            70000,
        ),
    ],
)
def test_available_memory_counts_cached_files_and_not_other_programs(limit, tmp_path, monkeypatch, files, available):
    monkeypatch.setattr(machine, "MEMINFO", tmp_path / "meminfo")
    limit({"meminfo": "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable: 900 kB\nHugePages_Total: 0", **files})
    assert machine.available_memory() == available


def test_a_folder_is_in_ram_if_its_nearest_mount_is(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "MOUNTS", tmp_path / "mounts")
    machine.MOUNTS.write_text(f"/dev/a / ext4 rw 0 0\ntmpfs {tmp_path} tmpfs rw 0 0\n/dev/b {tmp_path}/b xfs rw 0 0\n")
    assert [machine.is_in_ram(tmp_path / name) for name in ("..", "a/deep", "b/deep")] == [False, True, False]


def test_a_chosen_cpu_tier_is_the_one_used_and_reported(monkeypatch):
    monkeypatch.setenv("JMO_CPU_TIER", "portable")
    pool = jmo.ExpertPool()
    assert pool.options.cpu_tier == describe_hardware(pool.device)["cpu_tier"] == "portable"
    monkeypatch.setenv("JMO_CPU_TIER", "sse2")
    with pytest.raises(ValueError, match=r"JMO_CPU_TIER='sse2'.*portable"):
        jmo.ExpertPool()
