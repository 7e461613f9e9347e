"""Small checkpoints of every family that llama.cpp's converter accepts."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from support.checkpoints import SMALL_CONFIGS, VOCABULARY, small_model, update_json, write_byte_tokenizer

SPECIAL = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>", "<|return|>", "<|call|>", "<|end|>"]
LATENT = "deepseek_v2", "deepseek_v3", "glm4_moe_lite"
WITH_DELTA_NETS = "qwen3_5_moe", "qwen3_next", "qwen4_exp"
CONVERTIBLE = {
    **{family: dict(rope_parameters=SMALL_CONFIGS[family]["rope_parameters"] | {"mscale": 1.3}) for family in LATENT},
    "gemma4": dict(vocab_size=VOCABULARY + 1 + len(SPECIAL)),
    "glm4_moe": dict(num_nextn_predict_layers=1),
    "glm5_next": dict(swiglu_limit=1.25),
    "granitemoehybrid": dict(hidden_size=96, mamba_n_heads=6),
    "inkling2_loop": dict(unpadded_vocab_size=VOCABULARY + 1 + len(SPECIAL), eos_token_id=VOCABULARY + 1),
    "mixtral": dict(sliding_window=None),
    "nemotron_h": dict(mamba_num_heads=4),
    "olmoe": dict(clip_qkv=None, rms_norm_eps=1e-5),
    "qwen2_moe": dict(mlp_only_layers=[]),
    **{family: dict(linear_num_value_heads=6) for family in WITH_DELTA_NETS},
}


def _as_published(family, folder, config):
    """The converter reads keys of the published configs that transformers does not write."""
    path = folder / "config.json"
    saved = json.loads(path.read_text())
    if family == "glm5_next":
        text = config.text_config
        linear = dict(num_heads=text.linear_num_heads, head_dim=text.linear_head_dim)
        linear |= dict(short_conv_kernel_size=text.linear_conv_kernel_dim, gate_lower_bound=text.linear_lower_bound)
        saved["text_config"] |= dict(linear_attn_config=linear, mla_use_nope=True, first_k_dense_replace=1)
    if family == "granitemoehybrid":
        saved["layer_types"] = ["mamba" if kind == "linear_attention" else "attention" for kind in config.layer_types]
    if family == "mimo_v2_flash":
        saved |= {f"swa_{key}": saved[key] for key in ("head_dim", "v_head_dim", "num_attention_heads")}
        saved |= dict(swa_num_key_value_heads=2 * config.num_key_value_heads, layernorm_epsilon=config.rms_norm_eps)
        saved |= dict(hybrid_layer_pattern=[0, 1], topk_method="noaux_tc")
        saved["rope_parameters"]["partial_rotary_factor"] = 0.334
    if family == "mistral4":
        del saved["architectures"]
        saved = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "text_config": saved}
        saved["tie_word_embeddings"] = config.tie_word_embeddings
    path.write_text(json.dumps(saved))


def save(family, folder, **changes):
    model = small_model(family, **{"vocab_size": VOCABULARY + 16} | CONVERTIBLE.get(family, {}) | changes)
    model.save_pretrained(folder)
    _as_published(family, folder, model.config)
    write_byte_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["ab"], tokenizer["model"]["merges"] = VOCABULARY, [["a", "b"]]
    if family == "gemma4":  # The converter insists on SentencePiece's kind.
        tokenizer["model"]["byte_fallback"], tokenizer["decoder"] = True, {"type": "Sequence", "decoders": []}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(tokenizer))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", eos_token=SPECIAL[0])
    if family in WITH_DELTA_NETS:  # The converter insists on the block for multi-token prediction.
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        norm = "mlp_hyper_connection.hc_norm" if family == "qwen4_exp" else "input_layernorm"
        tensors[f"mtp.layers.0.{norm}.weight"] = np.ones(model.config.hidden_size, np.float32)
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model
