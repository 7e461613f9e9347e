"""What the two experiments share: their flags, their routing, and how they start and save."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from absl import app, flags, logging

from jax_moe_offload import plotting
from jax_moe_offload.cli import output
from jax_moe_offload.native.hardware import describe_hardware, versions
from jax_moe_offload.placement import Trace, synthesize

MEANINGS = {
    "layers": "Layers in the stack.",
    "experts": "Experts in a layer.",
    "top_k": "Experts for each token.",
    "hidden": "The hidden size.",
    "width": "An expert's inner size.",
    "tokens": "Decode tokens in each request. The last three requests are scored.",
}
FLAGS = flags.FLAGS


class Experiment:
    """Defines the flags. Each of `sizes` has a default for a GPU and one for a CPU."""

    def __init__(self, requests: int, plot: str, sizes: Mapping[str, tuple[int, int]]) -> None:
        self._requests, self._sizes = requests, sizes
        for name, (on_gpu, on_cpu) in sizes.items():
            meaning = f"{MEANINGS[name]} By default {on_gpu} on a GPU, else {on_cpu}."
            flags.DEFINE_integer(name, None, meaning, lower_bound=1, module_name="__main__")
        flags.DEFINE_integer("repeats", 3, "Runs of each row. The median is shown.", 1, module_name="__main__")
        for name, meaning in (
            ("trace", "Recorded routing, which sets --layers, --experts, --top_k and --tokens."),
            ("json", "Also write the results to this JSON file."),
            ("plot", f"Draw {plot} in this .png, .svg or .pdf file."),
        ):
            flags.DEFINE_string(name, None, meaning, module_name="__main__")

    def size(self, name: str) -> int:
        on_gpu, on_cpu = self._sizes[name]
        return int(FLAGS[name].value or (on_gpu if jax.default_backend() == "gpu" else on_cpu))

    def title(self, trace: Trace) -> str:
        stack = "{layers} layers, {top_k} of {experts} experts, {hidden} x {width}".format(**self._stack(trace))
        routing = f"routing from {output.printable(Path(FLAGS.trace).name)}" if FLAGS.trace else "synthetic routing"
        return f"{stack}, {routing}, on {jax.devices()[0].device_kind}, median of {FLAGS.repeats} runs"

    def save(self, trace: Trace, results: list[dict[str, Any]], **settings: Any) -> None:
        if FLAGS.json:
            machine = {"hardware": describe_hardware(jax.devices()[0]), "versions": versions()}
            run = {**self._stack(trace), "trace": FLAGS.trace, "repeats": FLAGS.repeats, **settings, **machine}
            output.write_json(FLAGS.json, {**run, "results": results})

    def start(self, run: Callable[[Trace], None]) -> None:
        """Parses the flags and calls `run`. A user's mistake ends in one line."""

        def main(_: list[str]) -> None:
            logging.set_verbosity(logging.WARNING)
            try:
                if FLAGS.json:
                    output.output_path("json", FLAGS.json)
                if FLAGS.plot:
                    plotting.check_plot(output.output_path("plot", FLAGS.plot))
                run(self._trace())
            except (ValueError, OSError) as error:
                raise SystemExit(str(error)) from None

        app.run(main)

    def _trace(self) -> Trace:
        if FLAGS.trace:
            return Trace.load(FLAGS.trace)
        layers, experts, top_k, tokens = map(self.size, ("layers", "experts", "top_k", "tokens"))
        return synthesize(layers, experts, top_k, requests=self._requests, decode=tokens)

    def _stack(self, trace: Trace) -> dict[str, int]:
        routing = {"layers": trace.layers, "top_k": trace.top_k, "experts": trace.num_experts}
        return routing | {name: self.size(name) for name in ("hidden", "width")}
