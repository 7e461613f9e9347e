"""Text generation from a checkpoint, within a memory budget."""

from jax_moe_offload.generation.llm import LLM
from jax_moe_offload.generation.loading import load
from jax_moe_offload.generation.plan import Plan
from jax_moe_offload.generation.stream import Generation, Stream

__all__ = ["LLM", "Generation", "Plan", "Stream", "load"]
