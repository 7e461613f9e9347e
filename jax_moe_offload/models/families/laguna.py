"""Laguna: a softplus gate on each head of attention. Layers with a window have more heads, and their own RoPE."""

import dataclasses

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.decoder import Decoder

DEFAULTS = {
    "vocab_size": 100352,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 512,
    "intermediate_size": 8192,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_routed_scaling_factor": 1.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "full_attention": {"rope_theta": 500_000, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 10_000},
    },
}
_FIXED = {
    "attention_bias": False,
    "moe_apply_router_weight_on_input": False,
    "moe_router_logit_softcapping": 0,
    "norm_topk_prob": True,
}


def build(config: Config) -> Decoder:
    for key, value in _FIXED.items():
        config.require(key, value)
    windows = assembly.windows(config, config.optional_integer("sliding_window"), lambda _: False)
    heads = config.integers("num_attention_heads_per_layer") or [config.integer("num_attention_heads")] * len(windows)
    if len(heads) != len(windows):
        raise config.error("num_attention_heads_per_layer", f"a list of {len(windows)} numbers")
    dense = assembly.dense_layers(config, lambda index: index == 0)
    routing = assembly.routing(config, scoring="sigmoid", scale=config.number("moe_routed_scaling_factor"))

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention, name = _attention(config, layer, heads[index], windows[index]), f"{layer}.mlp"
        if dense[index]:
            return attention, assembly.dense_mlp(config, name, config.integer("intermediate_size"))
        shared = assembly.dense_mlp(config, f"{name}.shared_expert", config.integer("shared_expert_intermediate_size"))
        width, bias = config.integer("moe_intermediate_size"), assembly.choice_bias(config, f"{name}.gate")
        return attention, assembly.sparse_mlp(config, name, width, routing, shared=shared, choice_bias=bias)

    return assembly.decoder(config, blocks)


def _attention(config: Config, layer: str, heads: int, window: int | None) -> Attention:
    by_head = config.value("gating") in (None, True, "per-head")
    if not by_head:
        config.choice("gating", ("per-head", "per-element"))
    own = assembly.with_own_rope(config, window, 1).with_values({"num_attention_heads": heads})
    gates = heads if by_head else heads * config.integer("head_dim")
    plain = assembly.attention(own, layer, qk_norm="head", partial_rope=True, window=window, gate_columns=gates)
    return dataclasses.replace(plain, softmax=dataclasses.replace(plain.softmax, softplus_gates=True))
