"""The `bench` command, on tiny models. Timings vary, so these hold it to what it counts and what it says."""

import concurrent.futures
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from support import ggufs
from support.checkpoints import SMALL_CONFIGS, reference_logits, small_model, update_json, write_byte_tokenizer

from jax_moe_offload import PoolError, load, plotting
from jax_moe_offload.bench import divergence, perplexity
from jax_moe_offload.bench.driver import Run
from jax_moe_offload.bench.llama_cpp import llama_bench
from jax_moe_offload.bench.rows import Meter
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.stack import Stack
from jax_moe_offload.bench.sweep import Sweep
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.cli import bench as command
from jax_moe_offload.cli import main
from jax_moe_offload.native.hardware import Bandwidths
from jax_moe_offload.placement import Profile, Trace, synthesize
from jax_moe_offload.pool import Activation, ExpertShape
from jax_moe_offload.stand_ins import Mixture
from jax_moe_offload.store.formats import Format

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


def test_rows_that_read_the_disk_have_its_floor(bench, capsys):
    results = bench("--resident=0", "--host=disk", "--parts=decode", "--requests=2")
    (row,) = results["decode"]
    assert row["disk_bytes"] == row["stats"]["bytes_read"] / 8 > 0 == row["stats"]["hosted_calls"]
    assert row["floor_ms"] > row["disk_floor_ms"] == 1e3 * row["disk_bytes"] / row["disk_bandwidth"]
    assert "MB from a disk of" in capsys.readouterr().out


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


@pytest.mark.parametrize("peer", ["static", "numpy"])
def test_a_peers_profile_has_a_looped_layer_once(bench, tmp_path, monkeypatch, peer):
    found = []

    def time_decode(sweep, requests):
        found.append(Profile.load(sweep._settings.pool_options["profile"]).scores.shape)
        return []

    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    monkeypatch.setattr(command, "_measure_machine", lambda *_: Bandwidths(1e9, 1e9, 0, 0))
    monkeypatch.setattr(Sweep, "time_decode", time_decode)
    update_json(tmp_path / "looped.json", model_type="inkling2_loop", **SMALL_CONFIGS["inkling2_loop"])
    bench(f"--model={tmp_path}/looped.json", "--parts=", "--resident=0.5", f"--peers={peer}")
    assert found == [(2, EXPERTS)], "a token makes three calls, but the pool has two layers"


