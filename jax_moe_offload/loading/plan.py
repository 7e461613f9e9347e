"""Shares a memory budget between the dense weights and the arena, before any weight is read."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.engine.image_encoder import KEPT_BYTES
from jax_moe_offload.engine.layout import MOST_SEQUENCES, DraftsOption, Layout, nbytes
from jax_moe_offload.engine.reader import most_snapshots
from jax_moe_offload.engine.residence import SPARE_COPIES
from jax_moe_offload.engine.state import state_shapes
from jax_moe_offload.loading.limits import Limit
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.adapters import NO_ADAPTERS, AdapterSize
from jax_moe_offload.models.weights import TiledWeight
from jax_moe_offload.native.machine import usable_memory
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.pool import ExpertPool, PoolPlan, plan_pool
from jax_moe_offload.pool.budget import minimum_memory
from jax_moe_offload.pool.device_memory import SLACK
from jax_moe_offload.pool.pieces import Tenant
from jax_moe_offload.sizes import format_size, parse_size

MOST_CONTEXT = 2**24


class NoRoomError(ValueError):
    """A model does not fit. `changes` are the arguments of `load` with which it would, if any were found."""

    def __init__(self, message: str, changes: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.changes = changes or {}


class Spread(NamedTuple):
    """How many devices share out the experts, and how many devices of their mesh this process has."""

    shards: int
    devices: int

    @classmethod
    def of(cls, pool: ExpertPool) -> Self:
        return cls(1 if pool.mesh is None else pool.mesh.shape[pool.axis], len(pool.devices))


ONE_DEVICE = Spread(1, 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where a model's memory goes. Without a GPU, the device's memory is RAM.

    On a mesh, all but `ram_bytes` is for one of this process's `devices`: the one with the most experts.
    """

    gpu: bool
    dtype: np.dtype
    expert_format: str
    dense_bytes: int
    state_bytes: int  # what the engine keeps on the device besides pages
    pool: PoolPlan  # while no request runs
    limit_bytes: int | None  # what the device's part had to fit in
    layout: Layout
    host: str
    dense_format: str
    devices: int = 1
    adapter_bytes: int = 0
    encoder_bytes: int = 0  # RAM for the image encoder's weights, and for the latest images' embeddings

    @property
    def max_context(self) -> int:
        return self.layout.max_context

    @property
    def max_batch(self) -> int:
        return self.layout.pages // self.layout.sequence_pages

    @property
    def cache_tokens(self) -> int:
        """The most tokens that all requests together can have on the device."""
        return self.pool.arena.pages_beside(self.layout.least_scratch) * PAGE_TOKENS

    @property
    def cache_bytes(self) -> int:
        """The most that the cache takes. What it is not using, experts do."""
        return self.state_bytes + self.cache_tokens // PAGE_TOKENS * self.layout.page_bytes

    @property
    def scratch_bytes(self) -> int:
        """The most that a prompt borrows."""
        size = self.pool.arena.size
        return self.layout.most_scratch if size is None else min(self.layout.most_scratch, size)

    @property
    def resident_at_full_context(self) -> float:
        """The share of the experts that is resident while one request of `max_context` tokens is decoded."""
        classes = self.pool.arena.classes_beside(self.layout.sequence_pages, self.layout.idle_scratch)
        return sum(own.slots for own in classes) / self.pool.experts if self.pool.experts else 1.0

    @property
    def device_bytes(self) -> int:
        """The device's memory at the peak."""
        arena = self.pool.arena
        most = arena.bytes_with(self.layout.pages, self.layout.most_scratch)
        return self._outside_arena + (most if arena.size is None else min(most, arena.size))

    @property
    def least_device_bytes(self) -> int:
        """The least budget in which the model could both be idle and serve one request of `max_context` tokens."""
        arena, layout = self.pool.arena, self.layout
        full = arena.page_pieces(layout.sequence_pages) * arena.piece_bytes + layout.least_scratch
        return self._outside_arena + max(full, arena.bytes_with(0, layout.idle_scratch))

    @property
    def _outside_arena(self) -> int:
        return self.dense_bytes + self.adapter_bytes + self.state_bytes + self.pool.upload_bytes

    @property
    def prefix_bytes(self) -> int:
        """The most RAM for pages that have left the device."""
        return (self.layout.pages_in_ram + SPARE_COPIES) * self.layout.page_bytes

    def with_prefix_memory(self, size: int) -> Self:
        pages = max(0, size // self.layout.page_bytes - SPARE_COPIES)
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, pages_in_ram=pages))

    @property
    def snapshot_bytes(self) -> int:
        """The most RAM that the prefix cache takes, for a model whose state cannot be rewound."""
        if not self.layout.snapshots:
            return 0
        size = (self.layout.snapshots + 2 * most_snapshots(self.layout)) * self.layout.row_bytes
        return 1 << (size - 1).bit_length() if self.gpu else size  # XLA doubles its pinned memory as it grows.

    @property
    def ram_bytes(self) -> int:
        each = self.pool.host_bytes + self.snapshot_bytes + (0 if self.gpu else self.device_bytes)
        return self.devices * each + self.prefix_bytes + self.encoder_bytes

    def as_json(self) -> dict[str, Any]:
        names = "max_context", "max_batch", "cache_tokens", "resident_at_full_context"
        sizes = (f"{name}_bytes" for name in ("cache", "scratch", "device", "snapshot", "prefix", "ram"))
        pool = {name: value for name, value in vars(self.pool).items() if name != "arena"}
        return vars(self) | {
            **{name: getattr(self, name) for name in (*names, *sizes)},
            "dtype": self.dtype.name,
            "layout": vars(self.layout),
            "pool": pool,
        }

    def __str__(self) -> str:
        sizes = {
            "dense": self.dense_bytes,
            **({"adapters": self.adapter_bytes} if self.adapter_bytes else {}),
            "pool up to": self.pool.device_bytes,
            "cache up to": self.state_bytes + self.layout.sequence_pages * self.layout.page_bytes,
            "scratch from": self.layout.idle_scratch,
        }
        packing = "" if self.expert_format == self.dtype.name else f" with {self.expert_format} experts"
        each = f"on each of {self.devices} devices, " if self.devices > 1 else ""
        return (
            f"{each}{self.pool.slots} of {self.pool.experts} experts resident, in {self.dtype}{packing};"
            f" context {self.max_context}; device {format_size(max(self.device_bytes, self.least_device_bytes))}"
            f" ({', '.join(f'{name} {format_size(size)}' for name, size in sizes.items())});"
            f" host {format_size(self.pool.host_bytes + self.snapshot_bytes + self.prefix_bytes + self.encoder_bytes)}"
            f' (host="{self.host}")'
        )


