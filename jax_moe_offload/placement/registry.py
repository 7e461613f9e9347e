"""Policies by name: the library's own, and a user's as `module:Class`."""

import inspect
import pkgutil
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
        if ":" in policy:
            return _import_policy(policy)
        if policy not in POLICIES:
            raise ValueError(f"policy={policy!r} is unknown; give one of {names}, module:Class, or a policy object")
        return POLICIES[policy]()
    if isinstance(policy, type):
        raise TypeError(f"policy={policy.__name__} is a class; give an instance, {policy.__name__}()")
    if missing := _missing_methods(policy):
        raise TypeError(f"policy={policy!r} lacks the methods {missing}; add them, or give one of {names}")
    return policy


def _import_policy(name: str) -> Policy:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"policy={name!r} cannot be imported ({error}); give module:Class, as in my_policy:MostUsed for a class in "
            "my_policy.py, whose folder is on PYTHONPATH"
        ) from error
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"policy={name!r} cannot be called with no arguments ({error}); name a class or function that can"
        ) from error
    policy: Policy = factory()
    if missing := _missing_methods(policy):
        raise ValueError(f"policy={name!r} lacks the methods {missing}; add them")
    return policy


def _missing_methods(policy: object) -> str:
    methods = "reset", "observe", "propose", "scores"
    return ", ".join(name for name in methods if not callable(getattr(policy, name, None)))
