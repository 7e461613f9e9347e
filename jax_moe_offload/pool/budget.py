"""Divides a budget into slots of each size, and staging."""

import dataclasses
import numbers
from typing import NamedTuple

import numpy as np

from jax_moe_offload.checks import check_choice
from jax_moe_offload.native import core
from jax_moe_offload.pool.pieces import ArenaPlan, Classes, SizeClass, Tenant, choose_piece_bytes, deal
from jax_moe_offload.sizes import format_size, parse_size
from jax_moe_offload.store import ExpertShape

# Uploads for a prompt go in waves, through two banks of staging. Past these sizes a longer wave hides no more latency.
WAVE_EXPERTS, WAVE_BYTES = 8, 48 << 20

NO_TENANT = Tenant()


@dataclasses.dataclass(frozen=True)
class Budget:
    """At most one of the three is set. With none, a pool takes what its device offers."""

    expert_memory: int | None = None
    slots: int | None = None
    resident: float | None = None

    @staticmethod
    def of(expert_memory: int | str | None, slots: int | None, resident: float | None) -> "Budget":
        options = {"expert_memory": expert_memory, "slots": slots, "resident": resident}
        given = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the budget; give only one")
        if slots is not None and (isinstance(slots, bool) or not isinstance(slots, numbers.Integral) or slots < 0):
            raise ValueError(f"slots={slots!r} is not a number of experts; give a whole number from 0 up")
        if resident is not None and not (isinstance(resident, numbers.Real) and resident <= 1 and not resident < 0):
            raise ValueError(f"resident={resident!r} is not a share; give a number from 0 to 1, such as 0.5")
        return Budget(None if expert_memory is None else parse_size("expert_memory", expert_memory), slots, resident)


@dataclasses.dataclass(frozen=True)
class PoolPlan:
    """Where a pool's memory goes while nothing else needs its arena. The first six fields count records."""

    experts: int
    slots: int
    upload_staging: int
    swap_staging: int
    host_records: int
    on_disk: int  # the experts that have neither a slot nor room in RAM
    slot_bytes: int
    padding_bytes: int  # of `slot_bytes`
    staging_bytes: int
    host_bytes: int
    record_bytes: int  # of the largest
    arena: ArenaPlan = dataclasses.field(repr=False)  # of one device

    @property
    def resident(self) -> float:
        return self.slots / self.experts if self.experts else 1.0

    @property
    def device_bytes(self) -> int:
        return self.slot_bytes + self.staging_bytes

    @property
    def upload_bytes(self) -> int:
        """The staging for uploads, which lies outside the arena."""
        return self.upload_staging * self.record_bytes

    def __add__(self, other: "PoolPlan") -> "PoolPlan":
        """The plan of two devices of a mesh together."""
        names = [field.name for field in dataclasses.fields(self)][:-2]
        return dataclasses.replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})


def minimum_memory(shape: ExpertShape) -> int:
    """The least `expert_memory`: no slots, and staging for one expert to arrive while another is computed."""
    return 2 * shape.record_bytes


