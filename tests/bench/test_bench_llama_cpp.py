"""llama.cpp as a peer with random weights. A script stands in for the compiler, and another for the driver."""

import functools
import json
import os
import sys

import gguf
import numpy as np
import pytest

from jax_moe_offload.bench.llama_cpp import planting, replay
from jax_moe_offload.bench.llama_cpp.architectures import ARCHITECTURES, TABLE
from jax_moe_offload.bench.llama_cpp.model_file import ModelFile, quantized_as
from jax_moe_offload.bench.report import Report
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.cli import main
from jax_moe_offload.models import build_decoder
from jax_moe_offload.placement import synthesize
from jax_moe_offload.stand_ins import Mixture, find_stand_in

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH = 2, 16, 2, 64, 32
CONFIG = dict(
    model_type="qwen3_5_moe",
    vocab_size=700,
    hidden_size=HIDDEN,
    num_hidden_layers=LAYERS,
    full_attention_interval=2,
    num_attention_heads=6,
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    moe_intermediate_size=WIDTH,
    shared_expert_intermediate_size=96,
    num_experts=EXPERTS,
    num_experts_per_tok=TOP_K,
)

# A step takes as many ms as its context has had requests, and more unless the CPU's share is a half,
# or with six threads. On the GPU, a context takes 100,000 bytes and its cache.
DRIVER = """
for line in sys.stdin:
    print(json.dumps([sys.argv[3], *line.split()]), file=open(os.environ["LOG"], "a"))
    command, *words = line.split()
    if command == "context":
        (cache, cpu_share, _, batch, threads), requests = map(float, words), 0
        if eval(os.environ["CRASH"]):
            sys.exit("CUDA error")
        print(100_000 + int(cache), flush=True)
    else:
        prompt, requests = int(words[0]), requests + 1
        step = requests + (abs(cpu_share - 0.5) + (threads == 6) if cache else 0)
        print(requests + 1000 // batch, step * (len(words) - 1 - prompt), flush=True)
"""


def model_file(config, mixture):
    return ModelFile(ARCHITECTURES[config["model_type"]](build_decoder(Config(config))), mixture)


