"""A packed dense matrix on the device, and its rows as floats."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.store.formats import Format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiled:
    """A matrix `[out, in]` of bands, one below the other, each in a format of its own. Only kernels can read it.

    Attributes:
        tiles: the bands' bytes, from `store.tiles`.
        bands: each one's format and rows.
        dtype: the model's, in which a long prompt is multiplied on a GPU.
        int8_activations: whether bands of integer codes meet x in int8.
        input_order: if the columns are stored out of order, in equal runs, which run stands at each place.
    """

    tiles: jax.Array
    bands: tuple[tuple[Format, int], ...] = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    int8_activations: bool = dataclasses.field(default=False, metadata={"static": True})
    input_order: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return sum(rows for _, rows in self.bands), self.columns


Matrix = jax.Array | Tiled


def stored(matrix: Matrix) -> jax.Array:
    """The array that a kernel reads."""
    return matrix.tiles if isinstance(matrix, Tiled) else matrix


def describe_bands(matrix: Matrix) -> np.ndarray:
    """Each band's native format and rows. A plain matrix is one band."""
    if isinstance(matrix, Tiled):
        return np.array([(format.native.format, rows) for format, rows in matrix.bands], np.int32).ravel()
    return np.array([core.Packing.plain(core.DType[matrix.dtype.name]).format, len(matrix)], np.int32)


def take_rows(matrix: Matrix, ids: jax.Array, runtime: Runtime, scale: float = 1.0, copies: int = 1) -> jax.Array:
    """Float32 `[..., copies * in]`, times `scale`. An id out of range is clipped."""
    if not isinstance(matrix, Tiled):
        return jnp.tile(matrix.at[ids].get(mode="clip").astype(jnp.float32) * scale, copies)
    return _decode(matrix, ids.reshape(-1), jnp.float32, runtime, scale, copies).reshape(*ids.shape, -1)


def as_floats(matrix: Matrix, runtime: Runtime) -> jax.Array:
    """The whole matrix in its dtype, with its columns as they are stored."""
    return _decode(matrix, None, matrix.dtype, runtime)[:, 0] if isinstance(matrix, Tiled) else matrix


def _decode(
    matrix: Tiled, ids: jax.Array | None, dtype: DTypeLike, runtime: Runtime, scale: float = 1.0, copies: int = 1
) -> jax.Array:
    shape = matrix.shape[0] if ids is None else len(ids), copies, matrix.columns + -matrix.columns % core.ROW_MULTIPLE
    return runtime.call(
        "take_rows",
        inputs={"ids": ids},
        weights={"matrix": matrix.tiles},
        results={"rows": jax.ShapeDtypeStruct(shape, dtype)},
        matrix_bands=describe_bands(matrix),
        scale=float(scale),
    )["rows"][..., : matrix.columns]
