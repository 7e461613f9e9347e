"""Replay a routing trace through the policies, and count their misses beside Belady's optimum."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload import plotting
from jax_moe_offload.cli import options, output
from jax_moe_offload.placement import POLICIES, Profile, Trace, make_policy, simulate, simulate_belady, synthesize

_BELADY = "belady"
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
    string("trace", None, "A file from generate --record_trace. By default, synthetic routing.", flag_values=flags)
    listing("policy", ",".join(POLICIES), "The policies to compare.", flag_values=flags)
    listing("resident", "0.1,0.25,0.5,0.75", "Shares of the experts that have a slot, 0 to 1.", flag_values=flags)
    listing("lag", "0,2", "How many tokens late a swap lands; 2 is a loop that runs ahead.", flag_values=flags)
    integer("limit", None, "The most swaps started after a token. By default, any.", lower_bound=0, flag_values=flags)
    string("profile", None, "A saved profile to start the placement from.", flag_values=flags)
    string("plot", None, "Draw misses against the budget in this .png, .svg or .pdf file.", flag_values=flags)
    options.define_json_flag(flags)


def run(flags: FlagValues) -> None:
    policies = [name for name in dict.fromkeys(flags.policy) if name != _BELADY]
    for name in policies:
        make_policy(name)
    shares = options.shares(flags, "resident")
    lags = options.numbers(flags, "lag", int, np.inf, "whole numbers of tokens, such as 0,2")
    if flags.json:
        output.output_path("json", flags.json)
    if flags.plot:
        plotting.check_plot(output.output_path("plot", flags.plot))

    trace = synthesize(*_SYNTHETIC_SHAPE) if flags.trace is None else Trace.load(flags.trace)
    source = "synthetic routing" if flags.trace is None else output.printable(Path(flags.trace).name)
    if not trace.decode.any():
        raise ValueError(
            f"--trace={flags.trace} holds only prompts, and decode is what is scored; record an answer too"
        )
    scores = None if flags.profile is None else _profile_scores(flags.profile, trace)

    results: list[_Result] = []
    with output.progress_bars() as progress:
        for result in _replay_all(trace, policies, shares, lags, flags.limit, scores):
            results.append(result)
            progress("Simulating", len(results), len(shares) * (len(policies) * len(lags) + 1))

    shape = dict(layers=trace.layers, experts=trace.num_experts, top_k=trace.top_k, decode_tokens=trace.decode.sum())
    title = "{}: {layers} layers, {top_k} of {experts} experts, {decode_tokens} decode tokens".format(source, **shape)
    _print(title, results)
    if flags.json:
        settings = dict(trace=source, **shape, limit=flags.limit, profile=flags.profile)
        output.write_json(flags.json, dict(settings, results=[result._asdict() for result in results]))
    if flags.plot:
        _plot(flags.plot, title, results, lags)


def _profile_scores(path: str, trace: Trace) -> np.ndarray:
    profile = Profile.load(path)
    profile.check(trace.layers, trace.num_experts, profile.hidden, profile.width)  # A trace has no matrix sizes.
    return profile.scores


def _replay_all(
    trace: Trace,
    policies: list[str],
    shares: list[float],
    lags: list[int],
    limit: int | None,
    scores: np.ndarray | None,
) -> Iterator[_Result]:
    for share in shares:
        slots = round(share * trace.layers * trace.num_experts)
        for policy, lag in [*itertools.product(policies, lags), (_BELADY, 0)]:
            if policy == _BELADY:
                replay = simulate_belady(trace, slots, scores=scores)
            else:
                replay = simulate(trace, policy, slots, lag=lag, limit=limit, scores=scores)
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


def _plot(path: str, title: str, results: list[_Result], lags: list[int]) -> None:
    panels = {}
    for lag in lags:
        lines: dict[str, tuple[list[float], list[float]]] = {}
        for result in results:
            if result.lag == lag or result.policy == _BELADY:
                x, y = lines.setdefault("Belady (no lag)" if result.policy == _BELADY else result.policy, ([], []))
                x.append(100 * result.resident)
                y.append(result.misses_per_token)
        panels[f"Swaps land {lag} token{'s' * (lag > 1)} late" if lag else "Swaps land at once"] = lines
    plotting.plot_lines(path, panels, title=title, x_label="Experts resident (%)", y_label="Misses per decode token")
