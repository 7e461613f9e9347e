"""The life of a pool's shards in this process: they open, take each layer, start, fail and close together."""

import contextlib
import copy
from collections.abc import Callable, Iterator

import jax

from jax_moe_offload.errors import PoolError
from jax_moe_offload.placement import Policy, Profile, Usage
from jax_moe_offload.pool import topology
from jax_moe_offload.pool.binding import Binding, bind_group
from jax_moe_offload.pool.budget import Budget
from jax_moe_offload.pool.options import Options
from jax_moe_offload.pool.peers import Peers
from jax_moe_offload.pool.pieces import Tenant
from jax_moe_offload.pool.shard import Shard
from jax_moe_offload.store import ExpertShape, LayerArrays


class ShardSet:
    """It has one shard for each device once the experts' shape is known, and none before. It is not thread-safe."""

    def __init__(
        self,
        options: Options,
        mesh: jax.sharding.Mesh | None,
        axis: str | None,
        budget: Budget,
        profile: Profile | None,
    ) -> None:
        self.profile = profile
        self.shape: ExpertShape | None = None
        self.peers: Peers | None = None  # only if the mesh has other processes
        self._options, self._mesh, self._axis, self._budget = options, mesh, axis, budget
        self._shards: list[Shard] = []
        self._group_id = 0

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    @property
    def layers(self) -> int:
        return self._shards[-1].loader.layers if self._shards else 0

    def open(self, shape: ExpertShape, tenant: Tenant, policy: Policy) -> None:
        """Makes all the shards at once, so that the RAM is checked for every device before any reads a weight."""
        options, mesh = self._options, self._mesh
        self._check_profile(shape, 1, complete=False)
        if mesh is not None and not self._group_id:
            self._group_id = topology.new_group_id(mesh)
            if mesh.is_multi_process:
                self.peers = Peers(self._group_id, options.device.process_index, options.timeout, self)
        scores, shards = self.profile.scores if self.profile else None, list[Shard]()
        with contextlib.ExitStack() as undo:
            for spec in topology.shard_specs(options, mesh, self._axis):
                shards.append(
                    Shard(spec, shape, self._budget, tenant, copy.deepcopy(policy) if shards else policy, scores)
                )
                undo.callback(shards[-1].close)
            undo.pop_all()
        self.shape, self._shards = shape, shards
        if self.peers:
            self.peers.watch([shard.loader.owner for shard in shards])

    def add_layer(self, arrays: LayerArrays, tenant: Tenant, policy: Policy) -> int:
        """Adds a layer to every shard or to none, and returns its index. It opens the shards if they are not open."""
        with contextlib.ExitStack() as undo:
            if self.shape is None:
                self.open(arrays.shape, tenant, policy)
                undo.callback(self._drop)
            assert self.shape is not None
            layer, shape = self.layers, self.shape.with_layer(self.layers, arrays.shape)
            self._check_profile(shape, layer + 1, complete=False)
            for shard in self._shards:
                shard.add_layer(arrays)
                undo.callback(shard.loader.remove_last_layer)
            undo.pop_all()
        self.shape = shape
        return layer

    def start(self, shape: ExpertShape, observer: Callable[[Usage], None]) -> Binding:
        self._check_profile(shape, self.layers, complete=True)
        for shard in self._shards:
            if shard.manager is None:
                shard.start(shape.experts, observer)
        if self.peers:
            self.peers.started = True
        if self._mesh is None or self._axis is None:
            return self._shards[0].binding
        members = {shard.binding: shard.spec.position for shard in self._shards}
        return bind_group(self._group_id, self._mesh, self._axis, shape, members)

    def check(self) -> None:
        """Raises the first failure. Any thread may call it."""
        for shard in self._shards:
            try:
                shard.loader.owner.pool.check()
            except PoolError as error:
                if self._mesh is None or (self.peers and self.peers.failure):
                    raise
                if self.peers:
                    self.peers.exchange()
                raise PoolError(f"{error} (on {shard.spec.options.device})") from None

    def close(self) -> None:
        if self.peers:
            self.peers.close()
        for shard in self._shards:
            shard.close()

    def _drop(self) -> None:
        """Undoes `open`, so that a first layer that failed does not decide what later ones must be like."""
        shards, self._shards, self.shape = self._shards, [], None
        if self.peers:
            self.peers.watch([])  # `Peers` would mistake a closed pool for a failed one.
        for shard in shards:
            shard.close()

    def _check_profile(self, shape: ExpertShape, layers: int, complete: bool) -> None:
        """Until the pool is complete, later layers may still bring it up to the profile's size."""
        if (profile := self.profile) is None:
            return
        experts, width = shape.experts, shape.width
        if not complete:
            layers = max(layers, self._options.layers or 0, len(profile.scores))
            experts, width = max(experts, profile.scores.shape[1]), max(width, profile.width)
        profile.check(layers, experts, shape.hidden, width)
