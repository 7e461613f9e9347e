"""The pool: slots on the device, the store behind them, and the manager that moves experts between the two."""

from jax_moe_offload.pool.budget import PoolPlan, plan_pool
from jax_moe_offload.pool.pool import ExpertPool
from jax_moe_offload.pool.stats import Stats
from jax_moe_offload.store import Activation, ExpertShape

__all__ = ["Activation", "ExpertPool", "ExpertShape", "PoolPlan", "Stats", "plan_pool"]
