"""Checks the arrays of one layer, and brings them to one order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.store.packed import Arrays, Encoding, Packed, check_quantize
from jax_moe_offload.store.shape import Activation, ExpertShape, float_dtype

PARTS = ("gate", "up", "down")
LAYOUTS = {"out_in": "gate and up [E, I, H] and down [E, H, I]", "in_out": "gate and up [E, H, I] and down [E, I, H]"}

Matrices = Arrays | Packed


class Part(NamedTuple):
    """One expert's gate, up or down, as views of the caller's arrays. All are matrices."""

    weights: np.ndarray  # in [out, in] order; bytes if there are scales
    bias: np.ndarray | None = None  # one row
    scales: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class LayerArrays:
    """Each expert's three parts. If the shape is packed and they have no scales, they are still to be quantized."""

    shape: ExpertShape
    experts: list[list[Part]]

    @staticmethod
    def of(
        matrices: Sequence[Matrices],
        biases: Sequence[Arrays | None],
        layout: str,
        activation: str | Activation,
        dtype: DTypeLike | None,
        quantize: str | None = None,
    ) -> "LayerArrays":
        if not isinstance(layout, str) or layout not in LAYOUTS:
            raise ValueError(f'layout={layout!r} is unknown; use "out_in" (as in checkpoints) or "in_out" (as in Flax)')
        check_quantize(quantize)
        packed = [part for part in matrices if isinstance(part, Packed)]
        packing: str | None
        if packed:
            parts, packing, dtype = _packed_parts(packed, layout, quantize), packed[0].packing, np.float32
        else:
            plain = [part for part in matrices if not isinstance(part, Packed)]
            parts, packing = _plain_parts(plain, layout, converted=dtype is not None or bool(quantize)), quantize
            dtype = np.float32 if quantize else parts[0][0].weights.dtype if dtype is None else dtype
        experts, width, hidden = len(parts[0]), len(parts[0][0].weights), len(parts[2][0].weights)
        for index, (name, bias) in enumerate(zip(PARTS, biases, strict=True)):
            if bias is not None:
                vectors = _split(f"{name}_bias", bias, 1, _as_any_float)
                _check_shape(f"{name}_bias", vectors, (experts, hidden if name == "down" else width))
                parts[index] = [part._replace(bias=row[None]) for part, row in zip(parts[index], vectors, strict=True)]
        shape = ExpertShape(experts, hidden, width, dtype, any(b is not None for b in biases), activation, packing)
        return LayerArrays(shape, [list(expert) for expert in zip(*parts, strict=True)])


def _plain_parts(matrices: Sequence[Arrays], layout: str, converted: bool) -> list[list[Part]]:
    convert = _as_any_float if converted else _as_float
    given = [_split(name, part, 2, convert) for name, part in zip(PARTS, matrices, strict=True)]
    parts = [[matrix.T for matrix in part] for part in given] if layout == "in_out" else given
    experts, width, hidden = _stacked_shape(parts[0])
    if [_stacked_shape(part) for part in parts[1:]] != [(experts, width, hidden), (experts, hidden, width)]:
        found = ", ".join(f"{name} {list(_stacked_shape(part))}" for name, part in zip(PARTS, given, strict=True))
        raise ValueError(f"the shapes {found} do not fit together; layout={layout!r} needs {LAYOUTS[layout]}")
    dtypes = sorted(map(str, {matrix.dtype for part in parts for matrix in part}))
    if len(dtypes) > 1 and not converted:
        raise TypeError(f"gate, up and down mix the dtypes {dtypes}; convert them, or pass dtype=")
    return [[Part(matrix) for matrix in part] for part in parts]


def _packed_parts(matrices: Sequence[Packed], layout: str, quantize: str | None) -> list[list[Part]]:
    packing = matrices[0].packing
    if [part.packing for part in matrices] != [packing] * 3:
        raise ValueError(f"only some of gate, up and down are packed as {packing}; pack all three alike")
    if layout != "out_in" or quantize not in (None, packing):
        raise ValueError(
            f"experts packed as {packing} cannot take layout={layout!r} with quantize={quantize!r}; "
            'give them in "out_in" order, and leave quantize out'
        )
    encoding = Encoding.of(packing)
    codes = [_split(f"{name}.codes", part.codes, 2, _as_bytes) for name, part in zip(PARTS, matrices, strict=True)]
    experts, width, hidden = len(codes[0]), len(codes[0][0]), len(codes[2][0])
    parts = []
    for name, part, weights in zip(PARTS, matrices, codes, strict=True):
        size = (hidden, width) if name == "down" else (width, hidden)
        scales = _split(f"{name}.scales", part.scales, 2, _as_bytes if encoding.scale_bytes == 1 else _as_any_float)
        _check_shape(f"{name}.codes", weights, (experts, *encoding.code_shape(*size)))
        _check_shape(f"{name}.scales", scales, (experts, *encoding.scale_shape(*size)))
        parts.append([Part(matrix, None, scale) for matrix, scale in zip(weights, scales, strict=True)])
    return parts


def _split(name: str, stacked: Arrays, rank: int, convert: Callable[[str, np.ndarray], np.ndarray]) -> list[np.ndarray]:
    """One array of `rank` dimensions for each expert."""

    def concrete(array: object) -> np.ndarray:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{name} is traced, but the pool copies its values; add layers outside jit and vmap")
        return convert(name, np.asanyarray(array))

    whole = [concrete(array) for array in stacked] if isinstance(stacked, Sequence) else concrete(stacked)
    if isinstance(whole, np.ndarray) and whole.ndim != rank + 1:
        raise ValueError(f"{name} has shape {list(whole.shape)}; it needs {rank + 1} dimensions, the experts first")
    arrays = list(whole)
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1 or len(shapes[0]) != rank:
        raise ValueError(f"{name} holds experts of the shapes {shapes}; it needs one shape of {rank} dimensions")
    return arrays


def _as_float(name: str, array: np.ndarray) -> np.ndarray:
    float_dtype(name, array.dtype)
    return array


def _as_any_float(name: str, array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float64 else _as_float(name, array)


def _as_bytes(name: str, array: np.ndarray) -> np.ndarray:
    if array.itemsize != 1:
        raise TypeError(f"{name} has dtype {array.dtype}; it needs one of a single byte, such as uint8")
    return array.view(np.uint8)


def _stacked_shape(arrays: list[np.ndarray]) -> tuple[int, ...]:
    return (len(arrays), *arrays[0].shape)


def _check_shape(name: str, arrays: list[np.ndarray], shape: tuple[int, ...]) -> None:
    if _stacked_shape(arrays) != shape:
        raise ValueError(f"{name} has shape {list(_stacked_shape(arrays))}; it needs {list(shape)}")
