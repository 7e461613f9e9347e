"""Fills a pool before its first call: the store, the slots and the staging."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jax_moe_offload import native
from jax_moe_offload.native import core, machine
from jax_moe_offload.native.lifetime import Owner, RamClaim
from jax_moe_offload.placement import initial_placement
from jax_moe_offload.pool.arena import Arena
from jax_moe_offload.pool.budget import NO_TENANT, Budget, PoolPlan, disk_records, offloaded_records, plan_pool
from jax_moe_offload.pool.device_memory import device_memory
from jax_moe_offload.pool.host_memory import free_ram
from jax_moe_offload.pool.options import Options
from jax_moe_offload.pool.pieces import Tenant
from jax_moe_offload.sizes import format_size
from jax_moe_offload.store import ExpertShape, LayerArrays, Sources
from jax_moe_offload.store.sources import RecordInFile

# Of the GPU's free memory, what a pool with no budget takes. The rest is for the model around it.
DEFAULT_SHARE = 0.8


class Loader:
    """Owns the native pool, which it makes once the experts' shape is known."""

    def __init__(
        self, shape: ExpertShape, budget: Budget, tenant: Tenant, options: Options, scores: np.ndarray | None
    ) -> None:
        """`scores` are a profile's, of this device's experts."""
        self.shape = shape
        self.layers = 0
        self._shape_before = shape  # without the last layer, for `remove_last_layer`
        self._options = options
        self.scores = scores
        self._gpu = native.is_gpu(options.device)
        if budget == Budget() and tenant == NO_TENANT and (memory := device_memory(options.device)) is not None:
            budget = Budget(expert_memory=int(DEFAULT_SHARE * memory.free))
        self._budget, self._tenant = budget, tenant
        self._piece_bytes: int | None = None  # once there are pieces
        self._sources = Sources(needs_files=options.host == "disk")
        self._allocated = 0  # bytes
        self._ram = RamClaim()
        self.writes_back = False  # whether a swap also copies its outgoing expert to RAM; known at the start
        self._sizes_in_use: tuple[int, ...] = ()
        self.check_fit(self._expected_layers(1))
        native.register_handlers()
        self._pool = core.Pool(
            native.backend_for(options.device),
            shape.native_with(options.activations == "int8"),
            core.Misses[options.misses],
            core.Host[options.host],
            options.grouped_uploads,
            options.timeout,
            options.threads,
            options.cpu_tier,
        )
        self.owner = Owner(self._pool, self._ram)
        self.arena = Arena(self.owner, options.device)

    def plan(self, layers: int, budget: Budget | None = None) -> PoolPlan:
        return plan_pool(
            self.shape,
            layers,
            gpu=self._gpu,
            host=self._options.host,
            host_memory=self._options.host_memory,
            tenant=self._tenant,
            piece_bytes=self._piece_bytes,
            slot_sizes=self._slot_sizes,
            hottest=self._hottest(layers),
            **vars(budget or self._budget),
        )

    @property
    def _slot_sizes(self) -> tuple[int, ...]:
        """The sizes of slot, which cannot change once there are slots."""
        return self._sizes_in_use or self.shape.slot_sizes

    def add_layer(self, arrays: LayerArrays) -> None:
        before, shape = self.shape, self.shape.with_layer(self.layers, arrays.shape)
        if self.layers and self._options.host == "offloaded" and shape.record_bytes != before.record_bytes:
            size = "larger" if shape.record_bytes > before.record_bytes else "smaller"
            raise ValueError(
                f'this layer\'s records are {size} than the slots, which host="offloaded" fills as layers arrive;'
                ' call pool.expect with every layer\'s formats and widths first, or use host="all"'
            )
        self.shape = shape
        try:
            self.check_fit(self._expected_layers(self.layers + 1))
        except BaseException:
            self.shape = before
            raise
        self._shape_before, self.layers = before, self.layers + 1
        try:
            self._fill(self.layers - 1, arrays)
        except BaseException:
            self.remove_last_layer()
            raise

    def remove_last_layer(self) -> None:
        self._pool.check()
        self.layers -= 1
        self._in_parallel(self._pool.evict, self.layers * self.shape.experts + np.flatnonzero(self._resident()[-1]))
        self.shape = self._shape_before
        self._set_layers(self.layers)
        self._count_filled_ram()

    def _fill(self, layer: int, arrays: LayerArrays) -> None:
        first = layer * self.shape.experts
        self._set_layers(layer + 1)
        # host="offloaded" has no RAM for resident experts, so each must reach its slot before the next few are read.
        resident = np.zeros((layer + 1, self.shape.experts), bool)
        if self._options.host == "offloaded":
            layers = self._expected_layers(layer + 1)
            resident = self._first_placement(layers)[: layer + 1]
            self._settle(resident[:layer], self.plan(layers))

        def add(expert: int) -> None:
            with self._sources.describe(arrays.experts[expert], self.shape, layer) as stored:
                if isinstance(stored, RecordInFile):
                    self._pool.add_record(first + expert, *stored)
                else:
                    self._pool.add_expert(first + expert, stored)
            if resident[layer, expert]:
                self._pool.admit(first + expert)

        self._in_parallel(add, range(len(arrays.experts)))
        self._count_filled_ram()

    def _count_filled_ram(self) -> None:
        if self._options.host != "disk":
            in_ram = int(self.shape.present(self.layers).sum()) - self._gpu * int(self._resident().sum())
            self._ram.filled = in_ram * self.shape.mean_record_bytes(self.layers)

    def _set_layers(self, layers: int) -> None:
        kinds = [self.shape.kind(layer) for layer in range(layers)]
        self._pool.set_layers(kinds, self.shape.experts, self._slot_sizes)

    def start(self) -> tuple[PoolPlan, np.ndarray, bool]:
        """Returns the plan, the placement, and whether calls can be captured."""
        plan, host = self.check_fit(self.layers), self._options.host
        if plan.slots == 0 and self._budget.slots is None and self._budget.resident is None and self._has_bound:
            given = self._budget.expert_memory or plan.device_bytes
            least = plan.upload_bytes + max(2 * plan.record_bytes, plan.arena.piece_bytes)
            warnings.warn(
                f"{format_size(given)} for experts leaves no slots beside the staging, so every expert will miss; "
                f"{format_size(least)} would give one",
                RuntimeWarning,
                stacklevel=4,
            )
        self._sources.close()
        self._set_layers(self.layers)
        resident = self._first_placement(self.layers)
        # An offloaded store must have its final size before `seal` pins it. Other stores fill slots faster once pinned.
        if host == "offloaded":
            self._settle(resident, plan)
        records, kept = self._host_records(plan)
        self.writes_back = host == "offloaded" or any(kept)
        pinned = self._pool.seal(records, kept)
        self.arena.add_staging(plan.upload_staging, plan.record_bytes)
        self._settle(resident, plan)
        without_slot = np.where(resident, -1, self.size_classes(self.layers))
        self._in_parallel(self._pool.keep, np.flatnonzero(self._first_of(without_slot, kept)))
        self._pool.reserve([own.spares for own in plan.arena.classes])
        self._pool.start()
        self._ram.filled = self._ram.planned
        capturable = self._pool.capturable()
        if not pinned:
            effect = "only the CPU can compute a miss in the rest" if capturable else "every call waits for the host"
            remedy = "a lower host_memory" if host == "disk" else 'host="offloaded"'
            warnings.warn(
                f"the system refused to pin all {format_size(plan.host_bytes)} of host memory, so {effect}, and "
                f"prompts are slower; raise the limit (ulimit -l), or pin less with {remedy}",
                RuntimeWarning,
                stacklevel=4,
            )
        return plan, resident, capturable

    def _host_records(self, plan: PoolPlan) -> tuple[list[int], list[int]]:
        """For each size class, the records that the store still needs, and how many of them cache the disk."""
        if self._options.host == "disk":
            classes = disk_records(plan.arena, plan.upload_staging, self._options.host_memory, self._gpu)
            return [own.records for own in classes], [own.kept for own in classes]
        pairs = zip(offloaded_records(plan.arena), plan.arena.classes, strict=True)
        spare = [records - (own.experts - own.slots) for records, own in pairs]
        return spare if self._options.host == "offloaded" else [], []

    @property
    def _has_bound(self) -> bool:
        return self._budget.expert_memory is not None or self._tenant.limit is not None

    def size_classes(self, layers: int) -> np.ndarray:
        """Each expert's size class, [layers, experts], and -1 where a layer has fewer experts than the most."""
        by_layer = np.array(self.shape.size_classes(layers, self._slot_sizes), int)
        return np.where(self.shape.present(layers), by_layer[:, None], -1)

    def _expected_layers(self, added: int) -> int:
        return max(added, self._options.layers or 0, 0 if self.scores is None else len(self.scores))

    def check_fit(self, layers: int) -> PoolPlan:
        plan = self.plan(layers)
        left = self._claim_ram(plan.host_bytes + (0 if self._gpu else plan.slot_bytes))
        # The page cache slows a first load, and speeds up the next only if it can keep the files beside the store.
        self._sources.cached = left >= plan.experts * self.shape.mean_record_bytes(layers)
        missing = plan.device_bytes - self._allocated
        memory = device_memory(self._options.device)
        if memory is not None and missing > memory.free:
            remedy = "raise XLA_PYTHON_CLIENT_MEM_FRACTION (0.75 by default) before JAX starts"
            raise ValueError(
                f"slots and staging need {format_size(missing)}, and JAX has {format_size(memory.free)} free on the "
                f"GPU; lower the budget, or {'close other programs that use the GPU' if memory.crowded else remedy}"
            )
        return plan

    def _claim_ram(self, needed: int) -> int:
        """Claims so much RAM for this pool, or raises. Returns how much is then left."""
        free = free_ram(needed, self._ram)
        if needed > free:
            raise ValueError(
                f"the experts need {format_size(needed)} of RAM with host={self._options.host!r}, and this machine "
                f"allows {format_size(machine.usable_memory())}, of which other programs and pools leave "
                f'{format_size(free)}; use host="offloaded" or host="disk", with a budget that fits, or quantize'
            )
        self._ram.planned = needed
        return free - needed

    def _hottest(self, layers: int) -> np.ndarray | None:
        """The experts' size classes, in the order of the profile."""
        if self.scores is None or len(self.scores) != layers or len(self._slot_sizes) == 1:
            return None
        order = np.argsort(-self.scores[:, : self.shape.experts].T, axis=None, kind="stable")
        size_classes = self.size_classes(layers).T.ravel()[order]
        return size_classes[size_classes >= 0]

    def _first_placement(self, layers: int) -> np.ndarray:
        return self._first_of(self.size_classes(layers), [own.slots for own in self.plan(layers).arena.classes])

    def _first_of(self, size_classes: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Up to so many experts of each size class, the hottest if there is a profile."""
        chosen = np.zeros(size_classes.shape, bool)
        scores = 0 if self.scores is None else self.scores[:, : self.shape.experts]
        for index, count in enumerate(counts):
            members = size_classes == index
            chosen |= members & initial_placement(
                len(chosen), self.shape.experts, count, np.where(members, scores, -np.inf)
            )
        return chosen

    def _resident(self) -> np.ndarray:
        return native.resident(self._pool).reshape(-1, self.shape.experts)

    def _settle(self, wanted: np.ndarray, plan: PoolPlan) -> None:
        """Gives the arena this plan, and the first layers the placement `wanted`."""
        resident = self._resident()[: len(wanted)]
        self._in_parallel(self._pool.evict, np.flatnonzero(resident & ~wanted))
        self.arena.plan, self._piece_bytes, self._sizes_in_use = plan.arena, plan.arena.piece_bytes, self._slot_sizes
        self.arena.divide(plan.arena.classes, plan.arena.page_pieces(0))
        self._allocated = plan.arena.expert_pieces * plan.arena.piece_bytes
        self._in_parallel(self._pool.admit, np.flatnonzero(wanted & ~resident))

    def _in_parallel(self, job: Callable[[int], None], items: Iterable[int]) -> None:
        """With host="offloaded" there are fewer threads, since each holds a record on its way to a slot."""
        threads = ThreadPoolExecutor(min(8 if self._options.host == "offloaded" else 16, machine.usable_cores()))
        try:
            list(threads.map(job, map(int, items)))
        finally:
            threads.shutdown(cancel_futures=True)