def routed(planted):
    scores = np.einsum("th,leh->tle", planted.embeddings, planted.routers)
    return np.sort(np.argsort(-scores)[..., :TOP_K])


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command as if on a GPU. `bench.planted` is what it planted, and `bench.log()` what the driver read."""
    (tmp_path / "include").mkdir()
    (tmp_path / "include/llama.h").write_text("moe_cache_cpu_share")
    (tmp_path / "build/bin").mkdir(parents=True)
    (tmp_path / "build/bin/libllama.so").touch()
    (tmp_path / "driver").write_text(f"#!{sys.executable} -S\nimport json, os, sys\n{DRIVER}")
    (tmp_path / "driver").chmod(0o755)
    (tmp_path / "cxx").write_text(f'while [ "$1" != -o ]; do shift; done; cp {tmp_path}/driver "$2"')
    for name, value in {"CXX": f"sh {tmp_path}/cxx", "LOG": f"{tmp_path}/log", "CRASH": "False"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(replay, "_LONG_BATCHES", (32, 64))
    monkeypatch.setattr("jax_moe_offload.cli.bench._measure_machine", lambda *_: None)
    monkeypatch.setattr("jax_moe_offload.cli.bench.Sweep.run", lambda *_: None)

    def plant(*arguments):
        run.planted = planting.plant(*arguments)._replace(gpu=True)
        return run.planted

    def run(*flags, status=0, **config):
        (tmp_path / "tiny.json").write_text(json.dumps(CONFIG | config))
        out = tmp_path / "out.json"
        common = f"--model={tmp_path}/tiny.json", f"--json={out}", "--peers=llama.cpp", f"--llama_cpp={tmp_path}/build"
        assert main(["bench", *common, "--tokens=8", "--long_tokens=80", "--parts=long", *flags]) == status
        return out.exists() and json.loads(out.read_text())

    monkeypatch.setattr(replay, "plant_in_subprocess", plant)
    run.log = lambda: [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    return run


def test_planted_routers_choose_the_traces_experts(monkeypatch):
    choices = synthesize(LAYERS, EXPERTS, TOP_K, 1, 0, 25).experts
    whole = planting.plant_in_subprocess(choices, EXPERTS, HIDDEN)
    monkeypatch.setattr(planting, "_CHUNK_TOKENS", 16)
    for planted in whole, planting.plant(choices, EXPERTS, HIDDEN):
        np.testing.assert_array_equal(routed(planted), np.sort(choices))
        assert planted.agreement == 1


@pytest.mark.parametrize(
    ("quantize", "dense", "types"), [("int4", "int8", ("Q4_0", "Q8_0")), (None, None, ("BF16", "BF16"))]
)
def test_the_file_is_the_start_of_a_gguf_of_the_models_shape(tmp_path, quantize, dense, types):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    planted = planting.Planted(normal((LAYERS, EXPERTS, HIDDEN)), normal((5, HIDDEN)), 1, False)
    file = model_file(CONFIG, quantized_as(quantize, dense))
    file.write(tmp_path / "model.gguf", planted)
    os.truncate(tmp_path / "model.gguf", 2**21)
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    np.testing.assert_array_equal(tensors["token_embd.weight"].data[:5], planted.embeddings)
    np.testing.assert_array_equal(tensors["blk.1.ffn_gate_inp.weight"].data, planted.routers[1])
    down, query = tensors["blk.0.ffn_down_exps.weight"], tensors["blk.1.attn_q.weight"]
    assert (down.tensor_type.name, query.tensor_type.name) == types
    assert (list(down.shape), list(query.shape)) == ([WIDTH, HIDDEN, EXPERTS], [HIDDEN, 2 * 6 * 16])
    assert file.expert_bytes == 3 * LAYERS * down.n_bytes
    assert reader.fields["qwen35moe.attention.recurrent_layers"].contents() == [1, 0]


def test_flash_nexts_file_has_its_streams_indexer_and_table_in_a_mixtures_types(tmp_path):
    config = CONFIG | dict(
        model_type="qwen4_exp", hc_lowrank=32, indexer_head_dim=16, ple_layer_ids=[1], eos_token_id=3
    )
    types = {"ffn_down_exps": {0: "iq4_nl", 1: "q8_0"}, "ffn_gate_exps": "q4_0", "ffn_up_exps": "q4_0"}
    file, planted = model_file(config, Mixture("bfloat16", types)), planting.plant(np.tile([0, 1], (3, 2, 1)), 16, 64)
    file.write(tmp_path / "model.gguf", planted)
    os.truncate(tmp_path / "model.gguf", 2**22)
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    router = tensors["blk.1.ffn_gate_inp.weight"]
    np.testing.assert_array_equal(gguf.dequantize(router.data, router.tensor_type), planted.routers[1])
    assert [tensors[f"blk.{layer}.ffn_down_exps.weight"].tensor_type.name for layer in (0, 1)] == ["IQ4_NL", "Q8_0"]
    assert file.spare_bytes(3) - file.spare_bytes(2) == HIDDEN * WIDTH * (5 * 18 + 34) // 32  # a slot in each cache
    assert reader.fields["qwen4exp.attention.compress_ratios"].contents() == [0, 4]
    assert reader.fields["qwen4exp.ple.head_vocab_sizes"].contents() == [tensors[TABLE].shape[1]] * 16


@pytest.mark.parametrize(
    ("name", "experts", "others"),
    [
        ("qwen3.5-35b-a3b:UD-Q4_K_M", 19_568_525_312, 2_555_013_632),
        ("qwen3.5-35b-a3b:UD-IQ3_XXS", 11_108_614_144, 2_091_551_232),
        ("qwen3.8-flash-next:UD-IQ4_XS", 59_519_795_200, 5_351_626_240),
        ("qwen3.8-flash-next:IQ3_S", 50_292_326_400, 4_514_173_440),
        ("qwen3.8-flash-next:Q2_0", 33_973_862_400, 3_638_853_120),
    ],
)
def test_a_mixture_has_the_published_files_bytes(name, experts, others):
    """Only the embedding, which is planted, and the table of n-grams, which is short, differ in llama.cpp's file."""
    config, mixture = find_stand_in(name)
    file = model_file(config, mixture)
    embedding = file.tensors["token_embd.weight"]._replace(packing=mixture.packing("token_embd.weight"))
    tensors = file.tensors | {"token_embd.weight": embedding}
    total = sum(tensor.nbytes for name, tensor in tensors.items() if name != TABLE)
    assert (file.expert_bytes, total - file.expert_bytes) == (experts, others)


