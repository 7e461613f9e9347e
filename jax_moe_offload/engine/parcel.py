"""A tree of small arrays as one array of bytes, since each transfer to a GPU costs about as much as a program."""

from typing import Any

import jax
import numpy as np

from jax_moe_offload.engine.layout import nbytes


def parcel_shape(shapes: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((nbytes(shapes),), np.uint8)


def pack(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf).view(np.uint8) for leaf in jax.tree.leaves(tree)])


def unpack(parcel: jax.Array, shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    parts = jax.lax.split(parcel, list(map(nbytes, leaves)))
    arrays = (part.view(own.dtype).reshape(own.shape) for part, own in zip(parts, leaves, strict=True))
    return jax.tree.unflatten(structure, arrays)
