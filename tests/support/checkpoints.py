"""Random checkpoints written by transformers, which is also the reference that they are held to."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from hypothesis import strategies as st
from transformers.initialization import no_init_weights

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 256
END_ID = 85  # Some n-grams of the tests' prompts reach back to it.
PLAIN = {"experts_implementation": "eager"}  # The grouped kernel takes only aligned sizes.

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=5,
)

_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_COMMON = dict(
    hidden_size=48,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    num_experts_per_tok=3,
    rms_norm_eps=1e-2,
    rope_parameters=_ROPE,
)
_QWEN = _COMMON | dict(num_experts=7, moe_intermediate_size=20)
_DEEPSEEK = _COMMON | dict(
    num_hidden_layers=3,
    first_k_dense_replace=1,
    intermediate_size=36,
    moe_intermediate_size=20,
    n_routed_experts=12,
    n_group=4,
    topk_group=2,
    n_shared_experts=2,
    routed_scaling_factor=1.7,
    attention_bias=True,
)

_LATENT = dict(
    num_hidden_layers=2,
    num_key_value_heads=6,
    q_lora_rank=18,
    kv_lora_rank=22,
    qk_nope_head_dim=10,
    qk_rope_head_dim=8,
    v_head_dim=14,
    max_position_embeddings=1024,
    rope_parameters=_YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
)
_GROWING = _YARN | dict(original_max_position_embeddings=16, mscale=1.3, mscale_all_dim=1.3, llama_4_scaling_beta=0.1)
_DELTA = _QWEN | dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=16,
    attention_bias=True,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=12,
    linear_value_head_dim=10,
    shared_expert_intermediate_size=28,
)
_STREAMS = dict(
    hc_mult=3,
    hc_sinkhorn_iters=3,
    hc_eps=1e-2,
    swiglu_limit=1.2,
    q_lora_rank=18,
    index_n_heads=16,  # so that no group scores exactly zero, which would be a tie
    index_head_dim=12,
    n_routed_experts=7,
    moe_intermediate_size=20,
)

# Each family's small config. Every multiplier is away from 1 and few sizes agree, so that a mix-up shows.
SMALL_CONFIGS = {
    "deepseek_v2": _DEEPSEEK | _LATENT | dict(topk_method="group_limited_greedy"),
    "deepseek_v3": _DEEPSEEK | _LATENT,
    "deepseek_v4": dict(
        _COMMON | _STREAMS,
        layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 24},
        mlp_layer_types=["hash_moe", "moe"],
        num_key_value_heads=1,
        head_dim=16,
        partial_rotary_factor=0.5,
        sliding_window=9,
        o_groups=3,
        o_lora_rank=10,
        index_topk=5,
        rope_theta=300.0,
        compress_rope_theta=700.0,
        max_position_embeddings=1024,
        rope_parameters=_YARN,
    ),
    "glm5_next": dict(
        {key: value for key, value in (_COMMON | _STREAMS).items() if key != "rope_parameters"},
        layer_types=["linear_attention", "indexed_attention"],
        mlp_layer_types=["dense", "sparse"],
        num_key_value_heads=6,
        intermediate_size=36,
        linear_num_heads=6,
        linear_head_dim=10,
        linear_conv_kernel_dim=3,
        linear_lower_bound=-0.25,
        kv_lora_rank=22,
        qk_nope_head_dim=14,
        v_head_dim=8,
        index_kpool=4,
        index_topk=20,
    ),
    "gemma4": dict(
        hidden_size=48,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_attention_heads=6,
        num_key_value_heads=3,
        num_global_key_value_heads=2,
        head_dim=12,
        global_head_dim=16,
        attention_k_eq_v=True,
        sliding_window=9,
        intermediate_size=36,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=20,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=4.0,
        rms_norm_eps=1e-2,
    ),
    "glm4_moe_lite": _DEEPSEEK | _LATENT,
    "minimax_m2": dict(
        _COMMON,
        head_dim=12,
        rotary_dim=6,
        rope_parameters=_ROPE | {"partial_rotary_factor": 0.5},
        intermediate_size=20,
        num_local_experts=7,
    ),
    "nemotron_h": dict(
        hidden_size=48,
        hybrid_override_pattern="ME*",
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=12,
        mamba_num_heads=6,
        mamba_head_dim=16,
        n_groups=2,
        ssm_state_size=10,
        chunk_size=32,
        n_routed_experts=12,
        num_experts_per_tok=3,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.7,
        moe_intermediate_size=20,
        moe_shared_expert_intermediate_size=28,
        layer_norm_epsilon=1e-2,
    ),
    "qwen3_next": _DELTA,
    "qwen4_exp": dict(
        _DELTA,
        rope_parameters=_ROPE | {"partial_rotary_factor": 0.5},
        output_gate_type="sigmoid",
        hc_count=3,
        hc_lowrank=10,
        indexer_n_heads=16,  # so that no group scores exactly zero, which would be a tie
        indexer_kv_heads=1,
        indexer_head_dim=12,
        indexer_budget=20,
        indexer_compress_ratio=4,
        ple_layer_ids=[1],
        ple_embed_dim=24,
        heads_per_ngram=2,
        ngram_vocab_size_base=50,
        split_ngram_parts=4,
        eos_token_id=END_ID,
    ),
    "glm4_moe": dict(_DEEPSEEK, head_dim=12, use_qk_norm=True),
    "gpt_oss": dict(
        _COMMON,
        head_dim=16,
        intermediate_size=48,  # as in the real model, where it hides a transpose
        num_local_experts=7,
        sliding_window=9,
        max_position_embeddings=1024,
        rope_parameters=_YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    ),
    "granitemoe": dict(
        _COMMON,
        num_hidden_layers=3,
        intermediate_size=20,
        num_local_experts=7,
        attention_bias=True,
        attention_multiplier=0.9,
        embedding_multiplier=0.6,
        residual_multiplier=0.7,
        logits_scaling=1.6,
    ),
    "granitemoehybrid": dict(
        _COMMON,
        layer_types=["mamba", "attention"],
        intermediate_size=20,
        shared_intermediate_size=28,
        num_local_experts=7,
        mamba_n_heads=6,
        mamba_n_groups=2,
        mamba_d_state=10,
        mamba_chunk_size=32,
        attention_multiplier=0.9,
        embedding_multiplier=0.6,
        residual_multiplier=0.7,
        logits_scaling=1.6,
    ),
    "inkling2_loop": dict(
        hidden_size=48,
        unpadded_vocab_size=VOCABULARY,
        vocab_size=VOCABULARY + 8,
        num_hidden_layers=2,
        layer_types=["hybrid", "hybrid_sliding"],
        n_layers_per_attn_res_block=1,
        loop_config=dict(core_start=1, core_end=2, num_passes=2, gate_rank=8, is_varloop=False),
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=12,
        swa_num_attention_heads=3,
        swa_num_key_value_heads=1,
        swa_head_dim=16,
        sliding_window_size=9,
        d_rel=3,
        rel_extent=20,
        log_scaling_n_floor=30,
        log_scaling_alpha=0.5,
        qk_l2_clip_threshold=3.0,
        rel_l2_clip_threshold=1.5,
        moe_intermediate_size=20,
        n_routed_experts=7,
        num_experts_per_tok=3,
        route_scale=1.7,
        mlp_gate_softcap=1.5,
        mlp_up_softcap=2.5,
        final_logit_softcapping=4.0,
        rms_norm_eps=1e-2,
    ),
    "laguna": dict(
        _QWEN,
        head_dim=16,
        layer_types=["full_attention", "sliding_attention"],
        num_attention_heads_per_layer=[4, 6],
        sliding_window=9,
        intermediate_size=36,
        shared_expert_intermediate_size=28,
        moe_routed_scaling_factor=1.7,
        max_position_embeddings=1024,
        rope_parameters={
            "full_attention": _YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.25},
            "sliding_attention": _ROPE | {"rope_theta": 50.0},
        },
    ),
    "mimo_v2_flash": dict(
        _COMMON,
        num_key_value_heads=1,
        head_dim=24,
        v_head_dim=16,
        attention_value_scale=0.75,
        sliding_window=9,
        intermediate_size=36,
        moe_intermediate_size=20,
        n_routed_experts=7,
        rope_parameters={"full_attention": _ROPE, "sliding_attention": _ROPE | {"rope_theta": 50.0}},
    ),
    "mistral4": _DEEPSEEK | _LATENT | dict(rope_parameters=_GROWING),
    "mixtral": dict(_COMMON, intermediate_size=20, num_local_experts=7, sliding_window=9),
    "olmoe": dict(_COMMON, intermediate_size=20, num_experts=7, attention_bias=True, clip_qkv=1.2),
    "qwen2_moe": dict(_QWEN, intermediate_size=36, shared_expert_intermediate_size=28, mlp_only_layers=[0]),
    "qwen3_5_moe": _DELTA,
    "qwen3_moe": dict(_QWEN, head_dim=12, norm_topk_prob=True),
}

# Changes to the small configs that take the other side of each switch.
OTHER_SETTINGS = {
    "deepseek_v4": dict(
        layer_types=["sliding_attention", "compressed_sparse_attention"],
        compress_rates={"compressed_sparse_attention": 5, "heavily_compressed_attention": 128},
        sliding_window=200,
        scoring_func="sigmoid",
    ),
    "deepseek_v2": dict(q_lora_rank=None, topk_method="greedy", first_k_dense_replace=0, rope_parameters=_ROPE),
    "gemma4": dict(attention_k_eq_v=False, attention_bias=True, final_logit_softcapping=None),
    "glm5_next": dict(linear_lower_bound=None, index_kpool=5, attention_bias=True, mlp_layer_types=["sparse"] * 2),
    "glm4_moe_lite": dict(mlp_layer_types=["sparse", "dense"], rope_interleave=False, n_group=1, topk_group=1),
    "minimax_m2": dict(rotary_dim=12, rope_parameters=_ROPE),
    "nemotron_h": dict(
        hybrid_override_pattern="*EM-",
        intermediate_size=36,
        n_group=4,
        topk_group=2,
        norm_topk_prob=False,
        use_bias=True,
        use_conv_bias=False,
        moe_latent_size=24,
    ),
    "qwen3_next": dict(norm_topk_prob=False, mlp_only_layers=[0], intermediate_size=36, linear_num_value_heads=6),
    "qwen4_exp": dict(output_gate_type=None, ngram_size=4, indexer_compress_ratio=5, norm_topk_prob=False),
    "deepseek_v3": dict(q_lora_rank=None, rope_interleave=False, norm_topk_prob=False, rope_parameters=_ROPE),
    "glm4_moe": dict(use_qk_norm=False, attention_bias=False, n_group=1, topk_group=1, first_k_dense_replace=2),
    "gpt_oss": dict(intermediate_size=20, layer_types=["full_attention", "sliding_attention"], attention_bias=False),
    "granitemoe": dict(attention_bias=False),
    "granitemoehybrid": dict(
        position_embedding_type="rope", attention_bias=True, mamba_conv_bias=False, mamba_proj_bias=True
    ),
    "inkling2_loop": dict(
        num_hidden_layers=8,
        layer_types=["hybrid_sliding", "hybrid"] * 4,
        n_layers_per_attn_res_block=2,
        loop_config=dict(core_start=2, core_end=6, num_passes=3, gate_rank=8, is_varloop=False),
        conv_kernel_size=3,
    ),
    "laguna": dict(gating="per-element", mlp_layer_types=["sparse", "dense"]),
    "mimo_v2_flash": dict(
        attention_value_scale=None, attention_bias=True, sliding_window_size=12, routed_scaling_factor=1.7
    ),
    "mistral4": dict(q_lora_rank=None, first_k_dense_replace=0, norm_topk_prob=False, n_group=1, topk_group=1),
    "mixtral": dict(head_dim=12, sliding_window=None),
    "olmoe": dict(attention_bias=False, clip_qkv=None, norm_topk_prob=True),
    "qwen2_moe": dict(mlp_only_layers=[], use_sliding_window=True, sliding_window=9, norm_topk_prob=True),
    "qwen3_5_moe": dict(attention_bias=False, linear_num_key_heads=4, linear_conv_kernel_dim=3),
    "qwen3_moe": dict(
        intermediate_size=36,
        decoder_sparse_step=2,
        norm_topk_prob=False,
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=9,
        max_position_embeddings=1024,
        rope_parameters=_YARN,
    ),
}


# CI has no time for these in every suite that compiles a model. `JMO_TEST_EVERY_FAMILY=1` puts them back.
_SPARED = {"deepseek_v4", "glm5_next", "granitemoehybrid", "inkling2_loop", "laguna", "mimo_v2_flash", "mistral4"}


def families(*wanted):
    """Those for a slow suite, with any spared ones that are `wanted` because they show something new there."""
    spared = set() if os.environ.get("JMO_TEST_EVERY_FAMILY") else _SPARED - set(wanted)
    return sorted(SMALL_CONFIGS.keys() - spared)


def reference_config(family, **values):
    suffix = (
        "_text" if family in ("gemma4", "glm5_next", "inkling2_loop", "qwen3_5_moe", "qwen4_exp", "qwen4_moe") else ""
    )
    return transformers.AutoConfig.for_model(family + suffix, **copy.deepcopy(values))


def _constructor(family):
    """No automatic class has Mistral's text model alone, and no class at all has GLM-5.3's."""

    def with_vision(text, **options):
        vision = dict(depth=0, hidden_size=4, num_heads=1, out_hidden_size=4, projection_intermediate_size=4)
        tied = text.tie_word_embeddings
        whole = transformers.Glm5NextConfig(text_config=text.to_dict(), vision_config=vision, tie_word_embeddings=tied)
        return transformers.Glm5NextForConditionalGeneration._from_config(whole, **options)

    if family == "mistral4":
        return transformers.Mistral4ForCausalLM._from_config
    return with_vision if family == "glm5_next" else transformers.AutoModelForCausalLM.from_config


def random_model(family, config):
    """Randomises every tensor: a fresh model's constant norms and zero biases would let a loader ignore them."""
    config = reference_config(family, **{"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, **config})
    with no_init_weights():
        model = _constructor(family)(config, dtype=torch.float32, **PLAIN)
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    buffers = [(name, tensor) for name, tensor in model.named_buffers() if name.endswith(("correction_bias", "scalar"))]
    for name, tensor in [*model.named_parameters(), *buffers]:
        if name.endswith("A_log"):  # Some heads forget within a few tokens, and some remember across blocks.
            tensor.data.copy_(torch.linspace(-5, 1, len(tensor)))
        elif name.endswith(("sinks", "dt_bias", ".D", ".norm.scale")):
            tensor.data.normal_(generator=generator)
        elif name.endswith("_input.query"):  # Sharper ones amplify float32's rounding past 1e-4, in transformers too.
            tensor.data.normal_(0.0, 0.2, generator=generator)
        elif family == "gpt_oss" and name.endswith("gate_up_proj"):  # large enough to be clamped
            tensor.data.normal_(0.0, 4 * config.hidden_size**-0.5, generator=generator)
        elif family == "gpt_oss" and name.endswith("down_proj"):
            tensor.data.normal_(0.0, config.intermediate_size**-0.5 / 8, generator=generator)
        elif tensor.ndim == 1:
            tensor.data.normal_(*((1.0, 0.3) if "norm" in name or "scal" in name else (0.0, 0.05)), generator=generator)
        else:
            tensor.data.normal_(0.0, tensor.shape[-1] ** -0.5, generator=generator)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(
                torch.rand(len(table), config.n_routed_experts, generator=generator).argsort()[:, : table.shape[1]]
            )
    return model.eval()


def small_model(family="granitemoe", **changes):
    return random_model(family, {"vocab_size": VOCABULARY, **SMALL_CONFIGS[family], **changes})


def write_byte_tokenizer(folder):
    """One token per byte, so that every character beyond ASCII spans several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(Path(folder) / "tokenizer.json"))


def update_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


@torch.no_grad()
def reference_logits(model, token_ids):
    return model(torch.tensor([list(map(int, token_ids))])).logits[0].float().numpy()


def reference_tokens(model, token_ids, count):
    prompt = torch.tensor([list(map(int, token_ids))])
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return output[0, len(token_ids) :].tolist()


def relative_error(actual, expected):
    return abs(actual - expected).max() / abs(expected).max()


PROMPT = np.random.default_rng(2).integers(VOCABULARY, size=90)
