"""What a benchmark is asked to do."""

import dataclasses
from pathlib import Path
from typing import Any

from jax_moe_offload.bench.weights import RANDOM_MODELS, random_checkpoint
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.folder import MAX_JSON_BYTES, parse_object, read_text
from jax_moe_offload.placement import Trace

PARTS = ("decode", "block", "prompt", "batch", "memory")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `bench`. None leaves a choice to the machine."""

    model: str
    trace: str | None
    resident: tuple[float, ...] | None
    prompt_resident: tuple[float, ...]
    prompt_tokens: int | None
    parts: tuple[str, ...]
    requests: int
    tokens: int
    gpu_memory: str | None
    dtype: str | None
    quantize: str | None
    pool_options: dict[str, Any]

    def random_config(self) -> dict[str, Any] | None:
        """The config of a model that gets random weights: one known by name, or a JSON file on its own."""
        path = Path(self.model).expanduser()
        if path.suffix == ".json":
            return parse_object(read_text(path, MAX_JSON_BYTES), str(path))
        return RANDOM_MODELS.get(self.model.lower())

    def open_checkpoint(self) -> Checkpoint:
        config = self.random_config()
        return Checkpoint.open(self.model) if config is None else random_checkpoint(config, self.quantize)

    def open_trace(self) -> Trace | None:
        return None if self.trace is None else Trace.load(self.trace)
