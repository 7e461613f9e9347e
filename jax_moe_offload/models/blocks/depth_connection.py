"""Inkling's residual stream, which keeps groups of layers' outputs apart in slots; see `ops.depth_mix`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.short_convolution import Convolution
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.depth_mix import DepthMix, MixWeights, SlotUpdate, depth_mix
from jax_moe_offload.ops.norm import Residual, add_norm

PENDING = 0  # the first slot, in which an MLP's output waits for its convolution


@dataclasses.dataclass(frozen=True)
class DepthConnection:
    """A `Connection`, whose block gets a tuple if there are several outputs. It can be a decoder's last norm too."""

    mix: DepthMix
    described: MixWeights  # of `Weight`s. A looped layer's first pass also holds the gates that later passes use.
    slot: int = PENDING  # that the block's output goes to
    replaces: bool = True  # what that slot holds, instead of adding to it

    def weights(self) -> Tree:
        return self.described

    def open(self, weights: Tree, x: Residual, runtime: Runtime) -> tuple[Any, Callable[..., Residual]]:
        total, inputs = depth_mix(self.mix, weights, x, runtime)
        update = functools.partial(SlotUpdate, total, slot=self.slot, replaces=self.replaces)
        return inputs[0] if len(inputs) == 1 else tuple(inputs), lambda *terms: update(terms)

    def __call__(self, weights: Tree, x: Residual, runtime: Runtime) -> jax.Array:
        return self.open(weights, x, runtime)[0]


@dataclasses.dataclass(frozen=True)
class EmbeddingNorm:
    """A `Prelude` for the first layer. Every slot starts as the embedding, and becomes its norm."""

    norm: RmsNorm

    def weights(self) -> Tree:
        return self.norm.weights()

    def cache(self, size: CacheSize) -> LayerCache:
        return LayerCache()

    def scratch_bytes(self, tokens: int) -> int:
        return 0

    def __call__(self, weights: Tree, x: Residual, cache: LayerCache, current: Pass) -> tuple[Residual, LayerCache]:
        slots = Residual(x.x.reshape(-1, self.norm.size))
        _, normed = add_norm(slots, self.norm.with_scale(weights), jnp.float32, current.runtime)
        return Residual(normed.reshape(x.x.shape)), cache


@dataclasses.dataclass(frozen=True)
class MlpConvolution:
    """A `Prelude` that convolves the output of the MLP before it, since only a layer's first half has a cache."""

    convolution: Convolution
    slot: int  # that the result is added to

    def weights(self) -> Tree:
        return self.convolution.weights()

    def cache(self, size: CacheSize) -> LayerCache:
        return LayerCache(rows=self.convolution.cache(size))

    def scratch_bytes(self, tokens: int) -> int:
        return self.convolution.scratch_bytes(tokens)

    def __call__(self, weights: Tree, x: Residual, cache: LayerCache, current: Pass) -> tuple[Residual, LayerCache]:
        output: Any = x.terms[0] if x.terms else x.x[..., : self.convolution.sizes.channels]
        y, ring = self.convolution(weights, output, cache.rows, current)
        return SlotUpdate(x.x, (y,), slot=self.slot), LayerCache(rows=ring)
