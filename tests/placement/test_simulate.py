"""The simulator and its command."""

import functools
import itertools
import json
import sys

import jax
import numpy as np
import pytest

import jax_moe_offload as jmo
from jax_moe_offload.cli import main
from jax_moe_offload.engine.layout import GPU_SPAN
from jax_moe_offload.placement import (
    POLICIES,
    Profile,
    Trace,
    TraceRecorder,
    initial_placement,
    simulate,
    simulate_belady,
    synthesize,
)
from jax_moe_offload.pool import pace

TRACE = synthesize(3, 16, 4, requests=2, prompt=8, decode=40)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    TRACE.save("trace.npz")
    return lambda *flags: main(["simulate", "--trace=trace.npz", *flags])


@pytest.mark.parametrize("lag", [0, 1, 2])
def test_a_swap_lands_after_its_lag_and_prompts_are_not_scored(lag):
    replay = simulate(Trace(np.ones((5, 1, 1), int), np.zeros(5, int), np.arange(5) > 0, 2), "lru", 1, lag=lag)
    assert replay.misses.tolist() == [1] * (1 + lag) + [0] * (4 - lag)
    assert replay.swaps.tolist() == [1, 0, 0, 0, 0]
    assert (replay.misses_per_token, replay.swaps_per_token) == (lag / 4, 0)


def test_a_path_is_not_taken_for_a_trace():
    with pytest.raises(TypeError, match=r"Trace\.load"):
        simulate("trace.npz", "lru", slots=4)


def test_the_outgoing_expert_serves_until_its_swap_lands():
    trace = Trace(np.reshape([1, 0, 0, 0], (4, 1, 1)), np.zeros(4, int), np.ones(4, bool), 2)
    assert simulate(trace, "lru", 1, lag=2).misses.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("slots", [0, 1, 3, 5, 8])
@pytest.mark.parametrize("seed", range(3))
def test_belady_equals_a_search_of_every_placement(slots, seed):
    trace = synthesize(2, 4, 2, requests=1, prompt=0, decode=12, seed=seed)

    @functools.cache
    def fewest_misses(token, resident):
        if token == trace.tokens:
            return 0
        used = set(trace.usage(token, token + 1).expert.tolist())
        placements = map(frozenset, itertools.combinations(resident | used, slots))
        return len(used - resident) + min(fewest_misses(token + 1, placement) for placement in placements)

    start = frozenset(np.flatnonzero(initial_placement(2, 4, slots)).tolist())
    assert simulate_belady(trace, slots).misses.sum() == fewest_misses(0, start)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("slots", "prompt_calls"), [(5, [1] * 8), (24, [3, 3, 2]), (24, [8])])
def test_a_live_pool_has_the_simulators_counts_and_records_the_same_trace(
    device, monkeypatch, policy, slots, prompt_calls
):
    monkeypatch.setattr(pace, "FEWEST_SWAPS", slots)  # The bus limits nothing, however busy the machine is.
    matrices, ends = np.zeros((3, 16, 8, 8), np.float32), np.cumsum([*prompt_calls, *[1] * 40] * 2)
    recorder, counts = TraceRecorder(3, 16), []
    with jmo.ExpertPool(slots=slots, policy=policy, threads=1) as pool:
        for _ in range(3):
            pool.add_layer(*matrices, layout="out_in")
        pool.observers.append(recorder)

        @jax.jit
        def run(ids):
            y, weights = np.ones((ids.shape[1], 8), np.float32), np.ones(ids.shape[1:], np.float32)
            for layer in range(3):  # Each output feeds the next call, which fixes their order.
                y = jmo.apply_experts(pool, layer, y, ids[layer], weights)
            return y

        for start, stop in itertools.pairwise([0, *ends]):
            if start % 48 == 0:
                recorder.begin_request(8)
            jax.block_until_ready(run(TRACE.experts[start:stop].swapaxes(0, 1)))
            pool.step()
            pool.wait()
            counts.append((pool.stats().misses, pool.stats().swaps))
    replay = simulate(TRACE, policy, slots, span=prompt_calls[0])
    np.testing.assert_array_equal(counts, np.cumsum([replay.misses, replay.swaps], axis=1).T[ends - 1])
    np.testing.assert_equal(vars(recorder.trace()), vars(TRACE))


def test_a_prompt_comes_in_the_engines_spans_and_never_joins_the_next():
    request = np.repeat([0, 1], [GPU_SPAN + 2, 3])
    experts = np.repeat([1, 0, 1], [GPU_SPAN, 2, 3]).reshape(-1, 1, 1)
    replay = simulate(Trace(experts, request, np.zeros_like(request), 2), "lru", 1)
    assert replay.misses.all()
    assert np.flatnonzero(replay.swaps).tolist() == [GPU_SPAN - 1, GPU_SPAN + 1, GPU_SPAN + 4]


def test_the_command_prints_and_writes_the_simulators_counts(command, capsys, tmp_path):
    assert command("--resident=0.5,0.25", "--limit=3", "--json=out.json") == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    runs = [*itertools.product(POLICIES, (0, 2)), ("belady", 0)]
    assert [(row["slots"], row["policy"], row["lag"]) for row in results] == [
        (n, *run) for n in (12, 24) for run in runs
    ]
    for row, line in zip(results, capsys.readouterr().out.splitlines()[4:], strict=True):
        if row["policy"] == "belady":
            replay = simulate_belady(TRACE, row["slots"])
        else:
            replay = simulate(TRACE, row["policy"], row["slots"], lag=row["lag"], limit=3)
        assert (row["misses_per_token"], row["swaps_per_token"]) == (replay.misses_per_token, replay.swaps_per_token)
        assert row["hit_rate"] == pytest.approx(1 - replay.misses_per_token / 12)
        assert line.split()[4:6] == [f"{replay.misses_per_token:.1f}", f"{replay.swaps_per_token:.1f}"]


