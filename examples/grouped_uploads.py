"""Uploads missed experts one tensor at a time, and with each expert's three grouped in one pinned record.

    python examples/grouped_uploads.py --json=uploads.json --plot=uploads.png

Most choices miss, at each of two cache sizes. Tensor by tensor, the host makes three copies for an expert and waits for
each. The kernels read a whole record in place, and the host waits for nothing. The outputs have one hash.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from experiment import Experiment
from repeats import Rewindable, median_run

import jax_moe_offload as jmo
from jax_moe_offload import plotting
from jax_moe_offload.bench.weights import random_layers
from jax_moe_offload.cli import output
from jax_moe_offload.placement import Trace
from jax_moe_offload.pool import ExpertShape

# On a GPU the stack is 1.9 GiB.
EXPERIMENT = Experiment(
    requests=4,
    plot="throughput against the cache size",
    sizes=dict(layers=(5, 2), experts=(64, 32), top_k=(8, 4), hidden=(2048, 256), width=(512, 128), tokens=(64, 32)),
)
flags.DEFINE_multi_float("resident", [0.1, 0.25], "A cache size, as a share of the experts. Repeat it for more.", 0, 1)
flags.DEFINE_string("host_memory", None, "RAM that caches the file. By default all of it, so the disk is not timed.")
FLAGS = flags.FLAGS

Layers = list[list[np.ndarray]]


def write_checkpoint(path: Path, shape: ExpertShape, layers: int) -> Layers:
    """Returns each layer's gate, up and down as views of the file."""
    with path.open("wb") as file:
        for layer in random_layers(shape, layers):
            file.writelines(matrix.view(np.uint8) for part in layer for matrix in part)
    stored = np.memmap(path, shape.dtype, "r", shape=(layers, 3, shape.experts, shape.width, shape.hidden))
    return [[gate, up, down.reshape(shape.experts, shape.hidden, shape.width)] for gate, up, down in stored]


def measure(layers: Layers, trace: Trace, **options: Any) -> dict[str, Any]:
    # With a static placement, every method misses the same experts.
    with jmo.ExpertPool(misses="upload", policy=Rewindable("static"), **options) as pool:
        for layer in layers:
            pool.add_layer(*layer, layout="out_in")
        run, times = median_run(pool, trace, FLAGS.repeats)
    speeds = {"tokens_per_second": run.tokens / run.seconds, "bytes_per_second": run.stats.bytes_uploaded / run.seconds}
    return {
        "tokens": run.tokens,
        **speeds,
        "hit_rate": run.stats.hit_rate,
        **run.stats.counters(),
        "sha256": run.sha256,
        "runs_ms": times,
    }


def compare(shape: ExpertShape, trace: Trace) -> list[dict[str, Any]]:
    cache = FLAGS.host_memory or 2 * trace.layers * shape.experts * shape.record_bytes
    methods: dict[str, dict[str, Any]] = {
        "per tensor": {"host": "disk", "host_memory": cache, "grouped_uploads": False},
        "grouped": {"host": "disk", "host_memory": cache, "grouped_uploads": True},
    }
    results = []
    with tempfile.TemporaryDirectory() as folder, output.progress_bars() as progress:
        layers = write_checkpoint(Path(folder, "experts"), shape, trace.layers)
        for share in FLAGS.resident:
            for method, options in methods.items():
                results.append(
                    {"method": method, "resident": share, **measure(layers, trace, resident=share, **options)}
                )
                progress("Replaying", len(results), len(FLAGS.resident) * len(methods))
    return results


def print_results(results: list[dict[str, Any]]) -> None:
    columns = {
        "method": "{method}",
        "resident": "{resident:.0%}",
        "hit rate": "{hit_rate:.1%}",
        "uploads": "{uploads:,}",
        "copies": "{copies:,}",
        "waits": "{waits:,}",
        "waiting": "{bus_wait_seconds:.3f} s",
        "tokens/s": "{tokens_per_second:,.1f}",
        "GB/s": "{rate:.1f}",
        "SHA-256": "{sha256:.16}",
    }
    rows = [[text.format(**row, rate=row["bytes_per_second"] / 1e9) for text in columns.values()] for row in results]
    output.print_table(list(columns), rows)


def plot_results(results: list[dict[str, Any]], title: str) -> None:
    lines: dict[str, tuple[list[float], list[float]]] = {}
    for result in results:
        x, y = lines.setdefault(result["method"], ([], []))
        x.append(100 * result["resident"])
        y.append(result["tokens_per_second"])
    plotting.plot_lines(
        FLAGS.plot, {"": lines}, title=title, x_label="Experts resident (%)", y_label="Tokens per second"
    )


def run(trace: Trace) -> None:
    shape = ExpertShape(trace.num_experts, EXPERIMENT.size("hidden"), EXPERIMENT.size("width"), "bfloat16")
    results, title = compare(shape, trace), EXPERIMENT.title(trace)
    print(f"{title}; bfloat16\n")
    print_results(results)
    EXPERIMENT.save(trace, results)
    if FLAGS.plot:
        plot_results(results, title)
    if len({result["sha256"] for result in results}) > 1:
        raise SystemExit("The hashes differ, which is a bug in jax_moe_offload.")


if __name__ == "__main__":
    EXPERIMENT.start(run)
