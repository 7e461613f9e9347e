"""The `bench` command, on tiny models. Timings vary, so these hold it to what it counts and what it says."""

import concurrent.futures
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from checkpoints import SMALL_CONFIGS, reference_logits, small_model, write_byte_tokenizer

from jax_moe_offload import load, plotting
from jax_moe_offload.bench import perplexity
from jax_moe_offload.bench.driver import Run
from jax_moe_offload.bench.rows import Meter
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.cli import main
from jax_moe_offload.placement import Trace, synthesize

LAYERS, EXPERTS, TOP_K = 3, 7, 3


@pytest.fixture
def bench(tmp_path):
    aligned = {"intermediate_size": 32}  # as the default kernel of transformers needs
    config = {"model_type": "granitemoe", "vocab_size": 256, **SMALL_CONFIGS["granitemoe"], **aligned}
    (tmp_path / "tiny.json").write_text(json.dumps(config))

    def run(*flags, status=0):
        common = f"--model={tmp_path}/tiny.json", f"--json={tmp_path}/out.json", "--tokens=8"
        assert main(["bench", *common, *flags]) == status
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_every_row_is_measured_from_one_load(bench, tmp_path, capsys):
    flags = "--resident=0,1,0.5", "--prompt_resident=0.5", "--prompt_tokens=16", f"--plot={tmp_path}/plot.svg"
    results = bench(*flags)
    whole, half, none = results["decode"]
    assert [row["resident"] for row in results["decode"]] == [1, 0.5, 0]
    assert whole["misses_per_token"] == 0 < half["misses_per_token"] < none["misses_per_token"] == LAYERS * TOP_K
    assert all(row["tokens"] == 3 * 8 and row["floor_ms"] < row["ms_per_token"] for row in results["decode"])
    assert none["all_resident_ms"] == whole["ms_per_token"]
    assert results["batch"][-1]["missed_experts"] > 0
    for row in (*results["prompt"], *results["batch"]):
        assert row["missed_experts"] == row["uploads"] + row["cpu_experts"]
    assert {"block", "memory", "hardware", "versions", "bandwidths", "plan"} <= results.keys()
    out = capsys.readouterr().out
    assert "random weights, synthetic routing" in out
    assert out.count("loaded in") == 1
    assert "Tokens/s" in (tmp_path / "plot.svg").read_text()


def test_the_rows_for_depth_long_prompts_concurrency_and_compiling(bench):
    results = bench("--resident=0.5", "--parts=depth,long,batch,compile", "--long_tokens=600", "--sequences=2,3")
    assert [(row["context"], row["added_ms"] == 0) for row in results["depth"]] == [
        (64, True),
        (150, False),
        (600, False),
    ]
    assert [row["sequences"] for row in results["batch"]] == [2, 3]
    ((long,), (compiling,)) = results["long"], results["compile"]
    assert long["tokens"] == 600 and 0 < long["missed_experts"] <= long["experts_off_gpu"]  # once for both chunks
    assert (compiling["requests"], compiling["later_compilations"]) == (200, 0)


def test_a_long_title_wraps_and_keeps_its_dollars(tmp_path):
    title = "a-model-of-some-size: random weights, with routing from the file $x_$.npz"
    plotting.plot_lines(tmp_path / "plot.svg", {"": {"a": ([0, 1], [1, 2])}}, title=title, x_label="x", y_label="y")
    drawn = (tmp_path / "plot.svg").read_text()
    assert "$x_$.npz" in drawn
    assert title not in drawn


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_random_experts_have_a_familys_biases_and_only_the_packing_asked_for(quantize):
    config = {"model_type": "gpt_oss", **SMALL_CONFIGS["gpt_oss"], "quantization_config": {"quant_method": "mxfp4"}}
    config["text_config"] = {"quantization_config": config["quantization_config"]}
    with load(random_checkpoint(config, quantize), quantize=quantize, max_context=16) as llm:
        assert llm.pool.shape.biases
        assert llm.plan.expert_format == llm.pool.shape.format == (quantize or "bfloat16")


