"""Weights that a CUDA kernel finds by their address, so that they are no arguments of the program.

JAX spends microseconds on each argument at every dispatch, and for a deep model that adds up to a step's own time.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_moe_offload.pool import ExpertPool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Addressed:
    """Stands for an array in a program. Only `call_kernel` can read it."""

    index: int  # in the pool's list; the address itself would change the compilation cache's key at every start
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, pool: ExpertPool, array: jax.Array) -> Self:
        """The pool keeps the array until it is closed. Nobody may donate it."""
        return cls(pool.binding().owner.list_weight(array), array.shape, array.dtype)


def call_kernel(
    target: str,
    results: Any,
    pool: ExpertPool,
    operands: Sequence[jax.Array],
    weights: Sequence[jax.Array | Addressed],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Any:
    """A custom call whose last operands are those of `weights` that are arrays."""
    indices = np.array([weight.index if isinstance(weight, Addressed) else -1 for weight in weights], np.int32)
    arrays = [weight for weight in weights if not isinstance(weight, Addressed)]
    call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return call(*operands, *arrays, pool=np.int64(pool.binding().owner.pool.id), addresses=indices, **attributes)
