"""Every family against transformers, on small checkpoints with every tensor random."""

import numpy as np
import pytest
from support.checkpoints import (
    OTHER_SETTINGS,
    PLAIN,
    PROMPT,
    SMALL_CONFIGS,
    families,
    reference_logits,
    reference_tokens,
    relative_error,
    small_model,
)

from jax_moe_offload.generation import load
from jax_moe_offload.models.families import FAMILIES

# Longer than every sliding window and than a block of the delta rule, and padded to the next chunk size.
# With this seed no router comes within 1e-5 of a tie, which rounding could break either way.


def lively_model(family, **changes):
    """One whose MLPs outweigh the mean that attention takes, so that greedy decoding does not settle on a token."""
    model = small_model(family, **changes)
    model.get_input_embeddings().weight.data *= 0.3 if family == "gemma4" else 3  # Gemma scales its own up.
    for name, tensor in model.named_parameters():
        if name.endswith(("down_proj", "down_proj.weight")):
            tensor.data *= 4
    return model


def test_every_family_has_small_configs():
    assert set(SMALL_CONFIGS) == set(OTHER_SETTINGS) == set(FAMILIES)


@pytest.mark.parametrize(
    ("family", "other"),
    [
        *(pytest.param(family, False, id=f"{family}-original-names") for family in FAMILIES),
        *(pytest.param(family, True, id=f"{family}-fused-sharded-tied-other-settings") for family in families()),
    ],
)
def test_float32_matches_transformers(family, other, device, tmp_path):
    converted = other and family != "inkling2_loop"  # which is never tied, and is read only as it was published
    reference = lively_model(family, tie_word_embeddings=converted, **OTHER_SETTINGS[family] if other else {})
    reference.save_pretrained(tmp_path, save_original_format=not converted, max_shard_size="100KB" if other else "1GB")
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == other
    expected = reference_tokens(reference, PROMPT, 24)
    assert len(set(expected)) > 8, "a model that repeats itself would hide a broken cache"
    with load(tmp_path, resident=0.5, max_context=128, device=device) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4
        assert llm.generate(PROMPT, 24).token_ids == expected


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, "bfloat16") for family in families()),
        *((family, "float16") for family in ("granitemoe", "qwen3_5_moe", "deepseek_v3")),  # one for each mixer
    ],
)
def test_half_precision_is_as_accurate_as_transformers(family, dtype, device, tmp_path):
    # With every expert chosen, rounding cannot flip a choice.
    config = SMALL_CONFIGS[family]
    experts = next(config[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config)
    every_group = {"topk_group": config["n_group"]} if "n_group" in config else {}
    every_expert = {"top_k_experts" if family == "gemma4" else "num_experts_per_tok": experts}
    every_token = {"indexer_budget": 92} if "indexer_budget" in config else {}
    every_token |= {"index_topk": 92} if "index_topk" in config else {}
    reference = small_model(family, **every_expert, **every_group, **every_token)
    reference.save_pretrained(tmp_path)
    exact = reference_logits(reference, PROMPT)
    theirs = reference_logits(type(reference).from_pretrained(tmp_path, dtype=dtype, **PLAIN), PROMPT)
    with load(tmp_path, dtype=dtype, resident=0.5, max_context=128, device=device) as llm:
        assert llm.plan.dtype == dtype
        assert 1e-4 < np.std(llm.logits(PROMPT) - exact) < 1.1 * np.std(theirs - exact)
