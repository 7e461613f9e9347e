"""Dense weights as descriptions, so that a model is sized and checked before anything is read."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from jax_moe_offload.checkpoint import TensorSource

# Nested dicts and lists. A block's `weights()` has `Weight` leaves, and its call gets the same tree with arrays.
Tree = Any


@dataclasses.dataclass(frozen=True)
class Weight:
    """One array on the device: the checkpoint's tensors `parts` (name and shape), joined along their first axis."""

    parts: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(compare=False)  # See `Mixer`.
    padding: int = 0  # rows of zeros after the parts
    float32: bool = False  # whatever the model's dtype: for short vectors that rounding would harm

    @classmethod
    def named(cls, name: str, *shape: int, float32: bool = False) -> Self:
        return cls(((name, shape),), float32=float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(shape[0] for _, shape in self.parts) + self.padding, *self.parts[0][1][1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dtype(self, model_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if self.float32 else model_dtype

    def nbytes(self, model_dtype: np.dtype) -> int:
        return self.size * self.dtype(model_dtype).itemsize

    def check(self, source: TensorSource) -> np.dtype:
        """Raises unless the source has every part, and returns the widest of their dtypes."""
        return max((source.check(*part) for part in self.parts), key=lambda dtype: dtype.itemsize)

    def read(self, source: TensorSource, model_dtype: np.dtype) -> np.ndarray:
        if len(self.parts) == 1 and not self.padding:
            return source.read(*self.parts[0]).astype(self.dtype(model_dtype), copy=False)
        joined, row = np.zeros(self.shape, self.dtype(model_dtype)), 0
        for name, shape in self.parts:
            joined[row : row + shape[0]] = source.read(name, shape)
            row += shape[0]
        return joined
