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

    parts: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def named(cls, name: str, *shape: int) -> Self:
        return cls(((name, shape),))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.parts)

    def check(self, source: TensorSource) -> np.dtype:
        """Raises unless the source has every part, and returns the widest of their dtypes."""
        return max((source.check(*part) for part in self.parts), key=lambda dtype: dtype.itemsize)

    def read(self, source: TensorSource, dtype: np.dtype) -> np.ndarray:
        arrays = [source.read(*part).astype(dtype, copy=False) for part in self.parts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
