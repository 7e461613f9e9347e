"""The cores and RAM that this process may use, which in a container are less than the host has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [line.split() for line in _limits("cpu.max")]
    quotas += zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False)  # type: ignore[arg-type]
    return min([cores, *(max(1, math.floor(int(quota) / int(period))) for quota, period in quotas if quota.isdigit())])


def default_threads(gpu: bool) -> int:
    """Beside a GPU, two cores stay free for Python and for XLA's launches: with one, decode is slower."""
    return max(1, usable_cores() - 2) if gpu else usable_cores()


def usable_memory() -> int:
    limits = [*_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _limits(name: str) -> Iterator[str]:
    """The contents of the file `name` in this process's control group and in each one above it."""
    own = next((line[3:] for line in _read(Path("/proc/self/cgroup")).splitlines() if line.startswith("0::")), "/")
    for group in (Path(own), *Path(own).parents):
        if text := _read(CGROUPS / group.relative_to("/") / name):
            yield text


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
