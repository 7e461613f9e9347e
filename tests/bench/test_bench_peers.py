"""The engines that `bench` compares itself with, on tiny models. A script stands in for llama-bench."""

import concurrent.futures
import json
import sys

import pytest
from support import ggufs
from support.checkpoints import SMALL_CONFIGS, reference_logits, small_model, update_json, write_byte_tokenizer

from jax_moe_offload.bench.driver import Run
from jax_moe_offload.bench.llama_cpp import llama_bench
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.sweep import Sweep
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.cli import bench as command
from jax_moe_offload.cli import main
from jax_moe_offload.native.hardware import Bandwidths
from jax_moe_offload.placement import Profile

EXPERTS, TOP_K = 7, 3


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


@pytest.mark.parametrize("family", ["gemma4", "nemotron_h"])
def test_the_jax_peer_is_refused_at_once_or_skipped_if_it_cannot_run(bench, tmp_path, monkeypatch, capsys, family):
    asked, model = [], f"--model={tmp_path}/other.json"
    update_json(tmp_path / "other.json", model_type=family, **SMALL_CONFIGS[family])
    monkeypatch.setattr(command, "run_peers", lambda names, *_: asked.append(names))
    assert main(["bench", model, "--parts=", "--peers=jax"]) == 1
    assert "--peers=jax cannot run this family's experts" in capsys.readouterr().err
    assert bench(model, "--parts=", "--peers=all")["skipped_peers"] == ["jax"]
    assert asked == [("transformers", "accelerate", "static", "lru", "numpy")]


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
