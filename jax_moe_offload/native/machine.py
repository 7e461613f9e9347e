"""The cores, instructions and RAM that this process may use. In a container they are less than the host has."""

import os
from collections.abc import Iterator
from pathlib import Path

from jax_moe_offload.checks import check_choice
from jax_moe_offload.native import core

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_read(group / "cpu.max").partition(" ")[::2] for group in _groups("")]
    quotas += [(_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")) for group in _groups("cpu")]
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit() and period.isdigit()]
    return max(1, min([cores, *limits]))


def default_threads(gpu: bool) -> int:
    """Beside a GPU, two cores stay free for Python and for XLA's launches: with one, decode is slower."""
    return max(1, usable_cores() - 2) if gpu else usable_cores()


def cpu_tier() -> str:
    """The best tier of CPU kernels that this processor runs, unless `JMO_CPU_TIER` names another."""
    tier = os.environ.get("JMO_CPU_TIER") or core.cpu_tiers()[0]
    check_choice("JMO_CPU_TIER", tier, core.cpu_tiers())
    return tier


def usable_memory() -> int:
    limits = [_read(group / "memory.max") for group in _groups("")]
    limits += [_read(group / "memory.limit_in_bytes") for group in _groups("memory")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of each one above it. Version 2's controller is ""."""
    lines = [line.split(":", 2) for line in _read(OWN_CGROUPS).splitlines()]
    own = Path(next((path for _, controllers, path in lines if controller in controllers.split(",")), "/"))
    for group in (own, *own.parents):
        yield CGROUPS / controller / group.relative_to("/")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
