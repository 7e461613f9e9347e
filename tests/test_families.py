"""Every family against transformers, on small checkpoints with every tensor random."""

import numpy as np
import pytest
from checkpoints import (
    PLAIN,
    SMALL_CONFIGS,
    VOCABULARY,
    reference_logits,
    reference_tokens,
    relative_error,
    small_model,
)

from jax_moe_offload.generation import load
from jax_moe_offload.models.families import FAMILIES

PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=37)


def test_every_family_has_a_small_config():
    assert set(SMALL_CONFIGS) == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("tied", "saving"),
    [
        pytest.param(False, {}, id="original-names"),
        pytest.param(True, {"save_original_format": False, "max_shard_size": "100KB"}, id="fused-sharded-tied"),
    ],
)
def test_float32_matches_transformers(family, tied, saving, tmp_path):
    reference = small_model(family, tie_word_embeddings=tied)
    reference.save_pretrained(tmp_path, **saving)
    expected = reference_tokens(reference, PROMPT, 24)
    assert len(set(expected)) > 8, "a model that repeats itself would hide a broken cache"
    with load(tmp_path, resident=0.5, max_context=128) as llm:
        assert relative_error(llm.logits(PROMPT), reference_logits(reference, PROMPT)) < 1e-4
        assert llm.generate(PROMPT, 24).token_ids == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_accurate_as_transformers(family, dtype, tmp_path):
    # With every expert chosen, rounding cannot flip a choice.
    reference = small_model(family, num_local_experts=4, num_experts_per_tok=4)
    reference.save_pretrained(tmp_path)
    exact = reference_logits(reference, PROMPT)
    theirs = reference_logits(type(reference).from_pretrained(tmp_path, dtype=dtype, **PLAIN), PROMPT)
    with load(tmp_path, dtype=dtype, resident=0.5, max_context=128) as llm:
        assert llm.plan.dtype == dtype
        assert 1e-4 < np.std(llm.logits(PROMPT) - exact) < 1.1 * np.std(theirs - exact)
