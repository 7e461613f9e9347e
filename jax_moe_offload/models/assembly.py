"""Builds blocks from the config keys that families have in common. A family passes what is its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.layers.router import Routing
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.heads import Heads
from jax_moe_offload.models.blocks.interface import Mixer
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.rope import Rope
from jax_moe_offload.models.blocks.softmax import CausalSoftmax
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import MAX_LAYERS, Decoder, Layer

Blocks = tuple[Mixer, SparseMlp | DenseMlp]


def layer_count(config: Config) -> int:
    return config.integer("num_hidden_layers", most=MAX_LAYERS)


def decoder(
    config: Config,
    blocks: Callable[[int, str], Blocks],
    *,
    norm_offset: float = 0.0,
    residual_scale: float = 1.0,
    **options: Any,
) -> Decoder:
    """`blocks` gets a layer's index and the prefix of its tensors. `options` are those of `Decoder`."""
    config.choice("hidden_act", ("silu",), "silu")
    hidden = config.integer("hidden_size")

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, hidden, config.number("rms_norm_eps"), norm_offset)

    layers, pool_layers = [], 0
    for index in range(layer_count(config)):
        name = f"model.layers.{index}"
        mixer, mlp = blocks(index, name)
        if isinstance(mlp, SparseMlp):
            mlp = dataclasses.replace(mlp, layer=pool_layers)
            pool_layers += 1
        mixer_norm, mlp_norm = norm(f"{name}.input_layernorm"), norm(f"{name}.post_attention_layernorm")
        layers.append(Layer(mixer_norm, mixer, mlp_norm, mlp, residual_scale))
    if not pool_layers:
        raise config.error("num_hidden_layers", "enough to include a layer with experts, and these are all dense")
    tied = config.flag("tie_word_embeddings")
    return Decoder(config.integer("vocab_size"), hidden, tuple(layers), norm("model.norm"), tied, **options)


def attention(
    config: Config,
    layer: str,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: str | None = None,
    norm_offset: float = 0.0,
    rotated: float = 1.0,
    scale: float | None = None,
    window: int | None = None,
    **options: Any,
) -> Attention:
    """`qk_norm` is over each "head" or the whole "projection", RoPE turns the share `rotated` of each head's columns,
    and `options` are those of `Heads`."""
    name, hidden, count = f"{layer}.self_attn", config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.optional_integer("num_key_value_heads") or count
    size = config.integer("head_dim", hidden // count)
    if qk_norm is not None:
        for field, tensor, heads in (("query_norm", "q_norm", count), ("key_norm", "k_norm", kv_heads)):
            columns = {"head": size, "projection": heads * size}[qk_norm]
            options[field] = RmsNorm(f"{name}.{tensor}", columns, config.number("rms_norm_eps"), norm_offset)
    rope, softmax = Rope.from_config(config, int(size * rotated)), CausalSoftmax(scale or size**-0.5, window)
    return Attention(name, hidden, Heads(count, kv_heads, size, rope, softmax, **options), qkv_bias, out_bias)


def routing(config: Config, **options: Any) -> Routing:
    """`options` are those of `Routing`."""
    return Routing(config.integer("num_experts_per_tok", most=config.integer("num_experts")), **options)


def dense_mlp(config: Config, name: str, width: int) -> DenseMlp:
    return DenseMlp(name, config.integer("hidden_size"), width)


def sparse_mlp(config: Config, name: str, width: int, routing: Routing, **options: Any) -> SparseMlp:
    """`options` are those of `SparseMlp`. Its index in the pool is left for `decoder` to set."""
    return SparseMlp(name, 0, config.integer("hidden_size"), config.integer("num_experts"), width, routing, **options)


def qwen_mlp(config: Config, layer: str, routing: Routing) -> SparseMlp:
    """Experts beside a shared one, which has a sigmoid gate."""
    name, width = f"{layer}.mlp", config.integer("moe_intermediate_size")
    shared = dense_mlp(config, f"{name}.shared_expert", config.integer("shared_expert_intermediate_size"))
    return sparse_mlp(config, name, width, routing, shared=shared, shared_gate=f"{name}.shared_expert_gate")
