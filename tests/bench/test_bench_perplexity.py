"""Perplexity and KL divergence, as `bench` measures them."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from support.checkpoints import SMALL_CONFIGS, reference_logits, small_model, update_json, write_byte_tokenizer

from jax_moe_offload import PoolError, load
from jax_moe_offload.bench import divergence, perplexity
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.cli import bench as command


def test_perplexity_is_that_of_transformers_across_windows(tmp_path, monkeypatch):
    model, text = small_model(), "Seventeen bytes. Then sixteen more, and a rest"
    model.save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path)
    monkeypatch.setattr(perplexity, "WINDOW", 16)
    with load(tmp_path, max_context=17) as llm:
        ids, row = llm.tokenizer.encode(text), perplexity.measure_perplexity(llm, text, lambda *_: None)
    windows = [torch.tensor([ids[start : start + 17]]) for start in range(0, len(ids) - 1, 16)]
    loss = sum(model(window, labels=window).loss.item() * (window.shape[1] - 1) for window in windows)
    assert row["tokens"] == len(text) - 1
    assert row["perplexity"] == pytest.approx(np.exp(loss / row["tokens"]), rel=1e-4)


def test_kl_is_from_the_unquantised_reference_on_the_second_half_of_each_window(bench, tmp_path, monkeypatch, capsys):
    weights, text = small_model(vocab_size=256), "Three windows of sixteen tokens, and then a rest of some"
    weights.save_pretrained(tmp_path / "reference")
    write_byte_tokenizer(tmp_path / "reference")
    ids = np.reshape(Checkpoint.open(tmp_path / "reference").tokenizer.encode(text)[:48], (3, 16))
    expected = [reference_logits(weights, window) for window in ids]
    with torch.no_grad():
        weights.model.norm.weight[::2] *= 2  # A sharper distribution, so that the direction of the divergence matters.
    weights.save_pretrained(tmp_path / "model")
    write_byte_tokenizer(tmp_path / "model")
    (tmp_path / "text.txt").write_text(text)
    pools, logits, formats = [], [], []

    def load_alone(*arguments, **options):
        for pool in pools:
            with pytest.raises(PoolError, match="closed"):
                pool.check()
        llm = load(*arguments, **options)
        pools.append(llm.pool)
        formats.append(
            (llm.plan.expert_format, llm.plan.dense_format, llm.pool.options.activations, llm.plan.layout.kv_dtype)
        )
        logits[:] = map(llm.logits, ids)
        return llm

    for module, name in (divergence, "KL_WINDOW"), (command, "KL_WINDOW"), (perplexity, "WINDOW"), (command, "WINDOW"):
        monkeypatch.setattr(module, name, 16)
    monkeypatch.setattr(command, "load", load_alone)
    flags = f"--model={tmp_path}/model", f"--reference={tmp_path}/reference", f"--perplexity={tmp_path}/text.txt"
    (row,) = bench(*flags, "--quantize=int4", "--quantize_dense=int8", "--kv_dtype=int8")["perplexity"]
    assert formats == [("float32", "float32", "float", None), ("int4", "int8", "int8", "int8")]

    log_p, log_q = (torch.tensor(np.stack(side)[:, 8:15]).log_softmax(-1) for side in (expected, logits))
    each = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    assert (row["kl_tokens"], row["tokens"], len(pools)) == (21, len(text) - 1, 2)
    assert row["kl"] == pytest.approx(each.mean().item(), rel=1e-3)
    assert row["kl_standard_error"] == pytest.approx(each.std().item() / 21**0.5, rel=1e-3)
    assert 0 < row["same_top_token"] == (log_p.argmax(-1) == log_q.argmax(-1)).sum().item() / 21 < 1
    assert f"with int4 experts; KL divergence {row['kl']:.5f}" in capsys.readouterr().out


def weightless(folder, vocab_size=256, **tokenizer_changes):
    folder.mkdir()
    update_json(folder / "config.json", model_type="granitemoe", vocab_size=vocab_size, **SMALL_CONFIGS["granitemoe"])
    write_byte_tokenizer(folder)
    update_json(folder / "tokenizer.json", **tokenizer_changes)
    return Checkpoint.open(folder)


def test_a_start_token_replaces_the_first_token_of_every_window(tmp_path):
    processor = tokenizers.processors.TemplateProcessing("! $A", special_tokens=[("!", 0)])
    model = weightless(tmp_path / "model", post_processor=json.loads(processor.__getstate__()))
    windows = divergence.shared_windows(model, model, "abc" * 400)
    assert [model.tokenizer.decode(window[:4].tolist()) for window in windows] == ["!abc", "!cab"]


def test_models_that_cannot_be_compared_are_refused_before_a_weight_is_read(tmp_path):
    model, text = weightless(tmp_path / "model"), "A" * 512
    for reference, length, message in [
        (model, 511, "has 511 tokens; give at least 512"),
        (weightless(tmp_path / "larger", vocab_size=300), 512, "vocabulary of 300 tokens, and the model 256"),
        (weightless(tmp_path / "lowercase", normalizer={"type": "Lowercase"}), 512, "other token ids"),
        (Checkpoint(model.config, model.tensors), 512, "the reference has no tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            divergence.shared_windows(model, reference, text[:length])
