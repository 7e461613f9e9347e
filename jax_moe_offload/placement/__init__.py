"""Which experts hold the slots: policies, their profiles, routing traces and a simulator. Pure NumPy."""

from jax_moe_offload.placement.adaptive import Adaptive
from jax_moe_offload.placement.lru import LRU
from jax_moe_offload.placement.policy import Policy, check_moves, initial_placement
from jax_moe_offload.placement.profile import Profile
from jax_moe_offload.placement.recorder import TraceRecorder
from jax_moe_offload.placement.registry import POLICIES, make_policy
from jax_moe_offload.placement.simulator import Replay, simulate, simulate_belady
from jax_moe_offload.placement.static import Static
from jax_moe_offload.placement.synthetic import synthesize
from jax_moe_offload.placement.threshold import Threshold
from jax_moe_offload.placement.trace import Trace
from jax_moe_offload.placement.usage import Usage

__all__ = [
    "LRU",
    "POLICIES",
    "Adaptive",
    "Policy",
    "Profile",
    "Replay",
    "Static",
    "Threshold",
    "Trace",
    "TraceRecorder",
    "Usage",
    "check_moves",
    "initial_placement",
    "make_policy",
    "simulate",
    "simulate_belady",
    "synthesize",
]
