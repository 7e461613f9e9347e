"""`log_probs` and `segment_ids`."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from support.checkpoints import PROMPT, SMALL_CONFIGS, families, reference_logits, relative_error, small_model

import jax_moe_offload as jmo
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.ops import sequences

# Recurrences take blocks of 64. Documents end inside one, at its edge, and after a single token, and one spans a block.
LENGTHS = 20, 1, 43, 70, 9
DOCUMENTS = [np.roll(PROMPT, 7 * index)[:length] for index, length in enumerate(LENGTHS)]
MIXERS = "deepseek_v3", "deepseek_v4", "gemma4", "glm5_next", "nemotron_h", "qwen3_5_moe"  # between them, of each kind


def expected_log_probs(reference, ids):
    logits = torch.tensor(reference_logits(reference, ids))
    return logits.log_softmax(-1).numpy()[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("family", [family for family in families() if family in MIXERS])
def test_packed_documents_get_what_transformers_gives_each_alone(family, device, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "STRETCH", 256)  # Each row has two, and the fourth document spans them.
    (reference := small_model(family)).save_pretrained(tmp_path)
    expected = np.concatenate([[0, *expected_log_probs(reference, document)] for document in DOCUMENTS])
    # Padding comes first in one row, and in the middle of a document in the other. An id may come back.
    padding = [0, 0, 0], [5, 5, 100]
    ids, mask, segments, expected = (
        np.stack([np.insert(row, places, 0) for places in padding])
        for row in (
            np.concatenate(DOCUMENTS),
            np.ones(sum(LENGTHS), bool),
            np.repeat([3, 0, 3, 1, 3], LENGTHS),
            expected,
        )
    )
    with jmo.load(tmp_path, max_context=16, device=device) as llm:
        found = llm.module().log_probs(ids, mask, segments)
    np.testing.assert_allclose(found, expected[:, 1:], atol=5e-4)


def test_log_probs_has_the_gradient_of_the_logits_and_never_holds_them(tmp_path):
    vocabulary, ids = 16384, np.resize(PROMPT, (1, 2000))
    small_model("olmoe", num_hidden_layers=1, vocab_size=vocabulary).save_pretrained(tmp_path)
    with jmo.load(tmp_path, max_context=16, quantize_dense="int8") as llm:
        graph, norm, others = nnx.split(llm.module(), nnx.PathContains("norm"), ...)

        def by_chunks(norm, others, ids):
            return nnx.merge(graph, norm, others).log_probs(ids).sum()

        def by_logits(norm, others, ids):
            rows = jax.nn.log_softmax(nnx.merge(graph, norm, others)(ids).logits[0, :-1])
            return rows[np.arange(len(rows)), ids[0, 1:]].sum()

        step = jax.jit(jax.grad(by_chunks)).lower(norm, others, ids).compile()
        assert step.memory_analysis().temp_size_in_bytes < 4 * ids.size * vocabulary * 0.75
        found, expected = (jax.jit(jax.grad(loss))(norm, others, ids[:, :300]) for loss in (by_chunks, by_logits))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert relative_error(ours, theirs) < 1e-4


def test_step_bytes_bounds_what_xla_assigns_to_a_long_step(device, tmp_path):
    """The delta net is wide enough that its backward pass would be the peak if it took the whole sequence at once."""
    sizes = dict(linear_num_key_heads=4, linear_num_value_heads=8, linear_key_head_dim=128, linear_value_head_dim=128)
    small_model("qwen3_5_moe", **sizes).save_pretrained(tmp_path)
    with jmo.load(tmp_path, max_context=16, device=device) as llm:
        model, ids = llm.module(remat=True), jax.ShapeDtypeStruct((1, 16384), np.int32)
        model.add_lora(16, nnx.Rngs(0))
        graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
        step = jax.jit(jax.grad(lambda *states, ids: nnx.merge(graph, *states).log_probs(ids).sum()))
        assigned = step.lower(adapters, frozen, ids=ids).compile().memory_analysis().temp_size_in_bytes
        assert assigned < model.step_bytes(*ids.shape) < 2 * assigned
        with pytest.raises(ValueError, match="batch=0"):
            model.step_bytes(0, 8)


def test_step_bytes_covers_what_looped_layers_keep_for_the_backward_pass():
    config = {"model_type": "inkling2_loop", **SMALL_CONFIGS["inkling2_loop"], "sliding_window_size": 256}
    with jmo.load(random_checkpoint(config, None), max_context=16) as llm:
        model, ids = llm.module(), jax.ShapeDtypeStruct((256, 256), np.int32)
        graph, trained, frozen = nnx.split(model, nnx.Param, ...)

        def residuals(trained, ids):
            return jax.tree.leaves(jax.vjp(lambda own: nnx.merge(graph, own, frozen).log_probs(ids), trained)[1])

        kept = sum(array.size * array.dtype.itemsize for array in jax.eval_shape(residuals, trained, ids))
        assert kept < model.step_bytes(*ids.shape)


def test_segment_ids_are_refused_where_they_cannot_hold(tmp_path):
    small_model("qwen4_exp").save_pretrained(tmp_path)
    with jmo.load(tmp_path, max_context=16) as llm:
        for segments, message in [([[1, 2]], "Qwen's indexer"), ([1, 2], r"int64 \[2\]"), ([[1.0, 2.0]], "float64")]:
            with pytest.raises(ValueError, match=f"segment_ids.*{message}"):
                llm.module()([[3, 4]], segment_ids=segments)
