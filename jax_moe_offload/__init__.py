"""Mixture-of-Experts models from JAX, when the experts do not fit on the GPU."""

from jax_moe_offload import linen
from jax_moe_offload.errors import CheckpointError, PoolError
from jax_moe_offload.generation import LLM, Chat, Generation, load
from jax_moe_offload.layers import MoE, Routing, apply_experts
from jax_moe_offload.placement import LRU, Adaptive, Policy, Static, Threshold, Usage
from jax_moe_offload.pool import Activation, ExpertPool, Stats
from jax_moe_offload.store import Packed

__all__ = [
    "LLM",
    "LRU",
    "Activation",
    "Adaptive",
    "Chat",
    "CheckpointError",
    "ExpertPool",
    "Generation",
    "MoE",
    "Packed",
    "Policy",
    "PoolError",
    "Routing",
    "Static",
    "Stats",
    "Threshold",
    "Usage",
    "apply_experts",
    "linen",
    "load",
]
