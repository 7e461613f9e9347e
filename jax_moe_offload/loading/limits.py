"""How much memory a model may use, and what to say when that is too little."""

from typing import NamedTuple

import jax

from jax_moe_offload.native import machine
from jax_moe_offload.pool.device_memory import SLACK, device_memory
from jax_moe_offload.pool.host_memory import free_ram
from jax_moe_offload.sizes import format_size, parse_size

_USABLE_SHARE = 0.98  # of what JAX's allocator has free, which is not all in one piece
_RAM_MARGIN = 2 << 30  # for the compiler, the weights on their way in, and other programs
_TARGET_RAM_SHARE = 0.9  # of another machine's RAM; the rest is for that margin and its operating system


class Limit(NamedTuple):
    size: int
    subject: str  # such as "gpu_memory=1GiB"
    remedy: str  # may have `{}` where the size that would work goes
    lost_records: int = 0  # how many experts' worth of `size` may be lost to fragmentation


def device_limit(device: jax.Device, gpu_memory: int | str | None) -> Limit | None:
    """`gpu_memory` if the GPU can honour it, or else what JAX can allocate there."""
    limit = None if gpu_memory is None else budget_limit(gpu_memory)
    if (memory := device_memory(device)) is None:
        return limit
    subject = f"the {format_size(memory.free)} that JAX has free on the GPU"
    remedy = "raise XLA_PYTHON_CLIENT_MEM_FRACTION (0.75 by default) before JAX starts, so that it has over {}"
    if memory.crowded:
        remedy = "close other programs that use the GPU (nvidia-smi lists them), so that JAX has over {}"
    if limit is None:
        size = max(0, min(int(memory.free * _USABLE_SHARE), memory.free - SLACK))
        return Limit(size, subject, remedy, memory.regions)
    if limit.size > memory.free:
        raise ValueError(
            f"{limit.subject} is more than {subject}; lower it, or {remedy.format(format_size(limit.size))}"
        )
    return limit


def budget_limit(gpu_memory: int | str) -> Limit:
    budget = parse_size("gpu_memory", gpu_memory)
    return Limit(budget, f"gpu_memory={format_size(budget)}", "raise gpu_memory to {}")


def ram_limit(wanted: int) -> Limit:
    """What this machine can spare now. If that is less than `wanted`, pools that were dropped are freed first."""
    size = free_ram(wanted, margin=min(_RAM_MARGIN, machine.available_memory() // 4))
    subject = f"{format_size(size)} of this machine's {format_size(machine.usable_memory())} can be spared"
    return Limit(size, subject, "close other programs and models")


def target_ram_limit(ram: int | str) -> Limit:
    """What a machine with this much RAM installed can be expected to spare."""
    installed = parse_size("ram", ram)
    size = int(installed * _TARGET_RAM_SHARE)
    return Limit(size, f"{format_size(size)} of ram={format_size(installed)} can be spared", "plan for more RAM")
