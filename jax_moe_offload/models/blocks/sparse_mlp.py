"""The Mixture-of-Experts block: a router on the device, and experts in a pool."""

import dataclasses

import jax
import numpy as np

from jax_moe_offload.checkpoint import ExpertTensors, TensorSource
from jax_moe_offload.layers.experts import apply_experts
from jax_moe_offload.layers.router import Routing
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.pool import ExpertShape


@dataclasses.dataclass(frozen=True)
class SparseMlp:
    name: str
    router_name: str  # under `name`
    layer: int  # its index in the pool
    hidden: int
    experts: int
    width: int
    routing: Routing

    def weights(self) -> Tree:
        return {"router": self._router.weights()}

    def expert_shape(self, dtype: np.dtype) -> ExpertShape:
        return ExpertShape(self.experts, self.hidden, self.width, dtype)

    def expert_tensors(self, source: TensorSource) -> ExpertTensors:
        return source.experts(self.name, self.experts, self.hidden, self.width)

    def scratch_bytes(self, tokens: int, dtype: np.dtype) -> int:
        """An upper bound on a call's temporaries: the router's scores as they are sorted, and the experts' own."""
        return 4 * 4 * tokens * self.experts + self.expert_shape(dtype).scratch_bytes(tokens, self.routing.top_k)

    def __call__(self, weights: Tree, x: jax.Array, current: Pass) -> jax.Array:
        ids, shares = self.routing(self._router(weights["router"], x, current.pool))
        if current.choices is not None:
            ids = current.choices[:, :, self.layer]  # The shares stay the router's, so XLA cannot drop its work.
        return apply_experts(current.pool, self.layer, x, ids, shares, current.mask)

    @property
    def _router(self) -> Projection:
        return Projection(self.hidden, {f"{self.name}.{self.router_name}": self.experts})
