"""Divides a budget into slots and staging."""

import dataclasses
import numbers

from jax_moe_offload.checks import check_choice
from jax_moe_offload.native import core
from jax_moe_offload.sizes import format_size, parse_size
from jax_moe_offload.store import ExpertShape

# Uploads for a prompt go in waves, through two halves of staging. Past these sizes a longer wave hides no more latency.
WAVE_EXPERTS, WAVE_BYTES = 8, 48 << 20
# Each swap under way needs a spare slot, and half of them are lent. The other half is what one edit can publish.
MOST_SWAPS, SWAP_BYTES = 128, 384 << 20
# Besides a call's two waves, the disk store serves two swaps and one `expert_weights` at a time.
OTHER_DISK_READERS = 3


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
    """Where a pool's memory goes. The first five fields count records."""

    experts: int
    slots: int
    upload_staging: int
    swap_staging: int
    host_records: int
    record_bytes: int  # of a slot
    host_record_bytes: int | None = None  # their mean, if host records are smaller than slots

    @property
    def resident(self) -> float:
        return self.slots / self.experts if self.experts else 1.0

    @property
    def slot_bytes(self) -> int:
        return self.slots * self.record_bytes

    @property
    def staging_bytes(self) -> int:
        return (self.upload_staging + self.swap_staging) * self.record_bytes

    @property
    def device_bytes(self) -> int:
        return self.slot_bytes + self.staging_bytes

    @property
    def host_bytes(self) -> int:
        return self.host_records * (self.host_record_bytes or self.record_bytes)

    def __add__(self, other: "PoolPlan") -> "PoolPlan":
        """Of two devices of a mesh together."""
        pairs = zip(dataclasses.astuple(self)[:5], dataclasses.astuple(other)[:5], strict=True)
        experts, slots, uploads, swaps, records = map(sum, pairs)
        mean = -(-(self.host_bytes + other.host_bytes) // records) if self.host_record_bytes and records else None
        return PoolPlan(experts, slots, uploads, swaps, records, self.record_bytes, mean)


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
) -> PoolPlan:
    """With no budget, a GPU holds every expert; without a GPU there are no slots, which would only duplicate RAM."""
    check_choice("host", host, list(core.Host.__members__))
    budget = Budget.of(expert_memory, slots, resident)
    experts, record = sum(map(shape.experts_of, range(layers))), shape.record_bytes
    cached = 0 if host_memory is None else parse_size("host_memory", host_memory) // record
    if budget.expert_memory is not None:
        slots, uploads, swaps = _divide(budget.expert_memory, experts, shape)
    else:
        if budget.slots is None:
            default = 1.0 if gpu else 0.0
            slots = round((default if budget.resident is None else budget.resident) * experts)
            slots = max(slots, cached) if budget.resident is None and not gpu else slots
        slots = min(int(slots or 0), experts)
        uploads, swaps = _staging(slots, experts, record, WAVE_EXPERTS)
    # Without a GPU the slots are the disk's cache.
    from_disk = max(uploads + OTHER_DISK_READERS, min(cached, experts) if gpu or budget != Budget() else 0)
    host_records = {"all": experts, "offloaded": experts - slots + swaps, "disk": from_disk}[host]
    mean = shape.mean_record_bytes(layers) if host == "all" and layers else record
    return PoolPlan(experts, slots, uploads, swaps, host_records, record, None if mean == record else mean)


def _staging(slots: int, experts: int, record: int, wave: int) -> tuple[int, int]:
    if slots == experts:
        return 0, 0
    uploads = 2 * max(1, min(wave, WAVE_BYTES // record, (experts - slots + 1) // 2))
    swaps = min(max(4, slots // 16), MOST_SWAPS, max(1, SWAP_BYTES // record), slots, experts - slots)
    return uploads, swaps


def _divide(memory: int, experts: int, shape: ExpertShape) -> tuple[int, int, int]:
    records = memory // shape.record_bytes
    if records >= experts:
        return experts, 0, 0
    if memory < minimum_memory(shape):
        least = format_size(min(minimum_memory(shape), experts * shape.record_bytes))
        raise ValueError(f"expert_memory={format_size(memory)} cannot hold even the staging; give at least {least}")
    uploads, swaps = _staging(records, experts + records, shape.record_bytes, min(WAVE_EXPERTS, records // 16))
    swaps = min(swaps, max(1, (records - uploads) // 4), (records - uploads) // 2)
    return records - uploads - swaps, uploads, swaps
