"""A dense MLP beside the experts, each between norms of its own, and a router with a third norm."""

import dataclasses

import jax

from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.norm import Normed, Term

_NORMS = {
    "before_dense": "pre_feedforward_layernorm.weight",
    "after_dense": "post_feedforward_layernorm_1.weight",
    "before_experts": "pre_feedforward_layernorm_2.weight",
    "after_experts": "post_feedforward_layernorm_2.weight",
    "before_router": "router.scale",
}


@dataclasses.dataclass(frozen=True)
class ParallelMlp(SparseMlp):
    """`name` is the layer's, and `shared` is the dense MLP. It takes the residual stream itself, in float32."""

    epsilon: float = 0.0

    def weights(self) -> Tree:
        assert self.shared is not None
        return {
            **{key: Weight.named(f"{self.name}.{tensor}", self.hidden) for key, tensor in _NORMS.items()},
            "router": self._router.weights(),
            "expert_scales": Weight.named(f"{self.name}.router.per_expert_scale", self.experts, float32=True),
            "dense": self.shared.weights(),
        }

    def __call__(self, weights: Tree, x: jax.Array, current: Pass) -> tuple[Term, ...]:
        """Its steps are in the order of `SparseMlp`'s, and so share kernels in the same way."""
        assert self.shared is not None
        runtime, norm, dense = current.runtime, self._norm, weights["dense"]
        projected = self.shared.gate_up.padded(dense["gate_up"], norm(weights["before_dense"], x, runtime), runtime)
        logits, inputs = self.router_logits(weights, x, runtime), norm(weights["before_experts"], x, runtime)
        inner = self.shared.activate(projected, inputs.dtype, runtime)
        ids, scores = self.route(weights, logits, current)
        routed = self.routed(weights, inputs, ids, scores, current)
        return (
            Normed(self.shared.down(dense["down"], inner, runtime), norm.with_scale(weights["after_dense"])),
            Normed(routed, norm.with_scale(weights["after_experts"])),
        )

    def router_logits(self, weights: Tree, x: jax.Array, runtime: Runtime) -> jax.Array:
        norm = dataclasses.replace(self._norm, gain=self.hidden**-0.5)
        return self._router(weights["router"], norm(weights["before_router"], x, runtime), runtime)

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm(self.name, self.hidden, self.epsilon)

    @property
    def _router(self) -> Projection:
        name = f"{self.name}.router.proj"
        return Projection(self.hidden, {name: self.experts}, sensitive=(name,))
