"""DeepSeek's groups of experts, which older versions of llama.cpp's converter left out of their files."""

import re
from typing import NamedTuple

from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_NAME_KEYS = "name", "basename", "base_model.0.name", "base_model.0.repo_url", "source.url", "source.repo_url"


class _Grouped(NamedTuple):
    """A model that picks its experts from the best of several groups."""

    names: str  # a pattern of its name, and of those of its relatives
    scoring: str
    sizes: tuple[int, int, float]  # its experts, those for a token, and the scale of their weights
    groups: int
    groups_used: int


_GROUPED = (
    _Grouped(r"deepseek\W?(v3|r1|prover\W?v2)", "sigmoid", (256, 8, 2.5), 8, 4),
    _Grouped(r"deepseek\W?(coder\W?)?v2(?!.*lite)", "softmax", (160, 6, 16.0), 8, 3),
)


def expert_groups(model: GgufModel, scoring: object) -> tuple[int, int] | None:
    """The groups, and how many a token uses, of a `deepseek2` that is known by its sizes or by its name."""
    experts, used = model.integer("expert_count"), model.integer("expert_used_count")
    sizes = experts, used, model.number("expert_weights_scale", 1)
    name = " ".join(f"{model.metadata.value(f'general.{key}')!s:.200}" for key in _NAME_KEYS).lower().replace("_", " ")
    is_lite = (experts, used) == (64, 6)  # V2-Lite, and the models with its shape, have no groups.
    for known in _GROUPED:
        fits = experts % known.groups == 0 and experts // known.groups * known.groups_used >= used
        is_named = fits and not is_lite and re.search(known.names, name)
        if scoring == known.scoring and (sizes == known.sizes or is_named):
            return known.groups, known.groups_used
    return None
