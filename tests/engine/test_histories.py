"""An answer's bits follow from its prompt, settings and seed: not from the cache, the budget, drafts or others."""

import jax
import pytest
from support.checkpoints import families, small_model
from support.drafting import assert_drafts_change_nothing
from support.histories import WIDE, assert_history_changes_nothing

from jax_moe_offload import load
from jax_moe_offload.bench.weights import random_checkpoint

PACKINGS = {"bfloat16": {}, "packed": {"quantize": "int4", "quantize_dense": "int8"}}
# Attention and windows; latents; the indexer and the delta net; Mamba; pooled entries, of which some lie across pages;
# looped layers and short convolutions.
SMALL = {
    "gpt_oss": {"intermediate_size": 64, "sliding_window": 70},
    "glm4_moe_lite": {"moe_intermediate_size": 64},
    "qwen4_exp": {"moe_intermediate_size": 64},
    "nemotron_h": {"moe_intermediate_size": 64},
    "deepseek_v4": {"moe_intermediate_size": 64, "compress_rates": None},
    "glm5_next": {"moe_intermediate_size": 64},
    "inkling2_loop": {"moe_intermediate_size": 64, "sliding_window_size": 70},
}


@pytest.mark.batch_invariance
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("family", [family for family in families() if family in SMALL])
def test_on_the_cpu(family, packing, tmp_path):
    small_model(family, hidden_size=64, **SMALL[family]).save_pretrained(tmp_path)
    options = {"dtype": "bfloat16", "resident": 1, "max_context": 512, "max_batch": 2, "device": jax.devices("cpu")[0]}
    with load(tmp_path, **options, **PACKINGS[packing]) as llm:
        assert_history_changes_nothing(llm, seed=len(family + packing), longest=260)
        assert_drafts_change_nothing(llm, len(family + packing), (245, 50), tokens=30)


@pytest.mark.gpu
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("family", WIDE)
def test_on_a_gpu(family, packing):
    config = {"model_type": family, "vocab_size": 8192, **WIDE[family]}
    checkpoint = random_checkpoint(config, PACKINGS[packing].get("quantize"))
    with load(checkpoint, resident=1, max_context=8192, **PACKINGS[packing]) as llm:
        assert_history_changes_nothing(llm, seed=len(family + packing), longest=4200, count=10)
        assert_drafts_change_nothing(llm, len(family + packing), (2530, 100), tokens=100, most=7)
