"""The examples, run as a user runs them but on small sizes."""

import importlib.util
import json
import re
import runpy
import statistics
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import small_model, write_byte_tokenizer
from support.probes import finish, start_python

from jax_moe_offload.bench.stack import Stack, random_pool
from jax_moe_offload.placement import synthesize
from jax_moe_offload.pool import ExpertShape

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = "--hidden=128", "--width=64"


@pytest.fixture
def experiment(device, tmp_path):
    """Runs one, checks that its table has a row for each result and that it plots, and returns the results."""

    def run(name, routing, *flags):
        plot = [f"--plot={tmp_path / 'plot.svg'}"] if importlib.util.find_spec("matplotlib") else []
        table = finish(start_python(device, EXAMPLES / name, *SMALL, *flags, f"--json={tmp_path / 'out.json'}", *plot))
        results = json.loads((tmp_path / "out.json").read_text())["results"]
        assert [line.split()[-1] for line in table.splitlines()[4:]] == [row["sha256"][:16] for row in results]
        title = f"{routing}, on {device.device_kind}, median of 3 runs"
        assert title in table
        # The drawing has each line of its title in a comment.
        assert not plot or title in " ".join(re.findall("<!-- (.*) -->", (tmp_path / "plot.svg").read_text()))
        for row in results:
            shown = row["ms_per_token"] if "ms_per_token" in row else 1e3 / row["tokens_per_second"]
            assert len(set(row["runs_ms"])) == 3 and shown == pytest.approx(statistics.median(row["runs_ms"]))
        return results

    return run


def test_flax_module(device):
    assert "The outputs are equal" in finish(start_python(device, EXAMPLES / "flax_module.py"))


def test_finetune_lora_learns_and_its_adapters_are_restored(device, tmp_path):
    small_model("olmoe", num_hidden_layers=1).save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path)
    command = EXAMPLES / "finetune_lora.py", f"--model={tmp_path}", f"--output={tmp_path}", "--learning_rate=0.02"
    trained, restored = (finish(start_python(device, *command, f"--steps={steps}")) for steps in (150, 0))
    losses = list(map(float, re.findall(r"loss ([\d.]+)", trained)))
    assert len(losses) == 150 and losses[-1] < losses[0] / 2
    before, after = (re.findall("-> (.*)", part) for part in trained.split("After:"))
    assert before != after == re.findall("-> (.*)", restored)[3:]


def test_grpo_raises_the_reward_and_the_sampler_follows_the_trainer(device, tmp_path):
    small_model("olmoe", num_hidden_layers=1).save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path)
    flags = f"--model={tmp_path}", "--learning_rate=0.02", "--steps=30", "--tokens=2", "--group=8"
    output = finish(start_python(device, EXAMPLES / "grpo.py", *flags))
    rewards, gaps = np.array(re.findall(r"reward ([\d.]+), log-probabilities ([\d.]+)", output), float).T
    assert len(rewards) == 30 and rewards[-10:].mean() > rewards[:5].mean() + 0.2 and gaps.max() < 1e-3


def test_grouped_uploads(experiment):
    results = experiment(
        "grouped_uploads.py", "synthetic routing", "--layers=2", "--experts=16", "--top_k=4", "--tokens=8"
    )
    assert len(results) == 4 and len({row["sha256"] for row in results}) == 1
    for single, grouped in (results[:2], results[2:]):
        assert single["waits"] == single["copies"] == 3 * single["uploads"] == 3 * grouped["uploads"] > 0
        assert grouped["waits"] == grouped["bus_wait_seconds"] == 0
    assert results[0]["uploads"] > results[2]["uploads"]


def test_adaptive_swaps_on_a_trace(experiment, tmp_path):
    synthesize(2, 32, 4, prompt=8, decode=64).save(tmp_path / "trace.npz")
    results = experiment(
        "adaptive_swaps.py", "routing from trace.npz", f"--trace={tmp_path / 'trace.npz'}", "--resident=0.5"
    )
    assert [row["dtype"] for row in results] == ["float16"] * 4 + ["bfloat16"] * 4
    assert len({row["sha256"] for row in results}) == 2
    for resident, static, *following in (results[:4], results[4:]):
        assert resident["misses"] == resident["swaps"] == static["swaps"] == 0
        for row in following:
            assert 0 < row["misses"] < static["misses"]
            # An expert that a call has just uploaded needs no second copy.
            assert (
                row["bytes_swapped"] <= row["swaps"] * 3 * 128 * 64 * 2 <= row["bytes_swapped"] + row["bytes_uploaded"]
            )
            assert row["swaps"] > 0
            assert (row["tokens"], len(row["hit_rates"])) == (3 * 64, 5 * 4)


def test_each_repeat_starts_from_the_first_placement_with_nothing_learnt(device, monkeypatch):
    repeats, starts, replay = runpy.run_path(str(EXAMPLES / "repeats.py")), [], Stack.replay

    def watched(stack, trace):
        starts.append((pool.placement(), pool.policy.scores()))
        run = replay(stack, trace)
        assert (pool.placement() != starts[0][0]).any() and pool.policy.scores().any()
        return run

    monkeypatch.setattr(Stack, "replay", watched)
    with random_pool(ExpertShape(32, 64, 64, "float32"), 2, resident=0.5, policy=repeats["Rewindable"]("lru")) as pool:
        repeats["median_run"](pool, synthesize(2, 32, 4, requests=1, prompt=0, decode=32), 2)
    np.testing.assert_equal(*starts)
