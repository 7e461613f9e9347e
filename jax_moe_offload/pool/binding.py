"""What a compiled layer call needs of a started pool."""

import dataclasses
from typing import Any

import jax

from jax_moe_offload.native import is_gpu
from jax_moe_offload.native.lifetime import Owner
from jax_moe_offload.pool.callback import HostCallback
from jax_moe_offload.store import ExpertShape


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """One device's pool. On a mesh one program serves all devices, so it uses the first's, with the largest shape."""

    owner: Owner
    shape: ExpertShape
    device: jax.Device
    capturable: bool
    callback: HostCallback | None
    group: "Group | None" = None

    @property
    def gpu(self) -> bool:
        return is_gpu(self.device)

    @property
    def id(self) -> int:
        """The number by which a handler finds the native pool."""
        return self.owner.pool.id if self.group is None else self.group.id

    @property
    def members(self) -> "tuple[Binding, ...]":
        return (self,) if self.group is None else self.group.members

    def new_handle(self) -> jax.Array:
        """An array whose address on each device names that device's pool and runtime; see `Runtime`."""
        handles = [member.owner.new_handle(member.device) for member in self.members]
        if self.group is None:
            return handles[0]
        return jax.make_array_from_single_device_arrays(handles[0].shape, self.group.replicated, handles)

    def list_weights(self, weights: list[jax.Array]) -> list[int]:
        """Returns the indices by which every device's kernels find their copies. These replace any listed before."""
        copies = [{shard.device: shard.data for shard in array.addressable_shards} for array in weights]
        for member in self.members:
            member.owner.forget_weights()
            indices = [member.owner.list_weight(copy[member.device]) for copy in copies]
        return indices

    def list_tables(self, tables: list[Any]) -> dict[int, int]:
        """After `list_weights`: the index of each n-gram table that every device can reach, by the table's `id`."""
        found = {id(table): {member.owner.list_table(table) for member in self.members} for table in tables}
        return {key: index for key, (index, *others) in found.items() if index is not None and not others}


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The pools of a mesh, one for each of this process's devices. A handler finds its own by the device's ordinal."""

    id: int
    mesh: jax.sharding.Mesh
    axis: str
    shape: ExpertShape  # of all the experts
    members: tuple[Binding, ...]
    positions: tuple[int, ...]  # each member's position on the axis

    @property
    def replicated(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P())


def bind_group(id: int, mesh: jax.sharding.Mesh, axis: str, shape: ExpertShape, members: dict[Binding, int]) -> Binding:
    """`members` gives each device's binding its position."""
    for member in members:
        # XLA's ordinal counts within the process on a GPU, and across processes on the CPU.
        member.owner.pool.join(id, member.device.local_hardware_id if member.gpu else member.device.id)
    group = Group(id, mesh, axis, shape, tuple(members), tuple(members.values()))
    largest, capturable = shape.share(0, mesh.shape[axis]), all(member.capturable for member in members)
    return dataclasses.replace(group.members[0], shape=largest, capturable=capturable, group=group)
