"""Shares a memory budget between dense weights, cache, scratch and the pool, from the config alone."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.generation.buckets import MOST_SEQUENCES, cache_capacity, chunk_size
from jax_moe_offload.generation.limits import Limit
from jax_moe_offload.generation.steps import HEAD_TOKENS
from jax_moe_offload.models import Decoder
from jax_moe_offload.native.machine import usable_memory
from jax_moe_offload.pool import PoolPlan, plan_pool
from jax_moe_offload.pool.budget import minimum_memory
from jax_moe_offload.sizes import format_size

_GPU_WORKSPACE_BYTES = 64 * 2**20  # for cuBLAS, and the allocator's rounding
_SAMPLING_COPIES = 10  # of the logits, while top-p sorts them


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where a model's memory goes. Without a GPU, the device's memory is RAM."""

    gpu: bool
    dtype: np.dtype
    expert_format: str
    max_context: int
    max_batch: int
    dense_bytes: int
    cache_bytes: int
    scratch_bytes: int
    pool: PoolPlan
    limit_bytes: int | None  # what the device's part had to fit in

    @property
    def device_bytes(self) -> int:
        return self.dense_bytes + self.cache_bytes + self.scratch_bytes + self.pool.device_bytes

    @property
    def ram_bytes(self) -> int:
        return self.pool.host_bytes + (0 if self.gpu else self.device_bytes)

    def as_json(self) -> dict[str, Any]:
        pool = {name: getattr(self.pool, name) for name in ("slot_bytes", "staging_bytes", "host_bytes")}
        return vars(self) | {
            "dtype": self.dtype.name,
            "device_bytes": self.device_bytes,
            "ram_bytes": self.ram_bytes,
            "pool": vars(self.pool) | pool,
        }

    def __str__(self) -> str:
        sizes = {
            "dense": self.dense_bytes,
            "cache": self.cache_bytes,
            "scratch": self.scratch_bytes,
            "pool": self.pool.device_bytes,
        }
        packing = "" if self.expert_format == self.dtype.name else f" with {self.expert_format} experts"
        return (
            f"{self.pool.slots} of {self.pool.experts} experts resident, in {self.dtype}{packing};"
            f" device {format_size(self.device_bytes)}"
            f" ({', '.join(f'{name} {format_size(size)}' for name, size in sizes.items())});"
            f" host {format_size(self.pool.host_bytes)}"
        )


def make_plan(
    decoder: Decoder,
    dtype: np.dtype,
    max_context: int,
    *,
    max_batch: int = 1,
    quantize: str | None = None,
    gpu: bool,
    limit: Limit | None,
    pool_options: dict[str, Any],
) -> tuple[Plan, dict[str, Any]]:
    """Returns a plan that fits the device, and the budget that gives `ExpertPool` its part of it."""
    max_context = check_count("max_context", max_context, 1, 2**24)
    max_batch = check_count("max_batch", max_batch, 1, MOST_SEQUENCES)
    sizes = [weight.nbytes(dtype) for weight in jax.tree.leaves(decoder.weights())]
    cache = cache_bytes(decoder, dtype, max_batch, max_context)
    scratch = max(scratch_bytes(decoder, dtype, batch, max_context) for batch in range(1, max_batch + 1))
    if gpu:
        scratch += max(sizes) + _GPU_WORKSPACE_BYTES  # As it compiles, XLA times its kernels on operands of full size.

    mlps = decoder.sparse_mlps
    shape = decoder.expert_shape(dtype, quantize)
    given = {name: value for name, value in pool_options.items() if name in ("expert_memory", "slots", "resident")}
    hosting = {name: value for name, value in pool_options.items() if name in ("host", "host_memory")}
    budget = given
    if not given and limit is not None:
        budget = {"expert_memory": max(limit.size - sum(sizes) - cache - scratch, minimum_memory(shape))}
    elif not given and not gpu and hosting.get("host", "all") != "all" and "host_memory" not in hosting:
        budget = {"expert_memory": usable_memory() // 2}  # These slots duplicate nothing in RAM.

    pool = plan_pool(shape, len(mlps), gpu=gpu, **budget, **hosting)
    plan = Plan(
        gpu, dtype, shape.format, max_context, max_batch, sum(sizes), cache, scratch, pool, limit and limit.size
    )
    if limit is not None and plan.device_bytes > limit.size:
        smaller, remedy = " or ".join(["max_context", *given]), limit.remedy.format(format_size(plan.device_bytes))
        raise ValueError(f"{limit.subject} is too little for this plan: {plan}. Lower {smaller}, or {remedy}")
    return plan, budget


def check_ram(plan: Plan) -> None:
    if plan.ram_bytes > usable_memory():
        raise ValueError(
            f"this plan needs {format_size(plan.ram_bytes)} of RAM, and the machine allows "
            f"{format_size(usable_memory())}: {plan}."
            ' Use host="offloaded", host="disk" or quantize, or lower max_context'
        )


def check_batch(plan: Plan, decoder: Decoder, batch: int, positions: int) -> None:
    """More sequences than `max_batch` may run if they are short, or if the budget has room to spare."""
    if batch <= plan.max_batch:
        return
    if batch > MOST_SEQUENCES:
        raise ValueError(f"{batch} prompts are too many for one batch; give up to {MOST_SEQUENCES} at a time")
    sizes = decoder, plan.dtype, batch, cache_capacity(batch, positions, plan.max_context)
    needed = cache_bytes(*sizes) + scratch_bytes(*sizes) + _GPU_WORKSPACE_BYTES * plan.gpu
    spare = usable_memory() - plan.ram_bytes if plan.limit_bytes is None else plan.limit_bytes - plan.device_bytes
    if needed > (room := plan.cache_bytes + plan.scratch_bytes + spare):
        raise ValueError(
            f"a batch of {batch} sequences of up to {positions} tokens needs {format_size(needed)} of cache and"
            f" scratch, and the budget leaves {format_size(room)}; give fewer prompts at a time, or"
            f" load with max_batch={batch}"
        )


def cache_bytes(decoder: Decoder, dtype: np.dtype, batch: int, capacity: int) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(decoder.state(batch, capacity, dtype)))


def scratch_bytes(decoder: Decoder, dtype: np.dtype, batch: int, capacity: int) -> int:
    """For the largest chunk of a prompt, and for logits as they are made or sampled."""
    logits = 4 * max(2 * HEAD_TOKENS, _SAMPLING_COPIES * batch) * decoder.vocabulary
    return decoder.scratch_bytes(batch, chunk_size(capacity, batch), capacity, dtype) + logits
