"""Text generation from a checkpoint, within a memory budget."""

from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Logprobs
from jax_moe_offload.generation.chat import Chat
from jax_moe_offload.generation.llm import LLM
from jax_moe_offload.generation.loading import load
from jax_moe_offload.generation.plan import Plan
from jax_moe_offload.generation.stream import Generation, Stream

__all__ = ["LLM", "Chat", "Generation", "Logprobs", "Plan", "Sampling", "Stream", "load"]
