"""From the names by which a model asks for its tensors back to those that its checkpoint has."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.interleaved import find_interleaved
from jax_moe_offload.checkpoint.original_names import module_name
from jax_moe_offload.checkpoint.tensors import Shards, TensorSource

# How a family's published safetensors differ, for a source that has no such names of its own.
_PUBLISHED = {
    **dict.fromkeys(("granitemoe", "granitemoehybrid"), ((".router.weight", ".router.layer.weight"),)),
    "laguna": ((".gate.e_score_correction_bias", ".experts.e_score_correction_bias"),),
    "mimo_v2_flash": ((".sinks", ".attention_sink_bias"),),
    "mistral4": (("model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")),
    "nemotron_h": (
        ("model.embed_tokens.", "model.embeddings."),
        ("model.norm.", "model.norm_f."),
        ("model.", "backbone."),
    ),
}


def is_router(module: str) -> bool:
    return module.endswith((".gate", ".router", ".router.layer", ".router.proj"))


class Place(NamedTuple):
    """Where a tensor that the model asks for lies: in these `rows` of the `length` that the tensor `name` has."""

    name: str
    length: int
    rows: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
    """It holds no file open, so it outlasts a move of the checkpoint."""

    config: Config
    stored: Mapping[str, str]

    @classmethod
    def of(cls, config: Config, source: TensorSource, names: Iterable[str]) -> Self:
        stored = {}
        for asked in names:
            name = published = fused.name if (fused := find_interleaved(config, asked)) else asked
            for ours, theirs in _PUBLISHED.get(config.text("model_type") or "", ()):
                published = published.replace(ours, theirs)
            stored[name] = (source.name_in_files(name) if isinstance(source, Shards) else None) or published
        return cls(config, stored)

    def place(self, name: str, rows: int) -> Place:
        found = Place(*find_interleaved(self.config, name) or (name, rows, np.arange(rows)))
        return found._replace(name=self.stored.get(found.name, found.name))

    def of_module(self, name: str, rows: int) -> Place:
        """As `place`, but under the name of transformers' module, which is the one that PEFT uses."""
        found = self.place(name, rows)
        return found._replace(name=module_name(self.config.value("model_type"), found.name))

    def __deepcopy__(self, _: object) -> Self:
        return self
