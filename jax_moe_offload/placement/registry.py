"""Policies by name."""

from collections.abc import Callable

from jax_moe_offload.placement.adaptive import Adaptive
from jax_moe_offload.placement.lru import LRU
from jax_moe_offload.placement.policy import Policy
from jax_moe_offload.placement.static import Static
from jax_moe_offload.placement.threshold import Threshold

POLICIES: dict[str, Callable[[], Policy]] = {"static": Static, "threshold": Threshold, "lru": LRU, "adaptive": Adaptive}


def make_policy(policy: str | Policy) -> Policy:
    """Returns a new policy for a name, and a policy object as it is."""
    names = ", ".join(map(repr, POLICIES))
    if isinstance(policy, str):
        if policy not in POLICIES:
            raise ValueError(f"policy={policy!r} is unknown; give one of {names}, or a policy object")
        return POLICIES[policy]()
    if isinstance(policy, type):
        raise TypeError(f"policy={policy.__name__} is a class; give an instance, {policy.__name__}()")
    missing = [name for name in ("reset", "observe", "propose", "scores") if not callable(getattr(policy, name, None))]
    if missing:
        raise TypeError(f"policy={policy!r} lacks the methods {', '.join(missing)}; add them, or give one of {names}")
    return policy
