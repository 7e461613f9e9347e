"""Mamba-2: a state space whose memory has one size whatever the context."""

import dataclasses
import functools

import jax
import numpy as np

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.row_state import rows_of, with_row_state
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.drafts import pending_shape
from jax_moe_offload.ops.mamba import MambaHeads, MambaWeights, mamba_step
from jax_moe_offload.ops.sequences import BLOCK


@dataclasses.dataclass(frozen=True)
class Mamba:
    """A `Mixer`: `MambaHeads` between two projections."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    heads: MambaHeads
    convolution_bias: bool = True
    bias: bool = False  # on the projections

    def __post_init__(self) -> None:
        if self.heads.count % self.heads.groups:
            raise CheckpointError(
                f"the config gives {self.heads.count} Mamba heads, which n_groups={self.heads.groups} must divide"
            )

    def weights(self) -> Tree:
        heads, by_head = self.heads, {"log_rate": "A_log", "step_bias": "dt_bias", "skip": "D"}
        bias = Weight.named(f"{self.name}.conv1d.bias", heads.channels) if self.convolution_bias else None
        return {
            "inputs": self._in.weights(),
            "convolution": Weight.named(f"{self.name}.conv1d.weight", heads.channels, 1, heads.taps),
            "convolution_bias": bias,
            **{
                key: Weight.named(f"{self.name}.{tensor}", heads.count, float32=True) for key, tensor in by_head.items()
            },
            "norm": Weight.named(f"{self.name}.norm.weight", heads.width),
            "out": self._out.weights(),
        }

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        pending = pending_shape(size.rows, size.drafts, self._in.width)
        return LayerCache(rows=rows_of(self.heads.state, size.rows), pending=pending)

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        heads = self.heads
        block = heads.count * (4 * BLOCK * (BLOCK + heads.state_size) + 4 * heads.state_size * heads.size)
        return 4 * (6 * tokens * self._in.width + block)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        heads, own = self.heads, MambaWeights._make(map(weights.get, MambaWeights._fields))
        projected, pending = self._in(weights["inputs"], x, current.runtime), cache.pending
        if current.decode:
            step = cache.rows, current.rows, current.runtime, current.drafts, pending
            y, states, pending = mamba_step(heads, own, projected, *step)
        else:
            inputs = (projected, current.positions) if current.packed else (projected,)
            y, states = with_row_state(functools.partial(heads.scan, own), heads.state, cache.rows, current, *inputs)
        return self._out(weights["out"], y, current.runtime), LayerCache(rows=states, pending=pending)

    @property
    def _in(self) -> Projection:
        columns = self.heads.width + self.heads.channels + self.heads.count
        return Projection(self.hidden, {f"{self.name}.in_proj": columns}, self.bias)

    @property
    def _out(self) -> Projection:
        return Projection(self.heads.width, {f"{self.name}.out_proj": self.hidden}, self.bias)
