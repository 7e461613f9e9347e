"""Chooses a pool's devices, and divides the host's workers and RAM cache between them."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jax_moe_offload.native import numa
from jax_moe_offload.pool.options import Options
from jax_moe_offload.pool.shard import ShardSpec
from jax_moe_offload.sizes import parse_size

# The ids of meshes' pools, by whether the mesh has other processes. They are negative, and never reused. Processes make
# their shared pools in the same order, so they agree on those ids.
_GROUP_IDS = {False: itertools.count(-1, -2), True: itertools.count(-2, -2)}


def first_device(device: jax.Device | str | None, mesh: jax.sharding.Mesh | None) -> jax.Device:
    if mesh is not None:
        if not isinstance(mesh, jax.sharding.Mesh):
            raise TypeError(f"mesh={mesh!r} has no devices; pass a jax.sharding.Mesh, as from jax.make_mesh")
        if device is not None:
            raise ValueError(f"device={device} and mesh each say where the experts go; give only one")
        if mesh.empty or not mesh.local_devices:
            raise ValueError(f"{mesh} has no device of this process; build the pool only in processes that it spans")
        return mesh.local_devices[0]
    device = jax.default_device.value if device is None else device
    if device is None or (isinstance(device, str) and device in ("cpu", "gpu", "cuda")):
        return jax.local_devices(backend=device)[0]
    if not isinstance(device, jax.Device):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f"device={device!r} is not one device; pass one of jax.devices(), or mesh= for several")
    return device


def expert_axis(mesh: jax.sharding.Mesh | None, axis: str | None) -> str | None:
    """By default, the mesh's only axis, or else the one named "expert"."""
    if mesh is None:
        if axis is not None:
            raise ValueError(f"axis={axis!r} needs a mesh; pass mesh= too")
        return None
    if axis is None:
        axis = mesh.axis_names[0] if len(mesh.axis_names) == 1 else "expert"
    if axis not in mesh.axis_names:
        raise ValueError(f"the mesh has no axis {axis!r}; pass axis= with one of {list(mesh.axis_names)}")
    return axis


def new_group_id(mesh: jax.sharding.Mesh) -> int:
    return next(_GROUP_IDS[mesh.is_multi_process])


def shard_specs(options: Options, mesh: jax.sharding.Mesh | None, axis: str | None) -> list[ShardSpec]:
    """One for each of this process's devices."""
    if mesh is None:
        return [ShardSpec(options)]
    devices, dimension = mesh.local_devices, mesh.axis_names.index(axis)
    positions = {device: index[dimension] for index, device in np.ndenumerate(mesh.devices)}
    nearest: Sequence[numa.Cores | None] = numa.nearest_cores(devices) if mesh.size > 1 else [None]
    cache = options.host_memory and parse_size("host_memory", options.host_memory) // len(devices)
    found = []
    for turn, (device, cores) in enumerate(zip(devices, nearest, strict=True)):
        threads = len(range(turn, options.threads, len(devices)))
        if cores is not None:
            threads = min(threads, len(cores) // nearest.count(cores))
        own = dataclasses.replace(options, device=device, threads=max(1, threads), host_memory=cache)
        found.append(ShardSpec(own, positions[device], mesh.shape[axis], cores))
    return found
