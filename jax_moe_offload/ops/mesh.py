"""Helpers for explicit sharding, where an array's type says how it is sharded and a custom call's results do not."""

import jax
from jax.sharding import PartitionSpec


def unsharded(array: jax.Array, leading: int = 0) -> jax.Array:
    """Keeps the sharding of the first `leading` axes only. On one device, this changes nothing but the type."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec[leading:]):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*sharding.spec[:leading])))


def typed_on(mesh: jax.sharding.AbstractMesh, array: jax.Array) -> jax.Array:
    """An array whose type names no mesh becomes replicated on this one."""
    if not jax.typeof(array).sharding.mesh.empty:
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, PartitionSpec()))


def by_token(*arrays: jax.Array) -> list[jax.Array]:
    """From `[..., n]` to `[tokens, n]`."""
    return [unsharded(array).reshape(-1, array.shape[-1]) for array in arrays]


def sharded_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """Gives `array` the sharding of `model`, which has as many axes."""
    sharding = jax.typeof(model).sharding
    if sharding.mesh.explicit_axes:
        array = jax.sharding.reshard(array, sharding)
    return varying_together(array, model)[0]


def batched_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """Gives the first axis of `array` the sharding of the first axis of `model`."""
    sharding = jax.typeof(model).sharding
    if not sharding.mesh.explicit_axes:
        return array
    spec = PartitionSpec(sharding.spec[0], *jax.typeof(array).sharding.spec[1:])
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def varying_together(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, makes each array vary over every mesh axis that any of them does."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [jax.lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(arrays, missing, strict=True)]
