"""The `bench` command, on tiny models. Timings vary, so these hold it to what it counts and what it says."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ggufs
from support.checkpoints import SMALL_CONFIGS, update_json

from jax_moe_offload import load, plotting
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Meter
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.stack import Stack
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.cli import main
from jax_moe_offload.placement import Trace, synthesize
from jax_moe_offload.pool import Activation, ExpertShape
from jax_moe_offload.stand_ins import Mixture
from jax_moe_offload.store.formats import Format

LAYERS, EXPERTS, TOP_K = 3, 7, 3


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


def test_rows_that_read_the_disk_have_its_floor(bench, capsys):
    results = bench("--resident=0", "--host=disk", "--parts=decode", "--requests=2")
    (row,) = results["decode"]
    assert row["disk_bytes"] == row["stats"]["bytes_read"] / 8 > 0 == row["stats"]["hosted_calls"]
    assert row["floor_ms"] > row["disk_floor_ms"] == 1e3 * row["disk_bytes"] / row["disk_bandwidth"]
    assert "MB from a disk of" in capsys.readouterr().out


def test_a_prompt_that_borrows_slots_with_all_resident_is_compared_with_its_misses_only(capsys):
    counts = {"experts_off_gpu": 0, "missed_experts": 5, "uploads": 5, "cpu_experts": 0}
    Report(lambda results: None).add("long", {"tokens": 64, "ms": 8.0, "bus_ms": 0.0, "missed_bus_ms": 2.0, **counts})
    assert "(8000 tokens/s), 4.00 x missed bytes / bus; of 0 experts" in capsys.readouterr().out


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
    (row,) = bench("--resident=0.5", "--parts=drafts", "--requests=2")["drafts"]  # Its programs are on the disk by now.
    likely, never = row["planted"]
    assert (likely["planted_acceptance"], never["tokens_per_step"], len(row["ms_per_step"])) == (0.8, 1, 4)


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
    packing = "--quantize=int4", "--quantize_dense=int8"
    results = bench(f"--trace={tmp_path}/t.npz", "--resident=0.5", "--parts=decode", "--policy=static", *packing)
    assert results["decode"][0]["misses_per_token"] == 1 / 3
    assert (results["plan"]["expert_format"], results["plan"]["dense_format"]) == ("int4", "int8")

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


def test_the_expert_blocks_of_a_gguf_take_int8_activations_as_in_load(bench, tmp_path):
    packed, _ = ggufs.quantised_twins(ggufs.write(tmp_path / "model.gguf", *ggufs.tiny_mixtral()), ["Q8_0"])
    common = f"--model={packed}", "--experts_only", "--resident=0", "--requests=1"
    default, int8, floats = (
        bench(*common, *flags)["stack"][0]["sha256"] for flags in ([], ["--activations=int8"], ["--activations=float"])
    )
    assert default == int8 != floats


def test_the_expert_blocks_take_int8_activations_with_packed_dense_weights_as_in_load(bench):
    common = "--experts_only", "--resident=0", "--requests=1", "--quantize=int4"
    dense, int8, floats = (
        bench(*common, *flags)["stack"][0]["sha256"]
        for flags in (["--quantize_dense=int8"], ["--activations=int8"], [])
    )
    assert dense == int8 != floats


def test_the_expert_blocks_have_no_gate_if_the_family_has_none(bench, tmp_path, monkeypatch):
    shapes, replay = [], Stack.replay
    monkeypatch.setattr(Stack, "replay", lambda stack, *rest: shapes.append(stack._pool.shape) or replay(stack, *rest))
    update_json(tmp_path / "ungated.json", model_type="nemotron_h", **SMALL_CONFIGS["nemotron_h"])
    bench(f"--model={tmp_path}/ungated.json", "--experts_only", "--resident=0", "--requests=1")
    assert [(shape.gated, shape.activation) for shape in shapes] == [(False, Activation.named("relu2"))]


def test_the_expert_blocks_of_a_looped_layer_are_held_once(bench, tmp_path, monkeypatch):
    sizes, replay = [], Stack.replay

    def spy(stack, trace, *rest):
        sizes.append((stack._pool.layers, trace.layers))
        return replay(stack, trace, *rest)

    monkeypatch.setattr(Stack, "replay", spy)
    update_json(tmp_path / "looped.json", model_type="inkling2_loop", **SMALL_CONFIGS["inkling2_loop"])
    bench(f"--model={tmp_path}/looped.json", "--experts_only", "--resident=0", "--requests=1")
    ((layers, calls),) = sizes
    assert layers < calls


def test_floors_count_each_layers_own_records(bench, tmp_path, monkeypatch):
    """A slot has room for the widest layer's, which here is only the last."""
    narrow, wide = ((Format("q4_k"), Format("q4_k"), Format(down)) for down in ("q4_k", "q6_k"))
    types = {"ffn_gate_inp": "float32", "ffn_down_exps": {0: "q4_k", 1: "q4_k", 2: "q6_k"}}
    mixture = Mixture("q8_0", types | {"ffn_gate_exps": "q4_k", "ffn_up_exps": "q4_k"})
    config = json.loads((tmp_path / "tiny.json").read_text()) | {"hidden_size": 768, "intermediate_size": 256}
    config["head_dim"] = 768 // config["num_attention_heads"]  # A GGUF always gives it.
    monkeypatch.setattr(Settings, "open_checkpoint", lambda _: random_checkpoint(config, None, mixture))
    sizes = [ExpertShape(1, 768, 256, "float32", packing=[layer]).record_bytes for layer in (narrow, narrow, wide)]
    flags = "--resident=0", "--requests=1"
    results = bench(*flags, "--parts=decode,block")
    assert results["decode"][0]["miss_bytes_per_token"] == pytest.approx(TOP_K * sum(sizes), rel=1e-4)
    assert results["block"][0]["bytes_per_layer"] == pytest.approx(TOP_K * np.mean(sizes), rel=1e-4)
    assert bench(*flags, "--experts_only")["stack"][0]["bytes_per_layer"] == TOP_K * sizes[0]  # All are as the first.


def test_the_cache_has_room_for_the_context_that_is_asked_for(bench, capsys):
    flags = "--resident=0", "--requests=1", "--parts=decode"
    assert bench(*flags, "--max_context=512")["plan"]["max_context"] == 512
    bench(*flags, "--max_context=70", status=1)
    assert "--max_context=70 is less than the longest request's 7" in capsys.readouterr().err


def test_rows_that_do_not_fit_together_are_explained_with_flags_that_bench_has(bench, tmp_path, capsys):
    flags = "--parts=batch,long", "--sequences=128", "--long_tokens=65536", "--gpu_memory=16MiB"
    assert main(["bench", f"--model={tmp_path}/tiny.json", *flags]) == 1
    message = capsys.readouterr().err
    assert "It would fit with max_batch=1" in message and "--sequences" in message and "--max_batch" not in message