@pytest.mark.gpu
def test_the_gpus_peak_stays_within_the_plan_while_programs_compile(tmp_path):
    """Qwen3.5's embedding and head take 1 GB each. The peak is that of a whole process, so this starts one."""
    config, results = tmp_path / "short.json", tmp_path / "out.json"
    config.write_text(json.dumps({"model_type": "qwen3_5_moe", "num_hidden_layers": 4, "num_experts": 32}))
    flags = f"--model={config}", f"--json={results}", "--tokens=8", "--resident=0.5", "--prompt_resident=0.5"
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run([sys.executable, "-m", "jax_moe_offload", "bench", *flags], env=environment, check=True)
    (memory,) = json.loads(results.read_text())["memory"]
    assert memory["gpu_limit_bytes"] / 2 < memory["gpu_peak_bytes"] <= memory["gpu_limit_bytes"]


def test_a_trace_decides_the_misses(bench, tmp_path, capsys):
    # The first placement holds the lowest ids. Only the two unscored requests stray from them.
    experts = np.tile(np.arange(TOP_K), (5, 12, LAYERS, 1))
    experts[:2] += 4
    experts[4, 4:, 0, 0] = 6
    Trace(experts.reshape(60, LAYERS, TOP_K), np.arange(60) // 12, np.arange(60) % 12 >= 4, EXPERTS).save(
        tmp_path / "t.npz"
    )
    results = bench(
        f"--trace={tmp_path}/t.npz", "--resident=0.5", "--parts=decode", "--policy=static", "--quantize=int4"
    )
    assert results["decode"][0]["misses_per_token"] == 1 / 3
    assert results["plan"]["expert_format"] == "int4"

    synthesize(LAYERS, EXPERTS + 1, TOP_K).save(tmp_path / "t.npz")
    bench(f"--trace={tmp_path}/t.npz", status=1)
    assert "(3, 8, 3); give one for this model, with (3, 7, 3)" in capsys.readouterr().err


def test_a_part_that_fails_loses_no_other(bench, monkeypatch):
    monkeypatch.setattr(Meter, "block", lambda *_: 1 / 0)
    results = bench("--resident=1,0.5", "--parts=decode,block", "--host=offloaded", status=1)
    assert [row["resident"] for row in results["decode"]] == [1, 0.5]
    assert results["failures"] == ["block at resident=1.0 failed: ZeroDivisionError: division by zero"]


def test_the_expert_blocks_give_the_same_bits_at_any_share(bench):
    whole, half, _, callback = bench("--experts_only", "--resident=1,0.5", "--peers=numpy")["stack"]
    assert whole["sha256"] == half["sha256"]
    assert (whole["misses_per_token"], half["compilations"], callback["misses"]) == (0, 0, "numpy")
    assert min(half["misses_per_token"], callback["misses_per_token"]) > 0


def test_peers_run_on_random_weights_in_processes_of_their_own(bench):
    results = bench("--parts=", "--resident=1,0.667", "--peers=transformers,jax,static")
    assert [row["peer"] for row in results["peers"]] == ["transformers", "plain JAX experts", "static whole layers"]
    assert results["peers"][-1]["misses_per_token"] == TOP_K  # exactly one whole layer


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])  # The second has biases and an activation of its own.
def test_peers_run_the_same_model(bench, tmp_path, monkeypatch, family):
    model, sequences, finish = small_model(family, vocab_size=256, intermediate_size=32), [], Run.finish
    model.save_pretrained(tmp_path / "model")
    write_byte_tokenizer(tmp_path / "model")
    # In this process, where the tokens of the peers that use this library's own loop can be seen.
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    monkeypatch.setattr(Run, "finish", lambda run: sequences.extend(run.sequences) or finish(run))
    flags = f"--model={tmp_path}/model", "--dtype=float32", "--parts=", "--resident=0.667", "--requests=1"
    *others, static = bench(*flags, "--peers=transformers,jax,static")["peers"]
    assert [row["peer"] for row in (*others, static)] == ["transformers", "plain JAX experts", "static whole layers"]
    outputs = [(row["prompt_ids"], row["token_ids"]) for row in others]
    for prompt, tokens in [*outputs, (sequences[-1].request.prompt, sequences[-1].token_ids)]:
        assert tokens == reference_logits(model, [*prompt, *tokens])[len(prompt) - 1 : -1].argmax(axis=-1).tolist()
        assert len(tokens) > 8 and len(set(tokens)) > 2, "a model that repeats itself would hide a wrong expert"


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
