"""How much memory a model may use, and what to say when that is too little."""

from typing import NamedTuple

import jax

from jax_moe_offload.pool.loader import free_device_memory
from jax_moe_offload.sizes import format_size, parse_size

_USABLE_SHARE = 0.98  # of what JAX's allocator has free, which is not all in one piece


class Limit(NamedTuple):
    size: int
    subject: str  # such as "gpu_memory=1GiB"
    remedy: str  # has `{}` where the size that would work goes


def device_limit(device: jax.Device, gpu_memory: int | str | None) -> Limit | None:
    """`gpu_memory` if JAX's allocator can honour it, or else what the allocator has, if it says."""
    free = free_device_memory(device)
    subject = f"the {format_size(free or 0)} that JAX has free on the GPU"
    remedy = "raise XLA_PYTHON_CLIENT_MEM_FRACTION (0.75 by default) before JAX starts, so that it has over {}"
    if gpu_memory is None:
        return None if free is None else Limit(int(free * _USABLE_SHARE), subject, remedy)
    limit = budget_limit(gpu_memory)
    if free is not None and limit.size > free:
        raise ValueError(
            f"{limit.subject} is more than {subject}; lower it, or {remedy.format(format_size(limit.size))}"
        )
    return limit


def budget_limit(gpu_memory: int | str) -> Limit:
    budget = parse_size("gpu_memory", gpu_memory)
    return Limit(budget, f"gpu_memory={format_size(budget)}", "raise gpu_memory to {}")
