"""What a benchmark is asked to do."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.bench.workload import Workload
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.placement import Trace
from jax_moe_offload.stand_ins import find_stand_in

DEFAULT_PARTS = ("decode", "block", "prompt", "batch", "memory")
PARTS = (*DEFAULT_PARTS, "depth", "long", "prefix", "agent", "drafts", "compile")
CONTEXT = 4096
GPU_SHARES = 1.0, 0.9023, 0.5, 0.25, 0.0
GPU_PROMPT, CPU_PROMPT, TIMED_PROMPTS = 2048, 128, 2
GPU_LONG_PROMPT, CPU_LONG_PROMPT = 32768, 2048
SLOW_TOKENS = 16  # for a slow peer

T = TypeVar("T")


def open_model(model: str, quantize: str | None) -> Checkpoint:
    """What `--model` names. One that comes without weights gets random ones, already packed as `quantize` says."""
    if (stand_in := find_stand_in(model)) is None:
        return Checkpoint.open(model)
    return random_checkpoint(stand_in.config, quantize, stand_in.mixture)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `bench`. None leaves a choice to the machine."""

    model: str
    trace: str | None
    resident: tuple[float, ...] | None
    prompt_resident: tuple[float, ...]
    prompt_tokens: int | None
    long_tokens: int | None
    sequences: tuple[int, ...]
    parts: tuple[str, ...]
    requests: int
    tokens: int
    gpu_memory: str | None
    dtype: str | None
    quantize: str | None
    pool_options: dict[str, Any]
    quantize_dense: str | None = None
    max_context: int | None = None
    kv_dtype: str | None = None

    def open_checkpoint(self) -> Checkpoint:
        return open_model(self.model, self.quantize)

    def workload(self, text: bool = True) -> Workload:
        trace = None if self.trace is None else Trace.load(self.trace)
        return Workload.of(self.open_checkpoint(), trace, self.requests, self.tokens, text)

    def context(self, longest: int) -> int:
        """The `max_context` that both engines get, if the longest request has this many tokens."""
        if self.max_context is not None and self.max_context < longest:
            raise ValueError(
                f"--max_context={self.max_context} is less than the longest request's {longest} tokens; raise it"
            )
        return self.max_context or max(CONTEXT, longest)

    def loads(self, shares: Sequence[T]) -> list[Sequence[T]]:
        """Groups falling shares by the load that serves them. Only a pool with every expert in RAM can shrink."""
        return [shares] if self.pool_options.get("host", "all") == "all" else [[share] for share in shares]
