"""One device's part of a pool: the experts that it owns, with their slots, policy and workers."""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from jax_moe_offload.native import core, numa
from jax_moe_offload.placement import Policy, Usage
from jax_moe_offload.placement.policy import KnowsSizes
from jax_moe_offload.pool.binding import Binding
from jax_moe_offload.pool.budget import Budget, PoolPlan
from jax_moe_offload.pool.callback import HostCallback
from jax_moe_offload.pool.loader import Loader
from jax_moe_offload.pool.manager import Manager
from jax_moe_offload.pool.options import Options
from jax_moe_offload.pool.pieces import Tenant
from jax_moe_offload.pool.stats import Stats
from jax_moe_offload.store import ExpertShape, LayerArrays, read_expert


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """A device's place on the mesh axis. It owns expert `e` of a layer if `e % devices == position`."""

    options: Options
    position: int = 0
    devices: int = 1
    cores: numa.Cores | None = None

    @property
    def owned(self) -> slice:
        return slice(self.position, None, self.devices)


class Shard:
    """Inside, its experts are numbered from zero. What it takes and gives has the pool's ids. It is not thread-safe."""

    def __init__(
        self,
        spec: ShardSpec,
        shape: ExpertShape,
        budget: Budget,
        tenant: Tenant,
        policy: Policy,
        scores: np.ndarray | None,
    ) -> None:
        self.spec, self._policy = spec, policy
        if scores is not None:
            scores = np.pad(scores, ((0, 0), (0, spec.devices)))[:, spec.owned]
        with numa.keeping_to(spec.cores):
            self.loader = Loader(shape.share(spec.position, spec.devices), budget, tenant, spec.options, scores)
        self.arena = self.loader.arena
        self.manager: Manager | None = None
        # These are set with the manager, at the start.
        self.plan: PoolPlan
        self.binding: Binding
        self._pool_experts: int

    def add_layer(self, arrays: LayerArrays) -> None:
        with numa.keeping_to(self.spec.cores):
            self.loader.add_layer(arrays.share(self.spec.position, self.spec.devices))

    def start(self, pool_experts: int, observer: Callable[[Usage], None]) -> None:
        loader, options = self.loader, self.spec.options
        pool, shape, size_classes = loader.owner.pool, loader.shape, loader.size_classes(loader.layers)
        loader.check_fit(loader.layers)
        self._policy.reset(
            loader.layers, shape.experts, None if loader.scores is None else loader.scores[:, : shape.experts]
        )
        if isinstance(self._policy, KnowsSizes):
            self._policy.note_sizes(np.array(loader.plan(loader.layers).arena.layer_classes))
        with numa.keeping_to(self.spec.cores):
            self.plan, resident, capturable = loader.start()
        callback = HostCallback(pool, shape, options.activations) if options.misses == "numpy" else None
        self.binding = Binding(loader.owner, shape, options.device, capturable, callback)
        self._pool_experts, renumber = pool_experts, _Renumbering(self.spec, shape.experts, pool_experts)
        manager = Manager(
            pool, self._policy, resident, size_classes, lambda usage: observer(renumber(usage)), options.host == "disk"
        )
        manager.has_spares = [own.spares > 0 for own in self.plan.arena.classes]
        self.manager = manager

    def plan_to_shrink(self, resident: float) -> PoolPlan:
        plan, host = self.loader.plan(self.loader.layers, Budget.of(None, None, resident)), self.spec.options.host
        if plan.slots > self.plan.slots or host != "all":
            raise ValueError(
                f"cannot shrink to resident={resident} from {self.plan.resident:.4g} with "
                f'host={host!r}; it takes a lower share and host="all"'
            )
        return plan

    def shrink(self, plan: PoolPlan) -> None:
        self.plan, self.arena.plan = plan, plan.arena
        self.rearrange()

    def rearrange(self, pages: Collection[int] | None = None) -> None:
        """Places these pages, or keeps the present ones, and gives the experts what pages and scratch leave."""
        arena = self.arena
        if pages is None:  # Only the engine knows when its pages may move.
            return self._divide(max(arena.plan.page_pieces(len(arena.pages)), arena.page_pieces))
        arena.keep_pages(pages)
        if not arena.is_divided_for(page_pieces := arena.plan.page_pieces(len(pages))):
            self._divide(page_pieces)
        arena.place_pages(pages)

    def _divide(self, page_pieces: int) -> None:
        arena, manager = self.arena, self.started
        classes = arena.classes_beside(page_pieces, keeps_fewest=self.spec.options.host == "offloaded")
        if (classes, page_pieces) == (arena.classes, arena.page_pieces):
            return
        slots = [own.slots for own in classes]
        if any(own.slots < own.experts for own in classes):
            arena.add_staging(max(self.plan.upload_staging, 2), self.plan.record_bytes)
        manager.evict_to(slots)
        with numa.keeping_to(self.spec.cores):
            arena.divide(classes, page_pieces)
        self.loader.owner.pool.reserve([own.spares for own in classes])
        manager.has_spares = [own.spares > 0 for own in classes]
        manager.fill_to(slots)

    @property
    def started(self) -> Manager:
        assert self.manager is not None
        return self.manager

    def placement(self) -> np.ndarray:
        return self._by_pool_id(self.started.resident)

    def cached(self) -> np.ndarray:
        places = self.loader.owner.pool.places().reshape(self.started.resident.shape)
        return self._by_pool_id((places % 2 == 1) & (places != core.ON_DISK))

    def scores(self) -> np.ndarray:
        return self._by_pool_id(self._policy.scores() * self.loader.shape.present(self.loader.layers))

    def stats(self) -> Stats:
        manager, loader = self.started, self.loader
        counts, record = loader.owner.pool.stats(), loader.shape.mean_record_bytes(loader.layers)
        copies_per_swap = 2 if loader.writes_back else 1
        return Stats(
            swaps=manager.swaps,
            failed_swaps=manager.failed_swaps,
            bytes_uploaded=counts["uploads"] * record,
            bytes_swapped=(manager.swaps * copies_per_swap + manager.refills - counts.pop("kept_uploads")) * record,
            bus_wait_seconds=counts.pop("wait_ns") / 1e9,
            cpu_wait_seconds=counts.pop("cpu_wait_ns") / 1e9,
            usage=self._by_pool_id(manager.usage),
            placement=self.placement(),
            **counts,
        )

    def expert_weights(self, layer: int, expert: int) -> tuple[np.ndarray, ...]:
        shape = self.loader.shape
        return read_expert(self.loader.owner.pool, shape, layer * shape.experts + expert // self.spec.devices).matrices

    def close(self) -> None:
        self.loader.owner.close()
        if self.manager is not None and self.binding.callback is not None:
            self.binding.callback.clear()

    def _by_pool_id(self, own: np.ndarray) -> np.ndarray:
        """A copy with zeros for the experts of other devices."""
        whole = np.zeros((len(own), self._pool_experts), own.dtype)
        owned = whole[:, self.spec.owned]
        owned[:] = own[:, : owned.shape[1]]
        return whole


@dataclasses.dataclass(frozen=True)
class _Renumbering:
    """From a shard's flat ids to its pool's."""

    spec: ShardSpec
    own_experts: int
    pool_experts: int

    def __call__(self, usage: Usage) -> Usage:
        if self.spec.devices == 1:
            return usage
        layer, own = np.divmod(usage.expert, self.own_experts)
        return usage._replace(expert=layer * self.pool_experts + own * self.spec.devices + self.spec.position)
