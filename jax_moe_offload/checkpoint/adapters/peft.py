"""PEFT's folder: `adapter_config.json` and `adapter_model.safetensors`."""

import collections
import json
import math
import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_moe_offload.checkpoint.adapters.pair import Pair, Shapes, cannot_apply, check_pair
from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import ADAPTER_CONFIG, CONFIG, Folder, damaged
from jax_moe_offload.checkpoint.index import plain_name
from jax_moe_offload.checkpoint.interleaved import find_interleaved
from jax_moe_offload.checkpoint.naming import is_router
from jax_moe_offload.checkpoint.safetensors import FLOATS, SafetensorsFile
from jax_moe_offload.errors import CheckpointError

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_NOT_TEXT = r"(.*\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|mm_projector|mtp)\..*"
# Settings that change what an adapter computes. So do those named `use_*` and `*_config`, but for the harmless ones.
_VARIANTS = "lora_bias", "modules_to_save", "layer_replication", "alora_invocation_tokens", "trainable_token_indices"
_HARMLESS = "use_rslora", "runtime_config", "eva_config", "corda_config", "loftq_config", "lora_ga_config"
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal"  # The others change the model's own weights.
_LAGUNA_SHARED = ".shared_expert.", ".shared_experts."  # in its files, and in transformers
# By family: part of a `plain_name`, and what transformers' module has in its place.
_MODULES = {"laguna": _LAGUNA_SHARED} | dict.fromkeys(
    ("granitemoe", "granitemoehybrid"), (".mlp.", ".block_sparse_moe.")
)


def read_peft(folder: Folder, config: Config, shapes: Shapes) -> dict[str, Pair]:
    for name in (ADAPTER_CONFIG, _WEIGHTS):
        folder.fetch([name], quiet=name == ADAPTER_CONFIG)
        if not folder.has(name):
            raise folder.lacks(name, "give the folder that PEFT's save_pretrained wrote, with safetensors")
    settings = Config(folder.read_json(ADAPTER_CONFIG), str(folder.path / ADAPTER_CONFIG))
    _check_plain_lora(settings)
    file, origin = SafetensorsFile(folder.path / _WEIGHTS), str(folder.path / _WEIGHTS)

    parts = collections.defaultdict(list)  # For each of transformers' matrices: our names for it, with their rows.
    for name, shape in shapes.items():
        whole, length, rows = find_interleaved(config, name) or (name, shape[0], slice(None))
        parts[plain_name(whole), (length, shape[1])].append((name, rows))
    known = dict(parts.keys())

    def matrix_of(module: str) -> str:
        name = plain_name(f"{module}.weight")
        return name if name in known else name.replace(_LAGUNA_SHARED[1], _LAGUNA_SHARED[0])

    modules: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, entry in file.entries.items():
        if re.fullmatch(_NOT_TEXT, name):
            continue
        match = _FACTOR.fullmatch(name)
        if not match or matrix_of(match[1]) not in known:
            raise cannot_apply(origin, name)
        if entry.dtype not in FLOATS:
            raise CheckpointError(f"{name} in {origin} has dtype {entry.dtype}; save it in one of {', '.join(FLOATS)}")
        modules[match[1]][match[2]] = name

    pairs: dict[str, Pair] = {}
    for module, factors in modules.items():
        if len(factors) < 2:
            raise damaged(origin, f"it has only one of the two factors of {module}")
        a, b = (file.read(factors[letter]).astype(np.float32) for letter in "AB")
        whole = matrix_of(module)
        check_pair(origin, module, a, b, known[whole])
        scale = _alpha(settings, module) / (math.sqrt(len(a)) if settings.flag("use_rslora") else len(a))
        pairs |= {name: Pair(a, b[rows], scale) for name, rows in parts[whole, known[whole]]}
    return pairs


def write_peft(folder: Path, pairs: Mapping[str, Pair], dropout: float, family: str) -> None:
    """`pairs` go by the names of the checkpoint's matrices. Each file is replaced whole, or not at all."""
    if (folder / CONFIG).exists():
        raise ValueError(f"{folder} holds a model, which would not load with an adapter inside; give another folder")
    # Granite's files name its router's matrix `layer`, and its module has no such child.
    modules = {name.removesuffix(".weight").removesuffix(".layer"): pair for name, pair in pairs.items()}
    if family == "laguna":  # PEFT renames the tensors as transformers does, even those that have the new name.
        modules = {module.replace(_LAGUNA_SHARED[1], _LAGUNA_SHARED[0]): pair for module, pair in modules.items()}
    # One alpha serves all, since llama.cpp's converter reads no other. What remains of a scale goes into b.
    common = collections.Counter((len(a), scale * len(a)) for a, _, scale in modules.values())
    rank, alpha = common.most_common(1)[0][0]
    tensors = {}
    for module, (a, b, scale) in modules.items():
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = a
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = b * np.float32(scale * len(a) / alpha)
    # transformers renames some prefixes as it loads, and PEFT matches a module by the end of its name.
    ends = {module: plain_name(f"{module}.weight").removeprefix("model.").removesuffix(".weight") for module in modules}
    if family in _MODULES:
        ends = {module: end.replace(*_MODULES[family]) for module, end in ends.items()}
    if family in ("granitemoehybrid", "nemotron_h") and any(end.endswith(".out_proj") for end in ends.values()):
        warnings.warn(
            "PEFT refuses adapters on Mamba's out_proj, so it will not load this folder; for PEFT, give add_lora"
            " targets without it",
            RuntimeWarning,
            stacklevel=4,
        )
    routers = [f"{end}.weight" for end in ends.values() if is_router(end)]  # They are no `nn.Linear`s there.
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
        "lora_dropout": 0.0 if routers else dropout,  # PEFT refuses dropout beside `target_parameters`.
        "target_modules": [end for end in ends.values() if not is_router(end)],
        "rank_pattern": {
            ends[module] + ".weight" * is_router(module): len(a)
            for module, (a, _, _) in modules.items()
            if len(a) != rank
        },
    }
    if routers:
        settings["target_parameters"] = routers
    if any("language_model." in module for module in modules):
        settings["exclude_modules"] = _NOT_TEXT
    folder.mkdir(parents=True, exist_ok=True)
    contents = {_WEIGHTS: _as_safetensors(tensors), ADAPTER_CONFIG: json.dumps(settings, indent=2).encode() + b"\n"}
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        for name, content in contents.items():
            Path(scratch, name).write_bytes(content)
        for name in contents:
            os.replace(Path(scratch, name), folder / name)


def _check_plain_lora(settings: Config) -> None:
    settings.choice("peft_type", ("LORA",))
    settings.require("bias", "none")
    for key in settings.names():
        is_variant = key in _VARIANTS or key.startswith("use_") or key.endswith("_config")
        if is_variant and key not in _HARMLESS and settings.value(key):
            raise settings.error(key, "off, as only plain LoRA is applied; merge it with PEFT's merge_and_unload")
    if settings.value("init_lora_weights") not in _PLAIN_STARTS:
        raise settings.error("init_lora_weights", "one that leaves the model's weights alone; save it as a plain LoRA")


def _alpha(settings: Config, module: str) -> float:
    patterns = settings.part("alpha_pattern")
    for pattern in patterns.names():
        try:
            if any(re.match(rf"(.*\.)?({pattern})$", name) for name in (module, f"{module}.weight")):
                return patterns.number(pattern)
        except re.error:
            raise settings.error("alpha_pattern", "keyed by regular expressions") from None
    return settings.number("lora_alpha", 8)


def _as_safetensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    pieces, end = [], 0
    for name, tensor in tensors.items():
        pieces.append(tensor.astype("<f4").tobytes())
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [end, end := end + len(pieces[-1])]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *pieces])