def test_each_share_replays_the_trace_at_llama_cpps_best_setting(bench, capsys):
    whole, quarter, none = bench("--resident=0,1", "--quantize=int4", "--threads=3")["peers"]
    assert [row["resident"] for row in (whole, quarter, none)] == [1, 0.25, 0]
    for row in whole, quarter, none:
        assert (row["ms_per_token"], row["tokens"], row["prompt_ms"]) == ((3 + 4 + 5) / 3, 3 * 8, (8 + 9) / 2)
        assert ("long_ms" in row) == ("cache_cpu_share" in row) == (row is quarter)
    assert (quarter["cache_cpu_share"], quarter["long_batch"], quarter["long_ms"]) == (0.5, 64, 3 + 1000 // 64)
    assert "50% of its cache's misses on the CPU (3 threads); 64-token prompt 8.5 ms" in capsys.readouterr().out

    log, expert_bytes = bench.log(), 3 * HIDDEN * WIDTH * 18 // 32
    contexts = {(one[6], one[0], int(one[2]) // expert_bytes, float(one[3])) for one in log if one[1] == "context"}
    cached = {("3", "offloaded", slots, share) for slots, share in ((8 + 1, 0), (8 + 3, 0.5), (8 + 3, 0.75))}
    assert contexts == {("3", "gpu", 0, 0), ("3", "offloaded", 0, 0), *cached}
    sent = [int(token) for line in log[1:6] for token in line[3:]]
    np.testing.assert_array_equal(
        routed(bench.planted)[sent], np.sort(synthesize(LAYERS, EXPERTS, TOP_K, 5, 64, 8).experts)
    )


@pytest.mark.parametrize(("workers", "cores", "best"), [(6, 8, 8), (4, 6, 4)])
def test_llama_cpp_gets_every_core_if_that_is_faster(bench, monkeypatch, workers, cores, best):
    monkeypatch.setattr(replay, "default_threads", lambda gpu: workers)
    monkeypatch.setattr(replay, "usable_cores", lambda: cores)
    (row,) = bench("--resident=0.25", "--parts=")["peers"]
    assert (row["threads"], row["cache_cpu_share"], row["ms_per_token"]) == (best, 0.5, (3 + 4 + 5) / 3)


def test_the_cache_gets_what_llama_cpp_leaves_of_gpu_memory(bench, capsys):
    flags, expert_bytes = ("--parts=", "--quantize=int4", "--max_context=999"), 3 * HIDDEN * WIDTH * 18 // 32
    (row,) = bench(*flags, "--gpu_memory=150000")["peers"]
    assert row["gpu_memory"] == row["gpu_bytes"] == 150_000 and row["cache_cpu_share"] == 0.5
    assert row["resident"] * LAYERS * EXPERTS == pytest.approx(50_000 / expert_bytes - 1 - TOP_K, abs=0.5)
    assert {(line[0], line[4]) for line in bench.log() if line[1] == "context"} == {("offloaded", "999")}

    (row,) = bench(*flags, "--gpu_memory=1MiB")["peers"]
    assert (row["resident"], bench.log()[-1][0]) == (1, "gpu")
    assert "raise --gpu_memory" in bench(*flags, "--gpu_memory=100000", status=1)["failures"][0]


def test_a_crash_loses_only_its_own_setting(bench, monkeypatch):
    monkeypatch.setenv("CRASH", "cache > 200_000 or cpu_share == 0.5 or batch == 64")
    results = bench("--resident=0.25,0.75", status=1)
    (row,) = results["peers"]
    assert (row["resident"], row["cache_cpu_share"], row["long_batch"]) == (0.25, 0.75, 32)
    settings = "resident=0.75", "moe_cache_cpu_share=0.5", "n_ubatch=64"
    for setting, failure in zip(settings, results["failures"], strict=True):
        assert f"{setting} failed" in failure and failure.endswith("status 1: CUDA error")


@pytest.mark.parametrize(
    ("config", "message"), [({"hidden_size": 4}, "would follow the trace"), ({"vocab_size": 9}, "vocab_size is 9")]
)
def test_routing_that_cannot_be_planted_is_not_compared(bench, config, message):
    results = bench("--parts=", status=1, **config)
    assert message in results["failures"][0] and "peers" not in results


@pytest.mark.parametrize(
    ("flag", "config", "message"),
    [
        ("--model=gpt-oss-20b", {}, "gpt-oss-20b is gpt_oss"),
        ("--model=qwen3.5-35b-a3b:UD-Q4_K_M --quantize_dense=int8", {}, "has types of its own"),
        ("--dtype=float32", {}, "not made in float32"),
        ("--parts=", {"model_type": "qwen4_exp", "ple_layer_ids": [2], "eos_token_id": 3}, "that of linear_attention"),
        ("--llama_cpp={folder}/include", {}, "has no libllama.so"),
        ("--quantize=int4", {"moe_intermediate_size": 48}, "ffn_down_exps.weight has 48 columns"),
        ("--parts=", {"linear_key_head_dim": 16}, "the config gives 16 and 8"),
    ],
)
def test_a_replay_that_cannot_be_made_is_refused_at_once(bench, tmp_path, capsys, flag, config, message):
    bench(*flag.format(folder=tmp_path).split(), status=1, **config)
    out, err = capsys.readouterr()
    assert not out and message in err


def test_our_rows_are_compared_at_the_same_share_and_length():
    report = Report(lambda results: None)
    peer = {"peer": "llama.cpp", "ms_per_token": 1, "tokens": 1, "routing_agreement": 1, "prompt_tokens": 64}
    report.add("peers", peer | {"resident": 1, "prompt_ms": 10})
    report.add("peers", peer | {"resident": 0.25, "prompt_ms": 30, "long_tokens": 900, "long_ms": 50})
    ours = {"ms": 10, "experts_off_gpu": 0, "missed_experts": 0, "uploads": 0, "cpu_experts": 0}
    for part, share, tokens in ("prompt", 0.25, 64), ("prompt", 0.25, 128), ("long", 1, 900), ("long", 0.25, 900):
        report.add(part, ours | {"resident": share, "tokens": tokens})
    rows = *report.results["prompt"], *report.results["long"]
    assert [row.get("llama_cpp_speedup") for row in rows] == [3, None, None, 5]
    report.add("peers", peer | {"resident": 0.3, "gpu_memory": 2**30, "gpu_bytes": 2**30, "prompt_ms": 70})
    report.add("prompt", ours | {"resident": 0.2, "tokens": 64})  # In the same memory, the shares differ.
    assert report.results["prompt"][-1]["llama_cpp_speedup"] == 7
