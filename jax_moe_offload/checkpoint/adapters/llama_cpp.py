"""An adapter from llama.cpp's `convert_lora_to_gguf.py`, which reorders its factors as it does a model's matrices."""

import math

import numpy as np

from jax_moe_offload import store
from jax_moe_offload.checkpoint.adapters.pair import Pair, Shapes, cannot_apply, check_pair
from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import damaged
from jax_moe_offload.checkpoint.gguf import Location
from jax_moe_offload.checkpoint.gguf.architectures import ARCHITECTURES
from jax_moe_offload.checkpoint.gguf.conversion import Conversion, Stored
from jax_moe_offload.checkpoint.gguf.files import Files

_LATENT = "deepseek_v2", "deepseek_v3", "glm4_moe_lite"  # one architecture to llama.cpp


def read_llama_cpp(location: Location, config: Config, family: str, shapes: Shapes) -> dict[str, Pair]:
    files = Files(location)
    _check_metadata(files.metadata, family)
    alpha = files.metadata.number("adapter.lora.alpha", 0, zero=True)
    heads = config.integer("num_attention_heads")
    sizes = {"head_dim": config.integer("head_dim", config.integer("hidden_size") // heads)}
    sizes["num_key_value_heads"] = config.optional_integer("num_key_value_heads") or heads
    adapted = {name.rpartition(".lora_")[0] for name in files.tensors}
    conversion, pairs, used = Conversion(config.with_defaults(sizes), adapted, family), {}, set[str]()
    for name, shape in shapes.items():
        parts = conversion.halves(name, shape) or [conversion.find(name, shape)]
        found = {stored.name: _read_pair(files, stored) for stored in parts if stored and stored.name in adapted}
        firsts, seconds = ([factors[index] for factors in found.values()] for index in (0, 1))
        if len(found) == len(parts) and all(np.array_equal(firsts[0], a) for a in firsts):
            pairs[name] = Pair(firsts[0], np.concatenate(seconds), alpha / len(firsts[0]) if alpha else 1.0)
            used.update(f"{matrix}.lora_{letter}" for matrix in found for letter in "ab")
    if unused := files.tensors.keys() - used:
        raise cannot_apply(files.origin, min(unused))
    return pairs


def _check_metadata(metadata: Config, family: str) -> None:
    if metadata.value("general.type") != "adapter":
        raise metadata.error("general.type", "'adapter', as convert_lora_to_gguf.py writes it")
    metadata.choice("adapter.type", ("lora",))
    if "adapter.alora.invocation_tokens" in metadata:
        raise metadata.error("adapter.alora.invocation_tokens", "absent, as only plain LoRA is applied")
    same = _LATENT if family in _LATENT else (family,)
    fitting = [name for name, architecture in ARCHITECTURES.items() if architecture.model_type in same]
    if metadata.value("general.architecture") not in fitting:
        raise metadata.error("general.architecture", f"that of the model, {' or '.join(fitting)}")


def _read_pair(files: Files, stored: Stored) -> tuple[np.ndarray, np.ndarray]:
    factors = [f"{stored.name}.lora_{letter}" for letter in "ab"]
    if not all(factor in files.tensors for factor in factors):
        raise damaged(files.origin, f"it has only one of the two factors of {stored.name}")
    a, b = (_read(files, factor) for factor in factors)
    check_pair(files.origin, stored.name, a, b, stored.shape)
    return stored.columns_in_order(a), stored.rows_in_order(b)


def _read(files: Files, name: str) -> np.ndarray:
    (kind, shape, _), data = files.tensors[name], files.read(name)
    if not kind.is_packed:
        return data.view(kind.packing).astype(np.float32).reshape(shape)
    rows = math.prod(shape[:-1])
    return store.dequantize(store.Packed(kind.packing, data.reshape(rows, -1)), (rows, shape[-1])).reshape(shape)