def test_the_jax_peer_leaves_a_table_of_ngrams_on_the_host(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    update_json(tmp_path / "ngrams.json", model_type="qwen4_exp", vocab_size=256, **SMALL_CONFIGS["qwen4_exp"])
    (peer,) = bench(f"--model={tmp_path}/ngrams.json", "--parts=", "--peers=jax")["peers"]
    assert peer["tokens"] == 8


def test_rows_that_do_not_fit_together_are_explained_with_flags_that_bench_has(bench, tmp_path, capsys):
    flags = "--parts=batch,long", "--sequences=128", "--long_tokens=65536", "--gpu_memory=16MiB"
    assert main(["bench", f"--model={tmp_path}/tiny.json", *flags]) == 1
    message = capsys.readouterr().err
    assert "It would fit with max_batch=1" in message and "--sequences" in message and "--max_batch" not in message


@pytest.mark.parametrize("family", ["gemma4", "nemotron_h"])
def test_the_jax_peer_is_refused_at_once_or_skipped_if_it_cannot_run(bench, tmp_path, monkeypatch, capsys, family):
    asked, model = [], f"--model={tmp_path}/other.json"
    update_json(tmp_path / "other.json", model_type=family, **SMALL_CONFIGS[family])
    monkeypatch.setattr(command, "run_peers", lambda names, *_: asked.append(names))
    assert main(["bench", model, "--parts=", "--peers=jax"]) == 1
    assert "--peers=jax cannot run this family's experts" in capsys.readouterr().err
    assert bench(model, "--parts=", "--peers=all")["skipped_peers"] == ["jax"]
    assert asked == [("transformers", "accelerate", "static", "lru", "numpy")]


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


# Decode is faster without flash attention and a prompt with it. Each repetition is quicker than the one before.
LLAMA_BENCH = """
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
print(json.dumps(options), file=open(sys.argv[0] + ".log", "a"))
decode, prompt, repetitions = (int(options[name]) for name in ("--n-gen", "--n-prompt", "--repetitions"))
tests = []
for flash in map(int, options["--flash-attn"].split(",")):
    ms = decode * (10 + flash) + prompt * (3 - flash)
    samples = [ms * (repetitions - done) * 10**6 for done in range(repetitions)]
    tests.append({"samples_ns": samples, "flash_attn": flash, "build_commit": "abc1234"})
print(json.dumps(tests))
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Writes a llama-bench, and returns the flags that compare with it. Our side reads tiny.json for the GGUF."""
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    (tmp_path / "build/bin").mkdir(parents=True)
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    monkeypatch.setattr(llama_bench, "on_gpu", lambda: False)
    monkeypatch.setattr(command, "_measure_machine", lambda *_: Bandwidths(1e9, 1e9, 0, 0))
    monkeypatch.setattr(
        Settings, "open_checkpoint", lambda _: random_checkpoint(json.loads((tmp_path / "tiny.json").read_text()), None)
    )

    def write(code):
        (tmp_path / "build/bin/llama-bench").write_text(f"#!{sys.executable} -S\nimport json, os, sys\n{code}")
        (tmp_path / "build/bin/llama-bench").chmod(0o755)
        return f"--model={tmp_path}/model.gguf", "--peers=llama.cpp", f"--llama_cpp={tmp_path}/build"

    return write


def test_llama_cpp_does_the_same_work_at_its_best_setting(bench, stand_in, tmp_path, capsys):
    flags = "--parts=decode,prompt", "--resident=0", "--prompt_tokens=64", "--threads=3"
    results = bench(*stand_in(LLAMA_BENCH), *flags)
    (peer,), (decode,), prompt = results["peers"], results["decode"], results["prompt"][0]
    assert (peer["ms_per_token"], peer["prompt_ms"]) == (10 * (3 + 2 + 1) / 3, 64 * 2 * (2 + 1) / 2)
    assert peer["flash_attention"] == {"decode": False, "prompt": True}
    assert (peer["tokens"], peer["prompt_tokens"]) == (decode["tokens"], prompt["tokens"])
    assert decode["llama_cpp_speedup"] == peer["ms_per_token"] / decode["ms_per_token"]
    assert prompt["llama_cpp_speedup"] == peer["prompt_ms"] / prompt["ms"]
    calls = [json.loads(line) for line in (tmp_path / "build/bin/llama-bench.log").read_text().splitlines()]
    assert [(call["--model"], call["--threads"], call["--n-depth"]) for call in calls] == [
        (f"{tmp_path}/model.gguf", "3", depth) for depth in ("64", "0")
    ]
    out = capsys.readouterr().out
    assert out.index("llama.cpp: 20.00 ms/token") < out.index("loaded in") < out.index("x llama.cpp's speed")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit('failed to load model')", "exited with status 1: failed to load model"),
        ("os.kill(os.getpid(), 9)", "was ended by signal 9"),
        ("print('| model | t/s |')", "did not print llama-bench's JSON"),
        ("print('[{}, {}]')", "samples_ns"),
    ],
)
def test_a_llama_bench_that_fails_is_reported(bench, stand_in, code, message):
    (failure,) = bench(*stand_in(code), "--parts=", status=1)["failures"]
    assert message in failure


def test_llama_cpp_is_not_compared_with_a_gpu(bench, stand_in, monkeypatch):
    monkeypatch.setattr(llama_bench, "on_gpu", lambda: True)
    assert "JAX_PLATFORMS=cpu" in bench(*stand_in(LLAMA_BENCH), "--parts=", status=1)["failures"][0]


def test_all_peers_include_llama_cpp_only_if_it_is_given(bench, stand_in, monkeypatch):
    asked = []
    monkeypatch.setattr(command, "run_peers", lambda names, *_: asked.append(names))
    bench("--parts=", "--peers=all")
    bench(*stand_in(LLAMA_BENCH), "--parts=", "--peers=all")
    assert asked[1] == (*asked[0], "llama.cpp")
    assert "transformers" in asked[0]


def test_peers_that_cannot_run_a_gguf_are_refused_by_name_and_skipped_by_all(bench, tmp_path, monkeypatch, capsys):
    asked, model = [], f"--model={ggufs.write(tmp_path / 'model.gguf', *ggufs.tiny_mixtral())}"
    monkeypatch.setattr(command, "run_peers", lambda names, *_: asked.append(names))
    for peer in "transformers", "accelerate":
        assert main(["bench", model, "--parts=", f"--peers=jax,{peer}"]) == 1
        out, err = capsys.readouterr()
        assert not out and f"--peers={peer} cannot run a GGUF" in err
    assert bench(model, "--parts=", "--peers=all")["skipped_peers"] == ["transformers", "accelerate"]
    assert asked == [("jax", "static", "lru", "numpy")]
    assert "skipping transformers and accelerate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--llama_cpp=", "needs --llama_cpp"),
        ("--llama_cpp={folder}/absent", "absent has no llama-bench"),
        ("--llama_cpp={folder}/model.gguf", "has no llama-bench that can be run"),
        ("--model={folder}/tiny.json", "tiny.json is granitemoe"),
        ("--model={folder}", "is not a GGUF file"),
        ("--peers=jax", "add llama.cpp to --peers"),
        ("--trace=trace.npz", "cannot replay --trace"),
        ("--reference={folder}", "add --perplexity"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused_at_once(bench, stand_in, tmp_path, capsys, flag, message):
    assert main(["bench", *stand_in(LLAMA_BENCH), flag.format(folder=tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert message in err