def make_plan(
    decoder: Decoder,
    dtype: np.dtype,
    max_context: int,
    *,
    max_batch: int | None = None,
    quantize: str | None = None,
    kv_dtype: str | None = None,
    gpu: bool,
    limit: Limit | None,
    pool_options: dict[str, Any],
    ram: int | None = None,
    spread: Spread = ONE_DEVICE,
    adapters: AdapterSize = NO_ADAPTERS,
    drafts: DraftsOption = "auto",
) -> tuple[Plan, dict[str, Any]]:
    """Returns a plan that fits the device, with no RAM for prefixes, and the budget for its `ExpertPool`.

    Without a GPU, the slots of host="offloaded" take half of the `ram` that is left, by default of the machine's.
    """
    max_context = check_count("max_context", max_context, 1, MOST_CONTEXT)
    max_batch = None if max_batch is None else check_count("max_batch", max_batch, 1, MOST_SEQUENCES)
    weights = jax.tree.leaves((decoder.weights(), decoder.draft_weights()))
    dense = sum(weight.nbytes(dtype) for weight in weights)
    packed = (format for weight in weights if isinstance(weight, TiledWeight) for format in weight.formats if format)
    dense_format = "+".join(dict.fromkeys(map(str, packed))) or dtype.name

    shape, layers = decoder.expert_shape(dtype, quantize).share(0, spread.shards), len(decoder.pooled_mlps)
    given = {name: value for name, value in pool_options.items() if name in ("expert_memory", "slots", "resident")}
    hosting = {name: value for name, value in pool_options.items() if name in ("host", "host_memory")}
    if "host_memory" in hosting:
        hosting["host_memory"] = parse_size("host_memory", hosting["host_memory"]) // spread.devices
    budget, host = given, hosting.get("host", "all")
    lost = 0 if limit is None else limit.lost_records * shape.record_bytes

    def within(size: int | None) -> Plan:
        nonlocal budget
        layout = Layout.of(decoder, dtype, max_context, max_batch, gpu, kv_dtype, adapters, size, drafts)
        state = nbytes(state_shapes(decoder, dtype, layout))
        fixed = dense + adapters.nbytes + state
        if not given and size is None and not gpu and host == "offloaded":
            rest = fixed + layout.pages * layout.page_bytes + layout.most_scratch
            left = (usable_memory() if ram is None else ram) // spread.devices - rest
            budget = {"expert_memory": max(left // 2, minimum_memory(shape))}
        room = None if size is None else size - fixed - lost
        tenant = Tenant(layout.page_bytes, layout.pages, layout.idle_scratch, layout.most_scratch, room, SLACK * gpu)
        pool = plan_pool(shape, layers, gpu=gpu, tenant=tenant, **budget, **hosting)
        parts = dense, state, pool, size, layout, host, dense_format, spread.devices, adapters.nbytes
        return Plan(
            gpu, dtype, shape.format, *parts, decoder.vision.nbytes(dtype) + KEPT_BYTES if decoder.vision else 0
        )

    plan = enough = within(limit and limit.size)
    if limit is not None and plan.least_device_bytes + lost > limit.size:
        # The size of the arena's pieces depends on the budget, so the least budget is found by iteration.
        while (size := enough.least_device_bytes + lost) > (enough.limit_bytes or 0):
            enough = within(size)
        smaller = " or ".join(["max_context", *given])
        remedy = limit.remedy.format(format_size(enough.limit_bytes or 0))
        raise NoRoomError(f"{limit.subject} is too little for this plan: {plan}. Lower {smaller}, or {remedy}")
    return plan, budget
