"""Checks the arrays of one layer, and brings them to one order."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.store.shape import Activation, ExpertShape, float_dtype

PARTS = ("gate", "up", "down")
LAYOUTS = {"out_in": "gate and up [E, I, H] and down [E, H, I]", "in_out": "gate and up [E, H, I] and down [E, I, H]"}

# One array with the experts along its first axis, or an array for each expert.
Matrices = np.ndarray | jax.Array | Sequence[np.ndarray | jax.Array]


def check_layout(layout: str) -> None:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f'layout={layout!r} is unknown; use "out_in" (as in checkpoints) or "in_out" (as in Flax)')


@dataclasses.dataclass(frozen=True)
class LayerArrays:
    """For gate, up and down: each expert's matrix in [out, in] order, and its bias as one row. All are views."""

    shape: ExpertShape
    matrices: list[list[np.ndarray]]
    biases: list[list[np.ndarray] | None]

    @staticmethod
    def of(
        matrices: Sequence[Matrices],
        biases: Sequence[Matrices | None],
        layout: str,
        activation: str | Activation,
        dtype: DTypeLike | None,
    ) -> "LayerArrays":
        check_layout(layout)
        given = [_split(name, part, 2, dtype is not None) for name, part in zip(PARTS, matrices, strict=True)]
        parts = [[matrix.T for matrix in part] for part in given] if layout == "in_out" else given
        experts, (width, hidden) = len(parts[0]), parts[0][0].shape
        if [_stacked_shape(part) for part in parts[1:]] != [(experts, width, hidden), (experts, hidden, width)]:
            found = ", ".join(f"{name} {list(_stacked_shape(part))}" for name, part in zip(PARTS, given, strict=True))
            raise ValueError(f"the shapes {found} do not fit together; layout={layout!r} needs {LAYOUTS[layout]}")
        dtypes = sorted({matrix.dtype.name for part in parts for matrix in part})
        if dtype is None and len(dtypes) > 1:
            raise TypeError(f"gate, up and down mix the dtypes {dtypes}; convert them, or pass dtype=")

        rows: list[list[np.ndarray] | None] = []
        for name, bias, size in zip(PARTS, biases, (width, width, hidden), strict=True):
            vectors = None if bias is None else _split(f"{name}_bias", bias, 1, True)
            if vectors is not None and _stacked_shape(vectors) != (experts, size):
                raise ValueError(f"{name}_bias has shape {list(_stacked_shape(vectors))}; it needs {[experts, size]}")
            rows.append(None if vectors is None else [vector[None] for vector in vectors])
        has_biases = any(row is not None for row in rows)
        dtype = parts[0][0].dtype if dtype is None else dtype
        return LayerArrays(ExpertShape(experts, hidden, width, dtype, has_biases, activation), parts, rows)


def _stacked_shape(arrays: list[np.ndarray]) -> tuple[int, ...]:
    return (len(arrays), *arrays[0].shape)


def _split(name: str, stacked: Matrices, rank: int, narrow: bool) -> list[np.ndarray]:
    """One array of `rank` dimensions for each expert. `narrow` lets float64 through, as float32."""

    def concrete(array: object) -> np.ndarray:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{name} is traced, but the pool copies its values; add layers outside jit and vmap")
        array = np.asanyarray(array)
        array = array.astype(np.float32) if narrow and array.dtype == np.float64 else array
        float_dtype(name, array.dtype)
        return array

    whole = [concrete(array) for array in stacked] if isinstance(stacked, Sequence) else concrete(stacked)
    if isinstance(whole, np.ndarray) and whole.ndim != rank + 1:
        raise ValueError(f"{name} has shape {list(whole.shape)}; it needs {rank + 1} dimensions, the experts first")
    arrays = list(whole)
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1 or len(shapes[0]) != rank:
        raise ValueError(f"{name} holds experts of the shapes {shapes}; it needs one shape of {rank} dimensions")
    return arrays
