"""Inkling's metadata and tensors, of which few are like another family's."""

import re
from typing import Any

from jax_moe_offload.checkpoint.gguf.architectures.common import (
    WINDOW_PATTERN,
    Architecture,
    Values,
)
from jax_moe_offload.checkpoint.gguf.metadata import GgufModel

_GATES = {"q": "q", "k": "k", "v": "v", "mlp": "ffn"}  # in the order of a layer's queries for messages
_IN_LAYERS = {
    "attention_input.query": "attn_res_query",
    "input_layernorm.weight": "attn_norm",
    **{f"{letter}_input_layernorm.weight": f"attn_{letter}_inp_norm" for letter in "qkv"},
    **{f"self_attn.{letter}_proj.linear.weight": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_proj.sconv.conv1d.weight": f"attn_{letter}_conv" for letter in "kv"},
    **{f"self_attn.{letter}_proj.sconv.static_weight": f"attn_{letter}_conv" for letter in "kv"},
    **{f"self_attn.{letter}_proj.sconv.weight_proj.weight": f"attn_{letter}_conv_proj" for letter in "kv"},
    "self_attn.q_proj.norm.scale": "attn_q_clip",
    "self_attn.relative_position_bias.linear.weight": "attn_rel",
    "self_attn.relative_position_bias.norm.scale": "attn_rel_clip",
    "self_attn.relative_position_bias.proj": "attn_rel_bias",
    "self_attn.sink_proj.weight": "attn_sink_proj",
    "self_attn.o_proj.gate_proj.weight": "attn_gate",
    "self_attn.o_proj.linear.weight": "attn_output",
    "post_attention_convolution.conv1d.weight": "attn_post_conv",
    "mlp_input.query": "ffn_res_query",
    "post_mlp_convolution.conv1d.weight": "ffn_post_conv",
    **{f"{gate}_message_query": "loop_msg_query" for gate in _GATES},
    **{
        f"{gate}_message_gate.{ours}_proj.weight": f"loop_{_GATES[gate]}_ctrl_{theirs}"
        for gate in _GATES
        for ours, theirs in (("down", "down"), ("message_gate", "gain"), ("forget_gate", "forget"))
    },
}
_OUTSIDE_LAYERS = {
    "model.embed_tokens.embed_norm.weight": "token_embd_norm",
    "model.final_input.query": "output_res_query",
}

_TENSORS = rf"({'|'.join(_IN_LAYERS.values())})\.weight|exp_probs_b\.bias"
_OUTSIDE = "|".join(("output_norm", *_OUTSIDE_LAYERS.values()))


def _inkling(model: GgufModel) -> Values:
    sliding = model.by_layer(WINDOW_PATTERN)
    heads, kv_heads = (
        dict(zip(sliding, model.counts(f"attention.{key}"), strict=True)) for key in ("head_count", "head_count_kv")
    )
    return {
        "unpadded_vocab_size": model.integer("vocab_size_unpadded"),
        "layer_types": ["hybrid_sliding" if flag else "hybrid" for flag in sliding],
        "num_attention_heads": heads.get(False),
        "num_key_value_heads": kv_heads.get(False),
        "head_dim": model.head_size,
        "swa_num_attention_heads": heads.get(True),
        "swa_num_key_value_heads": kv_heads.get(True),
        "swa_head_dim": model.integer("attention.key_length_swa", model.head_size),
        "sliding_window_size": model.integer("attention.sliding_window"),
        "d_rel": model.integer("attention.relative_length"),
        "rel_extent": model.integer("attention.relative_extent"),
        "qk_l2_clip_threshold": model.number("attention.qk_clip"),
        "rel_l2_clip_threshold": model.number("attention.relative_clip"),
        "log_scaling_n_floor": model.integer("attention.log_scale_floor"),
        "log_scaling_alpha": model.metadata.number(model.key("attention.log_scale_alpha"), zero=True),
        "conv_kernel_size": model.integer("shortconv.l_cache"),
        "n_layers_per_attn_res_block": model.integer("attn_res.block_size"),
        "moe_intermediate_size": model.integer("expert_feed_forward_length"),
        "route_scale": model.number("expert_weights_scale"),
        "mlp_gate_softcap": model.number("activation.situ_beta"),
        "mlp_up_softcap": model.number("activation.situ_linear_beta"),
        "final_logit_softcapping": model.number("final_logit_softcapping"),
        "loop_layer_index_start": model.integer("loop.start"),
        "loop_layer_index_end": model.integer("loop.end"),
        "loop_num_passes": model.integer("loop.count"),
        "loop_gate_rank": model.integer("loop.gate_rank"),
    }


def find(name: str, shape: tuple[int, ...]) -> dict[str, Any] | None:
    """The fields of a `Stored`, or None for a tensor that has its usual name."""
    if name in _OUTSIDE_LAYERS:
        return {"name": f"{_OUTSIDE_LAYERS[name]}.weight", "shape": shape}
    found = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    if not found or found[2] not in _IN_LAYERS:
        return None
    stored = {"name": f"blk.{found[1]}.{_IN_LAYERS[found[2]]}.weight", "shape": shape}
    if name.endswith("_message_query"):
        row = list(_GATES).index(found[2].partition("_")[0])
        return stored | {"shape": (len(_GATES), *shape[1:]), "rows": (lambda array: array[row : row + 1],)}
    if name.endswith(".static_weight"):  # The converter gives it the order of the other kernels.
        return stored | {"shape": shape[::-1], "values": lambda array: array.T[::-1]}
    if name.endswith(".proj"):
        return stored | {"shape": shape[::-1], "values": lambda array: array.T}
    return stored


ARCHITECTURES = {"inkling2_loop": Architecture("inkling2_loop", _inkling, _TENSORS, _OUTSIDE, (WINDOW_PATTERN,))}
