"""The gated delta net: linear attention, whose state has one size whatever the context."""

import dataclasses

import jax
import numpy as np

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.delta_chunk import delta_chunk, delta_sequences, reference_scratch_bytes
from jax_moe_offload.ops.delta_heads import DeltaHeads, DeltaState, DeltaWeights
from jax_moe_offload.ops.delta_step import delta_step, pending_columns
from jax_moe_offload.ops.drafts import pending_shape


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """A `Mixer`: `DeltaHeads` between two projections."""

    name: str = dataclasses.field(compare=False)
    hidden: int
    heads: DeltaHeads

    def __post_init__(self) -> None:
        if self.heads.value_heads % self.heads.key_heads:
            raise CheckpointError(
                f"the config gives {self.heads.key_heads} key heads and {self.heads.value_heads} value heads;"
                " linear_num_key_heads must divide linear_num_value_heads"
            )

    def weights(self) -> Tree:
        return {"inputs": self._in.weights(), "heads": self._head_weights, "out": self._out.weights()}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        heads = self.heads
        shapes = (heads.taps - 1, heads.window_columns), (heads.value_heads, heads.key_size, heads.value_size)
        states = DeltaState._make(jax.ShapeDtypeStruct((size.rows, *shape), np.float32) for shape in shapes)
        return LayerCache(rows=states, pending=pending_shape(size.rows, size.drafts, pending_columns(heads)))

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        return 5 * 4 * tokens * sum(self.heads.widths) + reference_scratch_bytes(self.heads)

    def __call__(self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        runtime, pending = current.runtime, cache.pending
        by_token = x.shape[:1] if current.decode else x.shape[:2]
        projected, *apart = (own.reshape(*by_token, -1) for own in self._project(weights, x, current))
        if current.decode:
            step = cache.rows, current.rows, runtime, current.drafts, pending, tuple(apart)
            output, states, pending = delta_step(self.heads, weights["heads"], projected, *step)
        elif cache.rows is None:
            sequences = self.heads.joined(projected, *apart)
            output = delta_sequences(self.heads, weights["heads"], sequences, current.mask, current.document_positions)
            states = None
        else:
            own = cache.rows, current.continues, current.mask
            output, states = delta_chunk(self.heads, weights["heads"], projected, *own, runtime, tuple(apart))
        return self._out(weights["out"], output, runtime).reshape(x.shape), LayerCache(rows=states, pending=pending)

    def _project(self, weights: Tree, x: jax.Array, current: Pass) -> tuple[jax.Array, ...]:
        """The projections of x, as `DeltaHeads.joined` takes them."""
        return (self._in.padded(weights["inputs"], x, current.runtime),)

    @property
    def _head_weights(self) -> DeltaWeights:
        return DeltaWeights._make(
            [
                Weight.named(f"{self.name}.conv1d.weight", self.heads.channels, 1, self.heads.taps),
                Weight.named(f"{self.name}.norm.weight", self.heads.value_size),
                Weight.named(f"{self.name}.A_log", self.heads.value_heads, float32=True),
                Weight.named(f"{self.name}.dt_bias", self.heads.value_heads, float32=True),
            ]
        )

    @property
    def _in(self) -> Projection:
        names = (f"{self.name}.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
        return Projection(self.hidden, dict(zip(names, self.heads.widths, strict=True)))

    @property
    def _out(self) -> Projection:
        return Projection(self.heads.value_heads * self.heads.value_size, {f"{self.name}.out_proj": self.hidden})
