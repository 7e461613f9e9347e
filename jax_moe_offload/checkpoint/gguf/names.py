"""What llama.cpp calls each module of a Hugging Face checkpoint."""

_MIXES = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_GATES = "fn", "base", "scale"  # of streams that mix
_COMPRESSOR = {"kv_proj": "kv", "gate_proj": "gate", "position_bias": "ape.weight", "kv_norm": "norm"}
_OUTSIDE_LAYERS = {
    **{f"model.hc_head.hc_{part}": f"output_hc_{part}.weight" for part in _GATES},
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    **{f"model.hyper_connection_mixer.{ours}": f"output_hc_{theirs}" for ours, theirs in _MIXES.items()},
}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.g_proj": "attn_gate",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    **{f"attn_hyper_connection.{ours}": f"hc_attn_{theirs}" for ours, theirs in _MIXES.items()},
    **{f"mlp_hyper_connection.{ours}": f"hc_ffn_{theirs}" for ours, theirs in _MIXES.items()},
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"{half}_hc.{part}": f"hc_{half}_{part}.weight" for half in ("attn", "ffn") for part in _GATES},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("conv1d", "norm_key", "norm_query", "norm_conv")},
    **{part: f"nextn.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    **{f"hc_head_{part}": f"nextn.output_hc_{part}.weight" for part in _GATES},  # See draft_file.py.
    "shared_head.norm": "nextn.shared_head_norm",
    **{f"hyper_connection_mixer.{ours}": f"nextn.hc_head_{theirs}" for ours, theirs in _MIXES.items()},
}
_MAMBA = {
    **{part: _IN_LAYERS[f"linear_attn.{part}"] for part in ("conv1d", "A_log", "dt_bias", "norm", "out_proj")},
    "in_proj": "ssm_in",
    "D": "ssm_d",
}
_POST_ATTENTION = {"post_attention_layernorm": "post_attention_norm"}
_IN_FAMILIES = {
    **dict.fromkeys(("glm4_moe", "gpt_oss", "qwen3_5_moe", "qwen3_next"), _POST_ATTENTION),
    "deepseek_v4": {
        "self_attn.q_a_norm": "attn_q_a_norm",
        "self_attn.kv_proj": "attn_kv",
        "self_attn.kv_norm": "attn_kv_a_norm",
        **{f"self_attn.o_{part}_proj": f"attn_output_{part}" for part in "ab"},
        **{f"self_attn.compressor.{ours}": f"attn_compressor_{theirs}" for ours, theirs in _COMPRESSOR.items()},
        **{
            f"self_attn.compressor.indexer.{ours}": f"indexer_compressor_{theirs}"
            for ours, theirs in _COMPRESSOR.items()
        },
        "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
        "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
    },
    "gemma4": {
        **_POST_ATTENTION,
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm{number}": f"post_ffw_norm{number}" for number in ("", "_1", "_2")},
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    },
    "glm5_next": {
        **{f"self_attn.{part}_conv1d": f"ssm_conv1d_{part}" for part in "qkv"},
        **{f"self_attn.g_{part}_proj": f"ssm_g_{part}" for part in "ab"},
        **{f"self_attn.forget_gate.f_{part}_proj": f"ssm_f_{part}" for part in "ab"},
        **{f"self_attn.forget_gate.{part}": _MAMBA[part] for part in ("A_log", "dt_bias")},
        "self_attn.b_proj": "ssm_beta",
        "self_attn.o_norm": "ssm_norm",
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
        "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate",
        "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
    },
    "granitemoehybrid": {
        **{f"mamba.{ours}": theirs for ours, theirs in _MAMBA.items()},
        **{f"shared_mlp.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up")},
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
    "nemotron_h": {
        # Its one block is named `mixer`, whatever it is.
        **{
            f"mixer.{ours.partition('.')[2]}": theirs
            for ours, theirs in _IN_LAYERS.items()
            if ours.startswith(("self_attn.", "mlp."))
        },
        **{f"mixer.{ours}": theirs for ours, theirs in _MAMBA.items()},
        "norm": "attn_norm",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    },
}


def stored_module(family: str | None, module: str, in_layer: bool) -> str | None:
    if not in_layer:
        return _OUTSIDE_LAYERS.get(module)
    return _IN_FAMILIES.get(family or "", {}).get(module) or _IN_LAYERS.get(module.replace("block_sparse_moe.", "mlp."))
