"""Nemotron's latent experts: their input is projected to a narrower size, and their output back."""

import dataclasses

import jax
import numpy as np

from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.norm import Residual, Term, add, narrowed


@dataclasses.dataclass(frozen=True)
class LatentMlp(SparseMlp):
    """`hidden` is the latent size, and `outer` the model's hidden size, which the router and the shared expert read."""

    outer: int = 0

    def weights(self) -> Tree:
        return super().weights() | {"to_latent": self._to_latent.weights(), "from_latent": self._from_latent.weights()}

    def scratch_bytes(self, tokens: int, dtype: np.dtype) -> int:
        return super().scratch_bytes(tokens, dtype) + 2 * 4 * tokens * (self.outer + self.hidden)

    def __call__(self, weights: Tree, x: jax.Array, current: Pass) -> tuple[Term, ...]:
        """Its steps are in the order of `SparseMlp`'s, and so share kernels in the same way."""
        assert self.shared is not None
        runtime = current.runtime
        projected = self._in.padded(weights["inputs"], x, runtime)
        latent = narrowed(self._to_latent(weights["to_latent"], x, runtime), x.dtype, runtime)
        inner = self.shared.activate(projected, x.dtype, runtime, self.experts)
        ids, scores = self.route(weights, projected, current)
        routed = self.routed(weights, latent, ids, scores, current)
        shared = self.shared.down(weights["shared_down"], inner, runtime)
        return (add(Residual(shared, (self._from_latent(weights["from_latent"], routed, runtime),)), x.dtype, runtime),)

    @property
    def _in(self) -> Projection:
        return dataclasses.replace(super()._in, inputs=self.outer)

    @property
    def _to_latent(self) -> Projection:
        return Projection(self.outer, {f"{self.name}.fc1_latent_proj": self.hidden})

    @property
    def _from_latent(self) -> Projection:
        return Projection(self.hidden, {f"{self.name}.fc2_latent_proj": self.outer})
