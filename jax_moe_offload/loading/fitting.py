"""Fits a plan to the RAM: chooses where the experts live, or finds the arguments with which the model would fit."""

import bisect
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_moe_offload.engine.layout import DraftsOption
from jax_moe_offload.loading.limits import Limit
from jax_moe_offload.loading.plan import MOST_CONTEXT, ONE_DEVICE, NoRoomError, Plan, Spread, make_plan
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.adapters import NO_ADAPTERS, AdapterSize
from jax_moe_offload.sizes import format_size
from jax_moe_offload.store.quantize import QUANTIZE, QUANTIZE_DENSE
from jax_moe_offload.store.spill import spill_folder, spill_room

_SHORTEST_CONTEXT = 256  # A refusal suggests no shorter one.
_USUAL_CONTEXT = 32768  # for a config that does not say what the model was trained for
# The shortest default context, and the step by which it grows, in tokens.
_LEAST_CONTEXT, _CONTEXT_STEP = 4096, 1024
# By default prefixes get up to so much RAM, and up to so many times the KV cache's size.
_PREFIX_BYTES, _PREFIX_CACHES = 8 << 30, 8
_UNBOUNDED = 1 << 62
_PREFIX_ROOM = 2 << 30  # A default context leaves this much RAM for prefixes.


class Fit(NamedTuple):
    plan: Plan
    pool_options: dict[str, Any]
    notes: list[str]  # warnings about what was chosen or given up

    def gives_up_as_much_as(self, other: "Fit") -> bool:
        """Whether both keep the experts in the same place, and have as many warnings."""
        return (self.plan.host, len(self.notes)) == (other.plan.host, len(other.notes))

    def warn(self, stacklevel: int) -> None:
        for note in self.notes:
            warnings.warn(note, RuntimeWarning, stacklevel=stacklevel + 1)


