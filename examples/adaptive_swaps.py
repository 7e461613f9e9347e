"""Compares a static placement and two that follow the routing with all experts resident, in FP16 and BF16.

    python examples/adaptive_swaps.py --json=swaps.json --plot=swaps.png

Five requests of 256 tokens run through a stack of expert blocks, and the last three are scored. On a GPU the default
stack has the 60 GiB of experts of Qwen3.5-35B-A3B, and needs as much RAM; --layers=4 makes it a tenth of that.
"""

from typing import Any

from absl import flags
from experiment import Experiment
from repeats import Rewindable, median_run

import jax_moe_offload as jmo
from jax_moe_offload import plotting
from jax_moe_offload.bench.stack import HIT_RATE_TOKENS, random_pool
from jax_moe_offload.cli import output
from jax_moe_offload.cli.options import claim_gpu_memory
from jax_moe_offload.placement import Trace
from jax_moe_offload.pool import ExpertShape
from jax_moe_offload.sizes import format_size

EXPERIMENT = Experiment(
    requests=5,
    plot="the hit rate over time",
    sizes=dict(layers=(40, 4), experts=(256, 64), top_k=(8, 4), hidden=(2048, 128), width=(512, 64), tokens=(256, 256)),
)
flags.DEFINE_float("resident", 0.9, "The share of experts that have a slot.", lower_bound=0, upper_bound=1)
flags.DEFINE_float("alpha", 0.9, "How much of its counters the threshold policy keeps at each call.")
flags.DEFINE_float("epsilon", 0.1, "The margin by which one counter must pass another for a swap.")
flags.DEFINE_multi_enum("dtype", ["float16", "bfloat16"], ["float16", "bfloat16", "float32"], "Repeat it for more.")
flags.DEFINE_string("host", "all", "Where experts live off the GPU: all, offloaded or disk.")
FLAGS = flags.FLAGS


def measure(dtype: str, trace: Trace, **options: Any) -> dict[str, Any]:
    shape = ExpertShape(trace.num_experts, EXPERIMENT.size("hidden"), EXPERIMENT.size("width"), dtype)
    with random_pool(shape, trace.layers, host=FLAGS.host, **options) as pool:
        run, times = median_run(pool, trace, FLAGS.repeats)
    summary = {"tokens": run.tokens, "ms_per_token": run.ms_per_token, "hit_rate": run.stats.hit_rate}
    return {**summary, **run.stats.counters(), "sha256": run.sha256, "hit_rates": run.hit_rates, "runs_ms": times}


def compare(trace: Trace) -> list[dict[str, Any]]:
    placements: dict[str, tuple[float, str | jmo.Policy]] = {
        "all resident": (1.0, "static"),
        "static": (FLAGS.resident, "static"),
        "threshold": (FLAGS.resident, jmo.Threshold(FLAGS.alpha, FLAGS.epsilon)),
        "adaptive": (FLAGS.resident, "adaptive"),
    }
    results: list[dict[str, Any]] = []
    with output.progress_bars() as progress:
        for dtype in FLAGS.dtype:
            for name, (share, policy) in placements.items():
                progress("Replaying", len(results), len(FLAGS.dtype) * len(placements))
                measured = measure(dtype, trace, resident=share, policy=Rewindable(policy))
                results.append({"placement": name, "dtype": dtype, "resident": share, **measured})
    return results


def print_results(results: list[dict[str, Any]]) -> None:
    columns = {
        "placement": "{placement}",
        "dtype": "{dtype}",
        "resident": "{resident:.0%}",
        "ms/token": "{ms_per_token:.3f}",
        "hit rate": "{hit_rate:.1%}",
        "misses": "{misses:,}",
        "swaps": "{swaps:,}",
        "swapped": "{swapped}",
        "uploaded": "{uploaded}",
        "SHA-256": "{sha256:.16}",
    }
    rows = []
    for result in results:
        moved = {kind: format_size(result[f"bytes_{kind}"]) for kind in ("swapped", "uploaded")}
        rows.append([text.format(**result, **moved) for text in columns.values()])
    output.print_table(list(columns), rows)


def plot_results(results: list[dict[str, Any]], title: str) -> None:
    panels: dict[str, dict[str, plotting.Line]] = {}
    for result in results:
        rates = [100 * rate for rate in result["hit_rates"]]
        tokens = [HIT_RATE_TOKENS * (index + 1) for index in range(len(rates))]
        panels.setdefault(result["dtype"], {})[result["placement"]] = tokens, rates
    plotting.plot_lines(FLAGS.plot, panels, title=title, x_label="Decode token", y_label="Hit rate (%)", floor=None)


def run(trace: Trace) -> None:
    results, title = compare(trace), EXPERIMENT.title(trace)
    print(f"{title}; totals over {results[0]['tokens']} scored tokens\n")
    print_results(results)
    EXPERIMENT.save(trace, results, host=FLAGS.host, alpha=FLAGS.alpha, epsilon=FLAGS.epsilon)
    if FLAGS.plot:
        plot_results(results, f"{title}, {FLAGS.resident:.0%} resident")
    if len({(result["dtype"], result["sha256"]) for result in results}) > len(set(FLAGS.dtype)):
        raise SystemExit("The hashes of one dtype differ, which is a bug in jax_moe_offload.")


if __name__ == "__main__":
    claim_gpu_memory()  # JAX's own share of 80 GB is under 60 GiB.
    EXPERIMENT.start(run)
