"""Replay routing traces through the policies, and count their misses beside Belady's optimum."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload import plotting
from jax_moe_offload.cli import options, output
from jax_moe_offload.placement import POLICIES, Profile, Trace, make_policy, simulate, simulate_belady, synthesize
from jax_moe_offload.placement.simulator import PREFILL_SPAN

_BELADY = "belady"
_TITLE = "{trace}: {layers} layers, {top_k} of {experts} experts, {decode_tokens} decode tokens"
_SYNTHETIC_SHAPE = (40, 256, 8)  # The layers, experts and top-k of Qwen3.5-35B-A3B.


class _Result(NamedTuple):
    policy: str
    resident: float
    slots: int
    lag: int
    misses_per_token: float
    swaps_per_token: float
    hit_rate: float


def define_flags(flags: FlagValues) -> None:
    string, listing, integer = absl_flags.DEFINE_string, absl_flags.DEFINE_list, absl_flags.DEFINE_integer
    traces = "Files from generate --record_trace, each replayed on its own. By default, synthetic routing."
    absl_flags.DEFINE_multi_string("trace", None, traces, flag_values=flags)
    listing("policy", ",".join(POLICIES), "The policies to compare. Name your own as module:Class.", flag_values=flags)
    listing("resident", "0.1,0.25,0.5,0.75", "Shares of the experts that have a slot, 0 to 1.", flag_values=flags)
    listing("lag", "0,2", "How many tokens late a swap lands; 2 is a loop that runs ahead.", flag_values=flags)
    integer("limit", None, "The most swaps started after a step. By default, any.", lower_bound=0, flag_values=flags)
    integer("span", PREFILL_SPAN, "The most tokens of a prompt in one step.", lower_bound=1, flag_values=flags)
    string("profile", None, "A saved profile to start the placement from.", flag_values=flags)
    string("plot", None, "Draw misses against the budget in this .png, .svg or .pdf file.", flag_values=flags)
    options.define_json_flag(flags)


def run(flags: FlagValues) -> None:
    policies = [name for name in dict.fromkeys(flags.policy) if name != _BELADY]
    options.find_policies_here(*policies)
    for name in policies:
        make_policy(name)
    shares = options.shares(flags, "resident")
    lags = options.numbers(flags, "lag", int, np.inf, "whole numbers of tokens, such as 0,2")
    if flags.json:
        output.output_path("json", flags.json)
    if flags.plot:
        plotting.check_plot(output.output_path("plot", flags.plot))
    traces = _load_traces(flags.trace) if flags.trace else {"synthetic routing": synthesize(*_SYNTHETIC_SHAPE)}
    profiles = {name: _profile_scores(flags.profile, trace) for name, trace in traces.items()}

    results: dict[str, list[_Result]] = {name: [] for name in traces}
    runs = len(traces) * len(shares) * (len(policies) * len(lags) + 1)
    with output.progress_bars() as progress:
        for name, trace in traces.items():
            for result in _replay_all(trace, policies, shares, lags, flags.limit, flags.span, profiles[name]):
                results[name].append(result)
                progress("Simulating", sum(map(len, results.values())), runs)

    shapes = {name: _shape(name, trace) for name, trace in traces.items()}
    titles = {name: _TITLE.format(**shape) for name, shape in shapes.items()}
    for index, name in enumerate(traces):
        _print("\n" * (index > 0) + titles[name], results[name])
    if flags.json:
        described = {"traces": list(shapes.values())} if len(traces) > 1 else next(iter(shapes.values()))
        rows = [{"trace": name, **result._asdict()} for name in traces for result in results[name]]
        settings = dict(limit=flags.limit, span=flags.span, profile=flags.profile)
        output.write_json(flags.json, dict(described, **settings, results=rows))
    if flags.plot:
        _plot(flags.plot, "Simulated misses" if len(traces) > 1 else next(iter(titles.values())), results, lags)


def _load_traces(given: list[str]) -> dict[str, Trace]:
    """The traces by file name, or by path if two have one name. `--trace` may be repeated, or hold a list."""
    lists = ([text] if os.path.exists(os.path.expanduser(text)) else text.split(",") for text in given)
    paths = list(dict.fromkeys(itertools.chain(*lists)))
    names = [Path(path).name for path in paths]
    traces = {}
    for path, name in zip(paths, names if len(set(names)) == len(names) else paths, strict=True):
        trace = traces[output.printable(name)] = Trace.load(path)
        if not trace.decode.any():
            raise ValueError(f"--trace={path} holds only prompts, and decode is what is scored; record an answer too")
    return traces


def _shape(name: str, trace: Trace) -> dict[str, object]:
    routing = dict(layers=trace.layers, experts=trace.num_experts, top_k=trace.top_k)
    return dict(trace=name, **routing, decode_tokens=trace.decode.sum())


def _profile_scores(path: str | None, trace: Trace) -> np.ndarray | None:
    if path is None:
        return None
    profile = Profile.load(path)
    profile.check(trace.layers, trace.num_experts, profile.hidden, profile.width)  # A trace has no matrix sizes.
    return profile.scores


def _replay_all(
    trace: Trace,
    policies: list[str],
    shares: list[float],
    lags: list[int],
    limit: int | None,
    span: int,
    scores: np.ndarray | None,
) -> Iterator[_Result]:
    for share in shares:
        slots = round(share * trace.layers * trace.num_experts)
        for policy, lag in [*itertools.product(policies, lags), (_BELADY, 0)]:
            if policy == _BELADY:
                replay = simulate_belady(trace, slots, scores=scores)
            else:
                replay = simulate(trace, policy, slots, lag=lag, limit=limit, scores=scores, span=span)
            hit_rate = 1 - replay.misses_per_token / (trace.layers * trace.top_k)
            yield _Result(policy, share, slots, lag, replay.misses_per_token, replay.swaps_per_token, hit_rate)


def _print(title: str, results: list[_Result]) -> None:
    print(title, end="\n\n")
    output.print_table(
        ("policy", "resident", "slots", "lag", "misses/token", "swaps/token", "hit rate"),
        (
            (policy, f"{100 * share:g}%", slots, lag, f"{misses:.1f}", f"{swaps:.1f}", f"{hit_rate:.1%}")
            for policy, share, slots, lag, misses, swaps, hit_rate in results
        ),
    )


def _plot(path: str, title: str, results: dict[str, list[_Result]], lags: list[int]) -> None:
    """A row of panels for each trace, and a column for each lag."""
    panels = {}
    for name, lag in itertools.product(results, lags):
        lines: dict[str, tuple[list[float], list[float]]] = {}
        for result in results[name]:
            if result.lag == lag or result.policy == _BELADY:
                x, y = lines.setdefault("Belady (no lag)" if result.policy == _BELADY else result.policy, ([], []))
                x.append(100 * result.resident)
                y.append(result.misses_per_token)
        heading = f"Swaps land {lag} token{'s' * (lag > 1)} late" if lag else "Swaps land at once"
        panels[f"{name}\n{heading}" if len(results) > 1 else heading] = lines
    plotting.plot_lines(
        path, panels, title=title, x_label="Experts resident (%)", y_label="Misses per decode token", rows=len(results)
    )