def plan_pool(
    shape: ExpertShape,
    layers: int,
    *,
    gpu: bool,
    expert_memory: int | str | None = None,
    slots: int | None = None,
    resident: float | None = None,
    host: str = "all",
    host_memory: int | str | None = None,
    tenant: Tenant = NO_TENANT,
    piece_bytes: int | None = None,
    slot_sizes: tuple[int, ...] | None = None,
    hottest: np.ndarray | None = None,
) -> PoolPlan:
    """Plans one device's pool. With no budget, a GPU holds every expert that the tenant's limit has room for.

    Without a GPU there are then no slots, which would only duplicate RAM. Every size class gets the same share of
    its experts resident, unless `hottest` gives the experts' size classes in the order of a profile.
    """
    check_choice("host", host, list(core.Host.__members__))
    budget, record = Budget.of(expert_memory, slots, resident), shape.record_bytes
    layer_classes = shape.size_classes(layers, slot_sizes := slot_sizes or shape.slot_sizes)
    classes = _without_slots(shape, layer_classes, slot_sizes)
    experts, all_bytes = sum(own.experts for own in classes), sum(own.experts * own.slot_bytes for own in classes)
    fills_limit = budget == Budget() and tenant.limit is not None
    memory = tenant.limit - tenant.idle_scratch if fills_limit and tenant.limit is not None else budget.expert_memory
    if piece_bytes is None:
        uses = [(own.slot_bytes, own.experts * own.slot_bytes) for own in classes]
        uses += [(tenant.page_bytes, min(tenant.pages * tenant.page_bytes, all_bytes // 2))] * bool(tenant.page_bytes)
        piece_bytes = choose_piece_bytes(uses, all_bytes if memory is None else min(all_bytes, memory))
    if memory is not None and fills_limit:
        memory = max(memory - piece_bytes * bool(tenant.page_bytes), minimum_memory(shape))

    def arena_of(classes: Classes, uploads: int) -> ArenaPlan:
        size = None if tenant.limit is None else tenant.limit - uploads * record
        return ArenaPlan(classes, layer_classes, piece_bytes, size, tenant)

    if memory is None:
        if budget.slots is None:
            slots = round((float(gpu) if budget.resident is None else budget.resident) * experts)
        classes = _with_slots(classes, min(int(slots or 0), experts), hottest)
        missing = experts - sum(own.slots for own in arena_of(classes, 0).fewest)
        arena = arena_of(classes, uploads := _upload_staging(missing, record, WAVE_EXPERTS))
    else:
        arena = arena_of(_in_memory(classes, memory, piece_bytes, hottest), uploads := 0)
        if any(own.slots < own.experts for own in arena.fewest):
            if memory < minimum_memory(shape):
                least = format_size(
                    min(minimum_memory(shape), arena_of(_with_slots(classes, experts), 0).bytes_with(0, 0))
                )
                raise ValueError(
                    f"expert_memory={format_size(memory)} cannot hold even the staging; give at least {least}"
                )
            uploads = _upload_staging(experts, record, min(WAVE_EXPERTS, memory // record // 16))
            arena = arena_of(_in_memory(classes, memory - uploads * record, piece_bytes, hottest), uploads)

    from_disk = disk_records(arena, uploads, host_memory, gpu)
    without_slots = [(count, own.slot_bytes) for count, own in zip(offloaded_records(arena), classes, strict=True)]
    host_records, host_bytes = {
        "all": (experts, experts * shape.mean_record_bytes(layers)),
        "offloaded": (sum(count for count, _ in without_slots), sum(count * size for count, size in without_slots)),
        "disk": (sum(own.records for own in from_disk), sum(own.records * own.bytes_each for own in from_disk)),
    }[host]
    slots, spares = sum(own.slots for own in arena.classes), sum(own.spares for own in arena.classes)
    slot_bytes, spare_bytes = arena.slot_and_spare_bytes(arena.classes)
    padding = slot_bytes - _filled_bytes(shape, arena)
    sizes = slot_bytes, padding, spare_bytes + uploads * record, host_bytes, record
    on_disk = sum(max(0, own.experts - own.slots - ram.kept) for own, ram in zip(arena.classes, from_disk, strict=True))
    return PoolPlan(experts, slots, uploads, spares, host_records, on_disk * (host == "disk"), *sizes, arena)


def offloaded_records(arena: ArenaPlan) -> list[int]:
    """For each size class, the most that host="offloaded" has in RAM: those without a slot, and those on their way."""
    return [
        own.experts - fewest.slots + (own.spares if fewest == own else own.most_spares)
        for own, fewest in zip(arena.classes, arena.fewest, strict=True)
    ]


class DiskRecords(NamedTuple):
    """What host="disk" has in RAM for one size class."""

    bytes_each: int
    records: int
    kept: int  # for the hottest experts without a slot. Reads and swaps pass through the others.


def disk_records(arena: ArenaPlan, uploads: int, host_memory: int | str | None, gpu: bool) -> list[DiskRecords]:
    """Divides `host_memory`. Each size class gets the same share of what host="offloaded" would take, at most all."""
    least, most = uploads + core.FEWEST_PASSING, offloaded_records(arena)
    sizes = [own.slot_bytes + -own.slot_bytes % core.READ_ALIGNMENT for own in arena.classes]
    left = max(0, parse_size("host_memory", host_memory or 0) - least * sum(sizes))
    wanted = max(1, sum(count * size for count, size in zip(most, sizes, strict=True)))
    classes = []
    for size, count, fewest in zip(sizes, most, arena.fewest, strict=True):
        records, without_slot = count * min(left, wanted) // wanted, fewest.experts - fewest.slots
        # Without a GPU the pool steps only between tokens, so a whole token's reads need records until they are ranked.
        passing = count - without_slot + (0 if gpu else (count - records) // 4)
        classes.append(DiskRecords(size, least + records, min(records - min(passing, records // 4), without_slot)))
    return classes


def _without_slots(shape: ExpertShape, layer_classes: tuple[int, ...], slot_sizes: tuple[int, ...]) -> Classes:
    counts = [0] * len(slot_sizes)
    for layer, size_class in enumerate(layer_classes):
        counts[size_class] += shape.experts_of(layer)
    total = max(sum(counts), 1)
    return tuple(SizeClass(size, count, count / total) for size, count in zip(slot_sizes, counts, strict=True))


def _in_memory(classes: Classes, memory: int, piece_bytes: int, hottest: np.ndarray | None) -> Classes:
    weights = most = [own.experts for own in classes]
    if hottest is not None:
        fits = np.array([own.slot_bytes for own in classes])[hottest].cumsum() <= memory
        weights = np.bincount(hottest[fits], minlength=len(classes)).tolist()
    return tuple(map(SizeClass.within, classes, deal(classes, memory // piece_bytes, piece_bytes, weights, most)))


def _with_slots(classes: Classes, slots: int, hottest: np.ndarray | None = None) -> Classes:
    if hottest is not None:
        return tuple(map(SizeClass.with_slots, classes, np.bincount(hottest[:slots], minlength=len(classes)).tolist()))
    experts, given = sum(own.experts for own in classes), []
    for own in classes:
        given.append(own.with_slots(round(slots * own.experts / max(experts, 1))))
        slots, experts = slots - given[-1].slots, experts - own.experts
    return tuple(given)


def _upload_staging(missing: int, record: int, wave: int) -> int:
    return 2 * max(1, min(wave, WAVE_BYTES // record, (missing + 1) // 2)) if missing else 0


def _filled_bytes(shape: ExpertShape, arena: ArenaPlan) -> int:
    """The bytes that resident experts' records fill, if each layer of a class has its share of the slots."""
    filled = 0.0
    for layer, size_class in enumerate(arena.layer_classes):
        own = arena.classes[size_class]
        filled += own.slots * shape.experts_of(layer) / max(own.experts, 1) * shape.layer_record_bytes(layer)
    return round(filled)
