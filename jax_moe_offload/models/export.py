"""A module's weights as the engine takes them, and as a checkpoint holds them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint.naming import Naming, Place
from jax_moe_offload.models.lora import Band, Factors, Lora, unwrap
from jax_moe_offload.models.merging import merged
from jax_moe_offload.models.model import Model
from jax_moe_offload.models.variables import Linear, to_weights
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.linear import Affine


def to_model(module: Any, model: Model, merged_before: frozenset[str]) -> Model:
    """`model` with the module's weights. LoRAs stay apart, and any other adapter is merged.

    `merged_before` names the module's matrices that already hold an adapter. Unchanged arrays stay the same objects.
    """
    sharding, bands, finite, merged_now = model.pool.sharding, dict[str, tuple[Band, ...]](), {}, set[str]()

    def projection(described: Affine, node: Any) -> Affine:
        name, (base, factors) = described.matrix.name, _unwrap(described, node)
        if type(base) is not Linear:
            if name in merged_before:
                raise ValueError(
                    f"an earlier update merged an adapter into {name}, and this one would be applied on top of it; to"
                    " replace that adapter, update with the module that had it, or load the model again"
                )
            merged_now.add(name)
        affine = _placed(described, _as_affine(described, base, model.dtype), model.dtype, sharding)
        if factors is None:
            return affine
        a, b = jax.device_put((factors.a, factors.b), sharding)
        bands[name] = factors.bands
        adapter, finite[name] = Factors(a, b, factors.bands).for_engine(affine.matrix.shape[0], model.pool)
        return affine._replace(adapter=jax.device_put(adapter, sharding))

    def weight(described: Weight, array: Any) -> Any:
        return _placed(described, array, model.dtype, sharding)

    weights = jax.block_until_ready(to_weights(model.decoder.weights(), module, projection, weight))
    if broken := [name for name, is_finite in finite.items() if not is_finite]:
        raise ValueError(f"the adapter of {broken[0]} holds NaN or infinity; go back to an earlier step")
    return dataclasses.replace(model, weights=weights, adapter_bands=bands, merged=merged_before | merged_now)


def to_tensors(module: Any, described: Tree, dtype: np.dtype, naming: Naming) -> dict[str, jax.Array]:
    """The dense tensors under the checkpoint's names, with every adapter merged. Packed ones are left out."""
    pieces: dict[str, list[tuple[Place, jax.Array]]] = {}

    def weight(own: Weight, array: Any) -> None:
        if isinstance(array, jax.Array | np.ndarray):
            parts = jnp.split(_checked(own, array, dtype), np.cumsum(own.widths))
            for (name, shape), part in zip(own.parts, parts, strict=False):
                place = naming.place(name, shape[0])
                pieces.setdefault(place.name, []).append((place, part))

    def projection(own: Affine, node: Any) -> None:
        base, factors = _unwrap(own, node)
        affine = _as_affine(own, base if factors is None else Lora(base, factors), dtype)
        if own.bias is None and affine.bias is not None:
            raise ValueError(
                f"an adapter adds a bias to {own.matrix.name}, and the checkpoint has no tensor to hold it; save the"
                " module's state instead"
            )
        weight(own.matrix, affine.matrix)
        weight(own.bias, affine.bias)

    to_weights(described, module, projection, weight)
    return {name: _joined(parts) for name, parts in pieces.items()}


def _joined(parts: list[tuple[Place, jax.Array]]) -> jax.Array:
    if len(parts) == 1:
        return parts[0][1]
    rows = np.concatenate([place.rows for place, _ in parts])
    return jnp.concatenate([part for _, part in parts])[np.argsort(rows)]


def _unwrap(described: Affine, node: Any) -> tuple[Any, Factors | None]:
    matrix = described.matrix
    base, factors = unwrap(node, matrix.widths)
    if factors is not None:
        shapes, rank = (factors.a.shape, factors.b.shape), max(band.ranks.stop for band in factors.bands)
        if shapes != (wanted := ((matrix.shape[1], rank), (rank, sum(matrix.widths)))):
            raise ValueError(f"the adapter of {matrix.name} has the shapes {shapes}; they must be {wanted}")
    return base, factors


def _as_affine(described: Affine, module: Any, dtype: np.dtype) -> Affine:
    return module.affine if type(module) is Linear else merged(described, module, dtype)


def _checked(described: Weight | None, array: Any, dtype: np.dtype) -> Any:
    if described is not None and array.shape != described.shape:
        raise ValueError(f"{described.name} is {list(array.shape)}; it must be {list(described.shape)}")
    wanted = dtype if described is None else described.dtype(dtype)
    return array if array.dtype == wanted else array.astype(wanted)


def _placed(described: Tree, weights: Tree, dtype: np.dtype, sharding: jax.sharding.Sharding) -> Tree:
    def put(array: Any) -> jax.Array:
        is_there = isinstance(array, jax.Array) and not array.is_deleted() and array.committed
        return array if is_there and array.sharding == sharding else jax.device_put(array, sharding)

    def place(weight: Weight | None, array: Any) -> Any:
        return jax.tree.map(put, _checked(weight, array, dtype) if isinstance(array, jax.Array | np.ndarray) else array)

    return jax.tree.map(place, described, weights, is_leaf=lambda node: node is None)
