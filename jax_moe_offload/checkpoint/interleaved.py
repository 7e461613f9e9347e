"""Matrices that a checkpoint fuses, and that models ask for apart.

Qwen3-Next has its delta net's projections key head by key head, and Granite 4 its shared MLP's gate and then its up.
Inkling stacks the message queries of all its looped layers in two tensors.
"""

import re
from typing import NamedTuple

import numpy as np

from jax_moe_offload.checkpoint.config import Config

_PARTS = {"qkv": ("qkvz", [0, 1, 2]), "z": ("qkvz", [3]), "b": ("ba", [0]), "a": ("ba", [1])}
_CONVOLUTIONS = [f"{part}_conv1d.weight" for part in "qkv"]


class Interleaved(NamedTuple):
    """Some rows of another matrix."""

    name: str
    length: int  # of that matrix
    rows: np.ndarray


def find_interleaved(config: Config | None, name: str) -> Interleaved | None:
    if config is None:
        return None
    finders = {"qwen3_next": _in_delta_net, "granitemoehybrid": _in_shared_mlp}
    finders |= dict.fromkeys(("inkling2_loop", "inkling2_loop_text"), _in_message_queries)
    find = finders.get(str(config.value("model_type")))
    return find(config, name) if find else None


def find_joined_convolution(name: str, shape: tuple[int, ...]) -> Interleaved | None:
    """GLM-5.3 is published with a convolution each for q, k and v, which transformers may save as one."""
    block, _, part = name.rpartition(".self_attn.")
    if part not in _CONVOLUTIONS:
        return None
    rows = np.arange(shape[0]) + shape[0] * _CONVOLUTIONS.index(part)
    return Interleaved(f"{block}.self_attn.conv1d.weight", len(_CONVOLUTIONS) * shape[0], rows)


def looped_layers(config: Config) -> range:
    """The layers that Inkling repeats. Its published config has a section for them, and transformers other keys."""
    own = config.part("loop_config")
    start = own.integer("core_start", config.integer("loop_layer_index_start", 6))
    return range(start, own.integer("core_end", config.integer("loop_layer_index_end", 18)))


def _in_message_queries(config: Config, name: str) -> Interleaved | None:
    if not (found := re.fullmatch(r"model\.layers\.(\d+)\.(q|k|v|mlp)_message_query", name)):
        return None
    layers, tensor = looped_layers(config), "kv_queries" if found[2] in "kv" else "queries"
    row = 2 * layers.index(int(found[1])) + (found[2] in ("v", "mlp"))
    return Interleaved(f"model.middle_cycle_cross_pass_{tensor}", 2 * len(layers), np.array([row]))


def _in_shared_mlp(config: Config, name: str) -> Interleaved | None:
    layer, _, part = name.rpartition(".shared_mlp.")
    if part not in ("gate_proj.weight", "up_proj.weight"):
        return None
    width = config.integer("shared_intermediate_size", 1024)
    rows = np.arange(width) + width * (part == "up_proj.weight")
    return Interleaved(f"{layer}.shared_mlp.input_linear.weight", 2 * width, rows)


def _in_delta_net(config: Config, name: str) -> Interleaved | None:
    block, _, part = name.removesuffix(".weight").rpartition(".in_proj_")
    if part not in _PARTS:
        return None
    key_heads, key_size = config.integer("linear_num_key_heads", 16), config.integer("linear_key_head_dim", 128)
    shared = config.integer("linear_num_value_heads", 32) // key_heads
    values, (fused, wanted) = shared * config.integer("linear_value_head_dim", 128), _PARTS[part]
    sizes = [key_size, key_size, values, values] if fused == "qkvz" else [shared, shared]
    pieces = np.split(np.arange(key_heads * sum(sizes)).reshape(key_heads, -1), np.cumsum(sizes), axis=1)
    rows = np.concatenate([pieces[index].ravel() for index in wanted])
    return Interleaved(f"{block}.in_proj_{fused}.weight", key_heads * sum(sizes), rows)
