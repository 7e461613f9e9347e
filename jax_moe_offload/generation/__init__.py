"""Text generation from a checkpoint, within a memory budget."""

from jax_moe_offload.conversation.chat_formats.turn import (
    ArgumentsDelta,
    ContentDelta,
    ReasoningDelta,
    ReplyEvent,
    ToolCall,
    ToolCallStart,
)
from jax_moe_offload.conversation.reply import Reply, ReplyStream
from jax_moe_offload.engine.engine import Activity
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Logprobs
from jax_moe_offload.generation.chat import Chat
from jax_moe_offload.generation.llm import LLM
from jax_moe_offload.generation.loader import load
from jax_moe_offload.loading.plan import Plan
from jax_moe_offload.models.forward import Outputs
from jax_moe_offload.models.module import CausalLM
from jax_moe_offload.models.variables import Linear
from jax_moe_offload.streams import Generation, Stream

__all__ = [
    "LLM",
    "Activity",
    "ArgumentsDelta",
    "CausalLM",
    "Chat",
    "ContentDelta",
    "Generation",
    "Linear",
    "Logprobs",
    "Outputs",
    "Plan",
    "ReasoningDelta",
    "Reply",
    "ReplyEvent",
    "ReplyStream",
    "Sampling",
    "Stream",
    "ToolCall",
    "ToolCallStart",
    "load",
]
