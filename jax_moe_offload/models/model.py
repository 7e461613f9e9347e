"""Loads a decoder's weights: the dense ones onto the device, and the experts into a pool."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from jax_moe_offload.checkpoint import TensorSource
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.pool import ExpertPool

Progress = Callable[[str, int, int], None]  # (stage, done, total)


@dataclasses.dataclass(frozen=True)
class Model:
    decoder: Decoder
    dtype: np.dtype
    weights: Tree
    pool: ExpertPool

    @classmethod
    def load(
        cls,
        decoder: Decoder,
        source: TensorSource,
        dtype: np.dtype,
        pool: ExpertPool,
        progress: Progress,
        quantize: str | None = None,
    ) -> Self:
        """Fills an empty pool. Every tensor is checked before the first is read."""
        dense, structure = jax.tree.flatten(decoder.weights())
        for weight in dense:
            weight.check(source)
        experts = [mlp.expert_tensors(source) for mlp in decoder.sparse_mlps]

        for done, (gate, up, down) in enumerate(experts):
            progress("Loading experts", done, len(experts))
            pool.add_layer(gate, up, down, layout="out_in", dtype=dtype, quantize=quantize)
        pool.start()
        progress("Loading experts", len(experts), len(experts))

        arrays = []
        for done, weight in enumerate(dense, start=1):
            # Waiting frees each host copy before the next is made.
            arrays.append(jax.device_put(weight.read(source, dtype), pool.device).block_until_ready())
            progress("Loading dense weights", done, len(dense))
        return cls(decoder, dtype, jax.tree.unflatten(structure, arrays), pool)
