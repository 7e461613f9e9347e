"""Layers that share a program while a GPU reads a single chunk."""

import pytest
from support.histories import WIDE, assert_history_changes_nothing

from jax_moe_offload import load
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.engine.stretches import MOST_STATE_BYTES, find_stretches

DEEP = {
    "qwen3_5_moe": {"num_hidden_layers": 9},
    "qwen4_exp": {"num_hidden_layers": 13},
    "glm4_moe_lite": {"num_hidden_layers": 8},
    "nemotron_h": {"hybrid_override_pattern": "EME*EME*E"},
}


def test_stretches_follow_the_period_of_the_layers_and_keep_to_their_memory():
    kinds = [0, *[1, 1, 3, 1] * 9, 1, 1, 3]
    assert find_stretches(kinds, 1) == dict.fromkeys(range(1, 37, 4), range(1, 5))
    assert set(find_stretches(kinds, MOST_STATE_BYTES // 2).values()) == {range(1, 3), range(3, 5)}
    assert not find_stretches(kinds, MOST_STATE_BYTES) and not find_stretches(range(40), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", DEEP)
def test_a_stretch_has_the_bits_of_its_layers(family):
    """The longest prompts go layer by layer, and their forks and later turns in stretches."""
    checkpoint = random_checkpoint({"model_type": family, "vocab_size": 8192, **WIDE[family], **DEEP[family]}, "int4")
    with load(checkpoint, resident=1, max_context=2048, max_batch=2, quantize="int4", quantize_dense="int8") as llm:
        assert llm._engine._programs().stretches
        assert_history_changes_nothing(llm, seed=len(family), longest=1000)