@pytest.mark.parametrize("flags", [["--trace=a/trace.npz", "--trace=b,c.npz"], ["--trace=a/trace.npz,b.npz"]])
def test_the_command_replays_each_of_several_traces(command, capsys, tmp_path, flags):
    (tmp_path / "a").mkdir()
    traces = {"trace.npz": TRACE, "a/trace.npz": synthesize(2, 8, 2, 1, 8, 9)}
    traces["b,c.npz" if len(flags) > 1 else "b.npz"] = synthesize(4, 8, 3, 1, 8, 9)
    for name, trace in traces.items():
        trace.save(name)
    assert command(*flags, "--policy=lru", "--resident=0.5", "--lag=0", "--span=3", "--json=out.json") == 0
    saved, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert [(row["trace"], row["layers"]) for row in saved["traces"]] == [(n, t.layers) for n, t in traces.items()]
    for row, (name, trace) in zip(saved["results"][::2], traces.items(), strict=True):
        replay = simulate(trace, "lru", trace.layers * trace.num_experts // 2, span=3)
        assert (row["trace"], row["misses_per_token"]) == (name, replay.misses_per_token)
        assert f"{name}: {trace.layers} layers" in printed


def test_the_command_takes_a_policy_from_the_current_folder(command, tmp_path):
    (tmp_path / "own_policy.py").write_text(
        "from jax_moe_offload.placement import Threshold\n"
        "class Slow(Threshold):\n"
        "    def __init__(self):\n"
        "        super().__init__(max_in_flight=1)\n"
    )
    assert command("--policy=own_policy:Slow,threshold", "--resident=0.5", "--lag=0", "--json=out.json") == 0
    own, usual, _ = json.loads((tmp_path / "out.json").read_text())["results"]
    misses = simulate(TRACE, jmo.Threshold(max_in_flight=1), 24).misses_per_token
    assert own["policy"] == "own_policy:Slow" and own["misses_per_token"] == misses != usual["misses_per_token"]


def test_the_legend_covers_no_panel_of_any_trace(command, monkeypatch):
    figure_class, figures = pytest.importorskip("matplotlib.figure").Figure, []
    monkeypatch.setattr(figure_class, "savefig", lambda figure, *_, **__: figures.append(figure))
    TRACE.save("$x_$.npz")
    assert command("--trace=$x_$.npz", "--resident=0.5", "--plot=misses.png") == 0
    (figure,) = figures
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert [axes.get_title().split()[0] for axes in figure.axes] == ["trace.npz"] * 2 + ["$x_$.npz"] * 2
    assert len(legend.texts) == len(POLICIES) + 1
    assert not any(axes.get_legend() or legend.get_window_extent().overlaps(axes.bbox) for axes in figure.axes)


def test_the_command_starts_from_a_profile(command, tmp_path):
    scores = np.bincount(TRACE.usage(0, TRACE.tokens).expert, minlength=48).reshape(3, 16)
    Profile(scores, 16, 8).save("profile.json")
    assert command("--policy=static", "--resident=0.5", "--profile=profile.json", "--json=out.json") == 0
    misses = json.loads((tmp_path / "out.json").read_text())["results"][0]["misses_per_token"]
    assert misses < 0.5 * simulate(TRACE, "static", 24).misses_per_token


def test_the_command_plots(command, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("--plot=misses.png") == command("--plot=misses.svg", "--lag=2") == 0
    assert (tmp_path / "misses.png").read_bytes().startswith(b"\x89PNG")
    drawing = (tmp_path / "misses.svg").read_text()
    assert all(label in drawing for label in (*POLICIES, "Belady", "2 tokens late"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--trace=absent.npz", "cannot read the trace absent.npz"),
        ("--trace=prompts.npz", "holds only prompts"),
        ("--policy=lru,best", "policy='best' is unknown"),
        ("--policy=absent:Mine", "No module named 'absent'"),
        ("--policy=json:Mine", "has no attribute 'Mine'"),
        ("--policy=mine.py::", "give module:Class"),
        ("--policy=jax_moe_offload.placement:Trace", "cannot be called with no arguments"),
        ("--policy=json:JSONDecoder", "lacks the methods reset, observe"),
        ("--resident=50", "--resident=50 is not valid; give shares from 0 to 1"),
        ("--resident=nan", "--resident=nan"),
        ("--lag=0.5", "--lag=0.5 is not valid"),
        ("--profile=other.json", "another model"),
        ("--json=absent/out.json", "folder that exists"),
        ("--plot=misses.txt", ".png"),
        ("--plot=misses.png", "pip install 'jax-moe-offload[plot]'"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(command, capsys, monkeypatch, flag, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    synthesize(3, 16, 4, requests=1, decode=0).save("prompts.npz")
    Profile(np.zeros((2, 16)), 16, 8).save("other.json")
    assert command(flag) == 1
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors
