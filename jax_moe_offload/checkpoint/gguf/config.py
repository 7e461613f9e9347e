"""From a GGUF's metadata to the `config.json` that it was converted from.

The converter drops some settings. Those take the values of the architecture's published models.
"""

import re

from jax_moe_offload.checkpoint.config import Config
from jax_moe_offload.checkpoint.folder import damaged
from jax_moe_offload.checkpoint.gguf.architectures import ARCHITECTURES
from jax_moe_offload.checkpoint.gguf.architectures.common import NEUTRAL_SETTINGS, Architecture, epsilon, rope
from jax_moe_offload.checkpoint.gguf.files import Files
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel
from jax_moe_offload.errors import CheckpointError

# The tensors that a layer of any architecture may have.
_USUAL = r"(attn_norm|attn_output|ffn_norm|post_attention_norm|ffn_gate_inp|ffn_(gate|up|gate_up|down)_exps)\.weight"


def read_config(files: Files) -> Config:
    """Refuses another architecture, and any tensor or setting that the family would silently leave out."""
    files.metadata.require("general.type", "model")
    name = files.metadata.choice("general.architecture", tuple(ARCHITECTURES))
    architecture, model = ARCHITECTURES[name], GgufModel(files, name)
    if not model.value("expert_count"):
        raise CheckpointError(f"{files.origin} is a {name} model without experts; use a mixture of experts")
    if model.layers < model.blocks and not any(model.kinds.values()):
        raise CheckpointError(f"{files.origin} is a draft for multi-token prediction; use the model's own GGUF")
    _check_tensors(files, model, architecture)
    for key, value in NEUTRAL_SETTINGS.items():
        if key not in architecture.reads:
            files.metadata.require(model.key(key), value)
    files.metadata.require("prism.hadamard.version", None)  # Its weights are rotated.
    values = {
        "model_type": architecture.model_type,
        "dtype": _dtype(files),
        "vocab_size": files.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in files.tensors,
        "num_hidden_layers": model.layers,
        "hidden_size": model.integer("embedding_length"),
        "num_attention_heads": model.heads,
        "num_experts": model.integer("expert_count"),
        "num_experts_per_tok": model.integer("expert_used_count"),
        "rms_norm_eps": epsilon(model),
        "max_position_embeddings": model.integer("context_length", most=2**31),
    }
    return Config(values | rope(model) | architecture.values(model), f"the config in {files.origin}")


def _check_tensors(files: Files, model: GgufModel, architecture: Architecture) -> None:
    if "token_embd.weight" not in files.tensors:
        raise damaged(files.origin, "it has no tensor token_embd.weight")
    known = re.compile(f"{_USUAL}|{architecture.tensors}")
    outside = re.compile(rf"(token_embd|output|{architecture.outside})\.weight")
    for name, kind in model.kinds.items():
        if _scales_nvfp4(files, name):
            continue
        if not (outside.fullmatch(name) if kind is None else known.fullmatch(kind)):
            raise CheckpointError(
                f"{files.origin} has the tensor {name!r:.100}, which a {architecture.model_type} of {model.layers}"
                " layers has no use for; it is a variant that this library does not run, or needs converting again"
            )


def _scales_nvfp4(files: Files, name: str) -> bool:
    """A `scale` multiplies its matrix. An `input_scale` serves only activations in FP4, which are not used here."""
    module, _, suffix = name.rpartition(".")
    matrix = files.tensors.get(f"{module}.weight")
    return suffix in ("scale", "input_scale") and matrix is not None and matrix.type.name == "NVFP4"


def _dtype(files: Files) -> str:
    """Norms and routers are F32 in every file."""
    narrow = {tensor.type.packing for tensor in files.tensors.values()} - {"float32", "int32"}
    if not narrow:
        return "float32"
    return "float16" if narrow == {"float16"} else "bfloat16"
