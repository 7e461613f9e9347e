"""One module per family, named after its `model_type`, with its `DEFAULTS` and `build(config) -> Decoder`.

One whose checkpoints may have a layer for multi-token prediction also has `draft_layer(config) -> DraftLayer`.
"""

import dataclasses
import importlib
import pkgutil
from types import ModuleType

from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.checkpoint.formats import PackedSource
from jax_moe_offload.checkpoint.quantization import declared_formats
from jax_moe_offload.checkpoint.tensors import Shards
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_layer import DraftLayer

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))
_ALIASES = {
    "gemma4_text": "gemma4",
    "glm5_next_text": "glm5_next",
    "inkling2_loop_text": "inkling2_loop",
    "qwen3_5_moe_text": "qwen3_5_moe",
    **dict.fromkeys(("kimi_k2", "kimi_k25"), "deepseek_v3"),
    **dict.fromkeys(("qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), "qwen4_exp"),
}


def family_name(config: Config) -> str:
    model_type = config.choice("model_type", (*FAMILIES, *_ALIASES))
    return _ALIASES.get(model_type, model_type)


def _family(config: Config) -> ModuleType:
    return importlib.import_module(f"{__name__}.{family_name(config)}")


def with_family_defaults(config: Config) -> Config:
    return config.with_defaults(_family(config).DEFAULTS)


def build_decoder(config: Config) -> Decoder:
    decoder = _family(config).build(with_family_defaults(config))
    return decoder.with_formats(declared_formats(config))


def build_draft_layer(config: Config) -> DraftLayer | None:
    build = getattr(_family(config), "draft_layer", None)
    return build and build(with_family_defaults(config))


def checkpoint_decoder(checkpoint: Checkpoint) -> Decoder:
    """As in transformers, a head that differs from the embedding is used even if the config ties the two."""
    decoder = build_decoder(checkpoint.config)
    if isinstance(checkpoint.tensors, PackedSource):
        decoder = decoder.with_formats(checkpoint.tensors)
    else:
        decoder = dataclasses.replace(decoder, dense_formats=None)
    if decoder.tied and isinstance(checkpoint.tensors, Shards) and checkpoint.tensors.has_own_head():
        return dataclasses.replace(decoder, tied=False)
    return decoder
