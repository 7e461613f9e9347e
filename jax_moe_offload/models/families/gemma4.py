"""Gemma 4 with experts: a dense MLP beside them, norms on both sides of a block, and two kinds of head."""

import numpy as np

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.connections import SandwichNorm
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.parallel_mlp import ParallelMlp
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.models.weights import Weight
from jax_moe_offload.ops.attention import Softmax
from jax_moe_offload.ops.qkv import Heads
from jax_moe_offload.ops.rope import Rope

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "intermediate_size": 9216,
    "hidden_size_per_layer_input": 256,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def build(config: Config) -> Decoder:
    if not config.flag("enable_moe_block"):
        raise config.error("enable_moe_block", "true, as this library runs models with experts")
    config.integer("hidden_size_per_layer_input", least=0, most=0)
    config.require("num_kv_shared_layers", 0)
    config.require("use_bidirectional_attention", "vision")
    config.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    hidden, epsilon, routing = config.integer("hidden_size"), config.number("rms_norm_eps"), assembly.routing(config)
    windows = assembly.windows(config, config.optional_integer("sliding_window"), lambda index: index % 6 < 5)
    windows[-1] = None  # whatever the config says, as in transformers

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, hidden, epsilon)

    def layer(index: int, name: str) -> Layer:
        dense = DenseMlp(f"{name}.mlp", hidden, config.integer("intermediate_size"), "gelu")
        sizes = hidden, config.integer("num_experts"), config.integer("moe_intermediate_size")
        scalar = Weight.named(f"{name}.layer_scalar", 1, float32=True, frozen=True)
        return Layer(
            SandwichNorm(norm(f"{name}.input_layernorm"), norm(f"{name}.post_attention_layernorm")),
            _attention(config, index, name, windows[index]),
            SandwichNorm(None, norm(f"{name}.post_feedforward_layernorm"), scalar),
            ParallelMlp(name, 0, *sizes, routing, activation="gelu", shared=dense, epsilon=epsilon),
        )

    cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None
    return assembly.stack(config, layer, norm("model.norm"), embedding_scale=hidden**0.5, logit_cap=cap)


def _attention(config: Config, index: int, layer: str, window: int | None) -> Attention:
    from_keys = window is None and config.flag("attention_k_eq_v")
    size, kv_heads = config.integer("head_dim"), config.integer("num_key_value_heads")
    if window is None and "per_layer_config" not in config:
        size = config.integer("global_head_dim")
        kv_heads = config.integer("num_global_key_value_heads", kv_heads) if from_keys else kv_heads
    by_layer = config.part("per_layer_config")
    own = by_layer.part(next((key for key in by_layer.names() if key.lstrip("0") == str(index or "")), str(index)))
    if unknown := sorted(set(own.names()) - {"head_dim", "num_key_value_heads"}):
        raise own.error(unknown[0], "the same for all layers")
    size = own.integer("head_dim", size, most=assembly.MAX_HEAD_SIZE)
    kv_heads, bias = own.integer("num_key_value_heads", kv_heads), config.flag("attention_bias")
    rope = _rope(config.part("rope_parameters").part("sliding_attention" if window else "full_attention"), size)
    epsilon, values = config.number("rms_norm_eps"), "keys" if from_keys else "values"
    heads = Heads(config.integer("num_attention_heads"), kv_heads, size, rope, epsilon, normed_values=values)
    name, softmax = f"{layer}.self_attn", Softmax(kv_heads, size, 1.0, window)
    return Attention(name, config.integer("hidden_size"), heads, softmax, bias, bias, "head")


def _rope(settings: Config, size: int) -> Rope:
    """Proportional RoPE takes a whole head's frequencies, and sets those beyond `partial_rotary_factor` to zero."""
    frequencies = settings.number("rope_theta") ** -(np.arange(0, size, 2) / size)
    if settings.choice("rope_type", ("default", "proportional"), "default") == "proportional":
        frequencies[int(settings.number("partial_rotary_factor", 1, most=1) * size // 2) :] = 0
        frequencies /= settings.number("factor", 1)
    return Rope(tuple(frequencies.tolist()))
