"""What a model calls: the expert call, the router, and the Flax module that joins them."""

from jax_moe_offload.layers.experts import apply_experts
from jax_moe_offload.layers.moe import MoE
from jax_moe_offload.ops.router import Routing

__all__ = ["MoE", "Routing", "apply_experts"]
