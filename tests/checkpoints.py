"""Random checkpoints written by transformers, which is also the reference that they are held to."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers.initialization

VOCABULARY = 256
PLAIN = {"experts_implementation": "eager"}  # The grouped kernel takes only aligned sizes.

# Each family's small config. Every multiplier is away from 1 and no two sizes agree, so that a mix-up shows.
SMALL_CONFIGS = {
    "granitemoe": dict(
        hidden_size=48,
        intermediate_size=20,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_local_experts=7,
        num_experts_per_tok=3,
        attention_bias=True,
        attention_multiplier=0.9,
        embedding_multiplier=0.6,
        residual_multiplier=0.7,
        logits_scaling=1.6,
        rms_norm_eps=1e-2,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    ),
    "qwen3_5_moe": dict(
        hidden_size=48,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=16,
        attention_bias=True,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=12,
        linear_value_head_dim=10,
        moe_intermediate_size=20,
        shared_expert_intermediate_size=28,
        num_experts=7,
        num_experts_per_tok=3,
        rms_norm_eps=1e-2,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    ),
}


def random_model(family, config):
    """Randomises every tensor: a fresh model's constant norms and zero biases would let a loader ignore them."""
    family = {"qwen3_5_moe": "qwen3_5_moe_text"}.get(family, family)
    config = transformers.AutoConfig.for_model(family, **{"bos_token_id": None, "eos_token_id": None, **config})
    with transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **PLAIN)
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):  # Some heads forget within a few tokens, and some remember across blocks.
            tensor.data.copy_(torch.linspace(-5, 1, len(tensor)))
        elif tensor.ndim == 1:
            tensor.data.normal_(*((1.0, 0.3) if "norm" in name else (0.0, 0.05)), generator=generator)
        else:
            tensor.data.normal_(0.0, tensor.shape[-1] ** -0.5, generator=generator)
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