@dataclasses.dataclass(frozen=True)
class Planner:
    """The arguments of `load`, and the machine that they must fit."""

    decoder: Decoder
    dtype: np.dtype
    max_context: int | None
    max_batch: int | None
    quantize: str | None
    pool_options: dict[str, Any]
    gpu: bool
    device_limit: Limit | None
    ram_limit: Callable[[int], Limit]  # called with the bytes that are wanted
    in_files: bool = True  # The experts are in files that host="disk" can read in place.
    local: bool = True  # The plan is for this machine, so the room in its temporary folder counts.
    spread: Spread = ONE_DEVICE
    adapters: AdapterSize = NO_ADAPTERS
    kv_dtype: str | None = None
    prefix_memory: int | None = None
    drafts: DraftsOption = "auto"

    def fit(self) -> Fit:
        """Raises `NoRoomError`, with the nearest arguments that would fit, if these do not."""
        try:
            return self._longest(lambda own: own._fit(), self.ram_limit(0).size)
        except NoRoomError as error:
            changes = self._nearest_changes()
            if not changes:
                raise
            arguments = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items())
            raise NoRoomError(f"{error}. It would fit with {arguments}", changes) from None

    def plan(self) -> Fit:
        """A plan that fits the device, whether or not it fits the RAM."""
        return self._longest(lambda own: own._with_prefixes(own._plan(), _UNBOUNDED), _UNBOUNDED)

    def _longest(self, fit_of: Callable[["Planner"], Fit], ram: int) -> Fit:
        """Fits `max_context` or, without one, the trained context or the most that fits with nothing else given up."""
        if self.max_context is not None:
            return fit_of(self)
        trained = min(self.decoder.trained_context or _USUAL_CONTEXT, MOST_CONTEXT)
        best = least = fit_of(dataclasses.replace(self, max_context=self._context))

        def fits(tokens: int) -> bool:
            nonlocal best
            try:
                fit = fit_of(dataclasses.replace(self, max_context=tokens))
            except NoRoomError:
                return False
            plan, room = fit.plan, 0
            if self.prefix_memory is None:
                room = min(plan.cache_bytes, _PREFIX_ROOM) - plan.prefix_bytes
            if not fit.gives_up_as_much_as(least) or plan.ram_bytes + room > ram:
                return False
            best = fit
            return True

        if trained > self._context and not fits(trained):
            lengths = range(self._context + _CONTEXT_STEP, trained, _CONTEXT_STEP)
            bisect.bisect_left(lengths, True, key=lambda tokens: not fits(tokens))
        return best

    @property
    def _context(self) -> int:
        """The context that was asked for, or else the least that would be chosen."""
        if self.max_context is not None:
            return self.max_context
        return min(self.decoder.trained_context or _LEAST_CONTEXT, _LEAST_CONTEXT)

    def _with_prefixes(self, fit: Fit, ram: int) -> Fit:
        """Unless `prefix_memory` is given, prefixes get half of the RAM that is left."""
        if self.prefix_memory is not None:
            return fit
        plan = fit.plan
        most = min(_PREFIX_BYTES, _PREFIX_CACHES * plan.layout.pages * plan.layout.page_bytes)
        return fit._replace(plan=plan.with_prefix_memory(min(most, (ram - plan.ram_bytes) // 2)))

    def _plan(self, ram: int | None = None, **hosting: Any) -> Fit:
        options = self.pool_options | hosting
        plan, budget = make_plan(
            self.decoder,
            self.dtype,
            self._context,
            max_batch=self.max_batch,
            quantize=self.quantize,
            kv_dtype=self.kv_dtype,
            gpu=self.gpu,
            limit=self.device_limit,
            pool_options=options,
            ram=ram,
            spread=self.spread,
            adapters=self.adapters,
            drafts=self.drafts,
        )
        return Fit(plan.with_prefix_memory(self.prefix_memory or 0), options | budget, [])

    def _fit(self) -> Fit:
        """Takes the first that fits the RAM: host="all", host="offloaded", each without snapshots, and host="disk"."""
        asked = self._plan().plan
        ram, chooses = self.ram_limit(asked.ram_bytes), "host" not in self.pool_options
        fits = [self._from_disk(ram.size) if asked.host == "disk" else self._plan(ram.size)]
        if chooses and asked.ram_bytes > ram.size:
            fits.append(self._plan(ram.size, host="offloaded"))
        fits += [_without_snapshots(fit) for fit in fits if fit.plan.snapshot_bytes]
        remedy = ram.remedy
        if chooses and all(fit.plan.ram_bytes > ram.size for fit in fits):
            spill = asked.devices * asked.pool.experts * asked.pool.record_bytes
            if (self.in_files and not self.quantize) or not self.local or spill <= spill_room():
                fits.append(self._from_disk(ram.size))
            else:
                remedy += f'; host="disk" would need {format_size(spill)} on a disk at TMPDIR ({spill_folder()})'

        for fit in fits:
            if fit.plan.ram_bytes <= ram.size:
                if fit.plan.host != asked.host:
                    fit.notes.insert(0, _choice_note(asked, fit.plan, ram))
                return self._with_prefixes(fit, ram.size)
        least = min((fit.plan for fit in fits), key=lambda plan: plan.ram_bytes)
        raise NoRoomError(
            f"this plan needs {format_size(least.ram_bytes)} of RAM, and {ram.subject}: {least}."
            f" Lower max_context or the budget, or {remedy}"
        )

    def _from_disk(self, ram: int) -> Fit:
        """By default the RAM that is left caches the disk. Without a GPU, a budget for slots sizes that RAM already."""
        has_budget = not self.pool_options.keys().isdisjoint({"expert_memory", "slots", "resident"})
        if "host_memory" in self.pool_options or (not self.gpu and (has_budget or self.device_limit)):
            fit = self._plan(ram, host="disk")
        elif (left := ram - (fit := self._plan(ram, host="disk", host_memory=0)).plan.ram_bytes) > 0:
            cache = left - min(_PREFIX_ROOM, left // 4) if self.gpu else left // 2
            return self._plan(ram, host="disk", host_memory=cache)
        return _without_snapshots(fit) if fit.plan.ram_bytes > ram else fit

    def _nearest_changes(self) -> dict[str, Any]:
        """The least harmful change of arguments that fits. Any that keeps the experts in RAM comes before the disk."""
        from_disk: dict[str, Any] = {}
        ram = self.ram_limit(0)
        here = dataclasses.replace(self, ram_limit=lambda _: ram)
        for changes in self._changes():
            options = self.pool_options
            if "host" in changes:
                options = {name: value for name, value in options.items() if name != "host"}
            others = {name: value for name, value in changes.items() if name != "host"}
            if dense := others.pop("quantize_dense", None):
                others["decoder"] = dataclasses.replace(self.decoder, quantize_dense=dense)
            try:
                host = dataclasses.replace(here, pool_options=options, **others)._fit().plan.host
            except NoRoomError:
                continue
            changes |= {"host": host} if "host" in changes else {}
            if host != "disk" or self.pool_options.get("host") == "disk":
                return changes
            from_disk = from_disk or changes
        return from_disk

    def _changes(self) -> Iterator[dict[str, Any]]:
        """Every change of arguments that is worth trying, the least harmful first."""
        hosts: list[dict[str, Any]] = [{}]
        if self.pool_options.get("host", "disk") != "disk":
            hosts.append({"host": None})
        packings = () if self.decoder.packing else QUANTIZE[QUANTIZE.index(self.quantize) + 1 if self.quantize else 0 :]
        sizes: list[dict[str, Any]] = [{}, {"max_batch": 1}] if (self.max_batch or 1) > 1 else [{}]
        sizes += [sizes[-1] | {"prefix_memory": 0}] * bool(self.prefix_memory)
        fewest = sizes[-1]
        sizes += [fewest | {"kv_dtype": "int8"}] * (self.kv_dtype is None)
        shorter = [2**power for power in range(24, 0, -1) if _SHORTEST_CONTEXT <= 2**power < self._context]
        sizes += [fewest | {"max_context": tokens} for tokens in shorter]
        experts = [{}, *({"quantize": name} for name in packings)]
        denses = [{}, *({"quantize_dense": name} for name in QUANTIZE_DENSE if not self.decoder.quantize_dense)]
        for dense, size, packing, host in itertools.product(denses, sizes, experts, hosts):
            if changes := host | packing | dense | size:
                yield changes


def _without_snapshots(fit: Fit) -> Fit:
    remedy = "quantize" if fit.plan.expert_format == fit.plan.dtype.name else "a narrower format of experts"
    if fit.plan.host == "all":
        remedy = f'host="offloaded" or {remedy}'
    note = (
        f"RAM has no room for {format_size(fit.plan.snapshot_bytes)} of snapshots, so no prefix will be reused;"
        f" {remedy} may make room"
    )
    plan = dataclasses.replace(fit.plan, layout=dataclasses.replace(fit.plan.layout, snapshots=0))
    return Fit(plan, fit.pool_options, [note])


def _choice_note(asked: Plan, plan: Plan, ram: Limit) -> str:
    effect = "keeps in RAM only the experts without a slot"
    if plan.host == "disk":
        share = plan.pool.on_disk / plan.pool.experts
        effect = f"leaves the coldest {share:.0%} of the experts on the disk, and waits for it when one is needed"
        effect += "; quantize may let them fit in RAM" if plan.expert_format == plan.dtype.name else ""
    return (
        f'host="all" needs {format_size(asked.ram_bytes)} of RAM, and {ram.subject};'
        f' chose host="{plan.host}" ({format_size(plan.ram_bytes)}), which {effect}'
    )
