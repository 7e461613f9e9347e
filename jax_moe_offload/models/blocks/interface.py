"""What a decoder and its blocks ask of each other."""

import dataclasses
from typing import Protocol

import jax
import numpy as np

from jax_moe_offload.models.weights import Tree
from jax_moe_offload.pool import ExpertPool


@dataclasses.dataclass(frozen=True)
class Pass:
    """What every block may need to know about one forward pass over `[batch, tokens]`."""

    pool: ExpertPool
    positions: jax.Array  # int32 [batch, tokens]: consecutive in each sequence
    context: int  # above every real token's position: how much of the cache attention reads
    mask: jax.Array | None = None  # bool [batch, tokens]: False for padding, which follows a sequence's real tokens
    choices: jax.Array | None = None  # int32 [batch, tokens, layers, top_k]: ids that replace the routers' own


class Mixer(Protocol):
    """The block that looks at earlier tokens, through a state of its own kind. Padding must not change that state."""

    def weights(self) -> Tree: ...

    def state(self, batch: int, max_context: int, dtype: np.dtype) -> Tree:
        """The state's shapes, as `jax.ShapeDtypeStruct`s. A sequence starts with zeros."""

    def scratch_bytes(self, batch: int, tokens: int, context: int) -> int:
        """An upper bound on a call's temporaries."""

    def __call__(self, weights: Tree, x: jax.Array, state: Tree, current: Pass) -> tuple[jax.Array, Tree]: ...
