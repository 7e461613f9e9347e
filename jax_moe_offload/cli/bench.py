"""Time a model's decode loop at each share resident, beside the floors of this machine."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags as absl_flags
from absl.flags import FlagValues

from jax_moe_offload import plotting
from jax_moe_offload.bench.divergence import KL_WINDOW, SavedLogits, measure_divergence, scored_logits, shared_windows
from jax_moe_offload.bench.experts_only import run_stacks
from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.bench.llama_cpp.driver import find_build
from jax_moe_offload.bench.llama_cpp.llama_bench import check_comparable, find_llama_bench, has_gguf
from jax_moe_offload.bench.llama_cpp.replay import model_file
from jax_moe_offload.bench.peers import PEERS, TORCH_PEERS, run_peers
from jax_moe_offload.bench.perplexity import WINDOW, measure_perplexity
from jax_moe_offload.bench.plain_jax import can_gather
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.settings import CONTEXT, DEFAULT_PARTS, PARTS, Settings
from jax_moe_offload.bench.sweep import Sweep
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.gguf import GgufTensors
from jax_moe_offload.cli import options, output
from jax_moe_offload.engine.layout import MOST_SEQUENCES
from jax_moe_offload.generation import load
from jax_moe_offload.loading.plan import NoRoomError
from jax_moe_offload.models import Progress, checkpoint_decoder
from jax_moe_offload.native import card
from jax_moe_offload.native.hardware import Bandwidths, describe_machine
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.sizes import parse_tokens
from jax_moe_offload.stand_ins import NAMES, find_stand_in


def define_flags(flags: FlagValues) -> None:
    string, listing, integer = absl_flags.DEFINE_string, absl_flags.DEFINE_list, absl_flags.DEFINE_integer
    models = f"A Hub id, a folder or a GGUF; or, with random weights, a config.json or {', '.join(NAMES)}."
    string("model", NAMES[0], models, flag_values=flags)
    string("trace", None, "Routing to replay. By default a checkpoint's own, or synthetic.", flag_values=flags)
    listing("resident", None, "Shares to run. By default 1,0.9023,0.5,0.25,0, or 0 without a GPU.", flag_values=flags)
    string("gpu_memory", None, "GPU memory for everything. Without --resident, it sets the share.", flag_values=flags)
    context = f"The tokens that the cache may hold, such as 32k. By default {CONTEXT}, or the longest request's."
    string("max_context", None, context, flag_values=flags)
    listing(
        "parts",
        ",".join(DEFAULT_PARTS),
        f"Rows to measure, of {', '.join(PARTS)}. With none, only the peers run.",
        flag_values=flags,
    )
    listing("peers", "", f"What to compare with: all, or some of {', '.join(PEERS)}.", flag_values=flags)
    string("llama_cpp", None, "For --peers=llama.cpp: its build folder.", flag_values=flags)
    integer("requests", 5, "Requests at each share. The last three are scored.", lower_bound=1, flag_values=flags)
    integer("tokens", 256, "The most decode tokens of a request.", lower_bound=1, flag_values=flags)
    listing("prompt_resident", "0.25", "The shares at which prompts run on a GPU.", flag_values=flags)
    integer("prompt_tokens", None, "The prompt row: 2048, or 128 without a GPU.", lower_bound=1, flag_values=flags)
    integer(
        "long_tokens",
        None,
        "The long, depth, prefix and agent rows: 32768, or 2048 without a GPU.",
        lower_bound=1,
        flag_values=flags,
    )
    listing("sequences", "8", "How many requests run at once in each batch row.", flag_values=flags)
    absl_flags.DEFINE_bool(
        "experts_only", False, "Time only the expert blocks, with random weights.", flag_values=flags
    )
    string("perplexity", None, "Instead of timing, score the checkpoint on this text file.", flag_values=flags)
    string("reference", None, "With --perplexity: also the KL divergence from this model.", flag_values=flags)
    string("plot", None, "Draw tokens/s against the share resident in this .png, .svg or .pdf.", flag_values=flags)
    absl_flags.DEFINE_enum(
        "device_profile",
        None,
        card.PROFILES,
        "Launch kernels as on this card, not as on the real one.",
        flag_values=flags,
    )
    options.define_json_flag(flags)
    options.define_precision_flags(flags)
    options.define_pool_flags(flags)
    flags["host"].help = "Where experts live off the GPU: all, offloaded or disk. Timings default to all."


def run(flags: FlagValues) -> None:
    options.claim_gpu_memory()
    if flags.device_profile:
        if jax.default_backend() != "gpu":
            raise ValueError(f"--device_profile={flags.device_profile} has no effect without a GPU; leave it out")
        os.environ[card.PROFILE_VARIABLE] = flags.device_profile  # which processes that it starts also see
    settings = _settings(flags)
    peers = _peers(flags)
    if flags.experts_only and flags.peers not in ([], ["numpy"], ["all"]):
        raise ValueError(f"--peers={','.join(peers)} needs a whole model; with --experts_only, give --peers=numpy")
    llama_cpp = _llama_cpp(flags, peers, settings)
    if flags.reference and not flags.perplexity:
        raise ValueError(f"--reference={flags.reference} needs a text to compare on; add --perplexity=FILE")
    if flags.max_context and (flags.perplexity or flags.experts_only):
        raise ValueError("--max_context has no effect with --perplexity or --experts_only; leave it out")
    json_path = flags.json and output.output_path("json", flags.json)
    if flags.plot:
        plotting.check_plot(output.output_path("plot", flags.plot))
    skipped = _skipped_peers(flags, peers, settings)
    title = _title(settings, flags.experts_only)

    report = Report(lambda results: output.write_json(json_path, results) if json_path else None)
    report.note(title, title=title, settings=vars(settings))
    if flags.perplexity:
        _score(flags.perplexity, flags.reference, settings, report)
    elif flags.experts_only:
        run_stacks(settings, "numpy" in peers, _measure_machine(settings, report), report)
    else:
        if skipped:
            report.note(f"skipping {' and '.join(skipped)}, which cannot run this model", skipped_peers=skipped)
        run_peers(tuple(name for name in peers if name not in skipped), settings, report, llama_cpp)
        if settings.parts:
            Sweep(settings, output.ProgressLines()).run(_measure_machine(settings, report), report)
    if flags.plot:
        _plot(flags.plot, title, report.results)
    if failures := report.results.get("failures"):
        raise RuntimeError(f"{len(failures)} of the parts did not finish; first, {failures[0]}")


def _settings(flags: FlagValues) -> Settings:
    return Settings(
        model=flags.model,
        trace=flags.trace,
        resident=None if flags.resident is None else tuple(options.shares(flags, "resident")),
        prompt_resident=tuple(options.shares(flags, "prompt_resident")),
        prompt_tokens=flags.prompt_tokens,
        long_tokens=flags.long_tokens,
        sequences=tuple(
            options.numbers(flags, "sequences", int, MOST_SEQUENCES, f"counts from 1 to {MOST_SEQUENCES}", 1)
        ),
        parts=_names(flags, "parts", PARTS),
        requests=flags.requests,
        tokens=flags.tokens,
        gpu_memory=flags.gpu_memory,
        dtype=flags.dtype,
        quantize=flags.quantize,
        quantize_dense=flags.quantize_dense,
        max_context=flags.max_context and parse_tokens("max_context", flags.max_context),
        kv_dtype=flags.kv_dtype,
        # A timing must not depend on what RAM happens to be free, and one load serves many shares only with "all".
        pool_options=({} if flags.perplexity else {"host": "all"}) | options.pool_options(flags),
    )


def _peers(flags: FlagValues) -> tuple[str, ...]:
    if flags.peers == ["all"]:
        return tuple(name for name in PEERS if name != LLAMA_CPP or flags.llama_cpp)
    return _names(flags, "peers", PEERS)


def _skipped_peers(flags: FlagValues, peers: Sequence[str], settings: Settings) -> list[str]:
    """The peers that cannot run this model. `--peers=all` skips them, and to name one is an error."""
    if not peers:
        return []
    checkpoint, skipped = settings.open_checkpoint(), []
    torch_peers = [name for name in peers if name in TORCH_PEERS]
    if torch_peers and isinstance(checkpoint.tensors, GgufTensors):
        if flags.peers != ["all"]:
            raise ValueError(
                f"--peers={','.join(torch_peers)} cannot run a GGUF, and --model={settings.model} is one;"
                f" give the safetensors checkpoint, or compare with --peers={LLAMA_CPP}"
            )
        skipped += torch_peers
    if "jax" in peers and not can_gather(checkpoint_decoder(checkpoint)):
        if flags.peers != ["all"]:
            raise ValueError(f"--peers=jax cannot run this family's experts; leave it out for --model={settings.model}")
        skipped.append("jax")
    return skipped


def _llama_cpp(flags: FlagValues, peers: Sequence[str], settings: Settings) -> Path | None:
    if LLAMA_CPP not in peers:
        if flags.llama_cpp:
            raise ValueError(f"--llama_cpp={flags.llama_cpp} would not be used; add {LLAMA_CPP} to --peers")
        return None
    if not flags.llama_cpp:
        raise ValueError(f"--peers={LLAMA_CPP} needs --llama_cpp; give its build folder")
    if not has_gguf(settings):
        model_file(settings)  # Refuses a wrong model before anything runs.
        return find_build(flags.llama_cpp).libraries
    check_comparable(settings)
    return find_llama_bench(flags.llama_cpp)


def _measure_machine(settings: Settings, report: Report) -> Bandwidths:
    resolved = ExpertPool(**settings.pool_options).options
    line, values, bandwidths = describe_machine(resolved.device, resolved.threads)
    report.note(line, **values)
    return bandwidths


def _score(path: str, reference: str | None, settings: Settings, report: Report) -> None:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"--perplexity={path} cannot be read ({error}); give a UTF-8 text file") from error
    progress, checkpoint = output.ProgressLines(), settings.open_checkpoint()
    pool_options: dict[str, Any] = settings.pool_options | {"resident": max(settings.resident or [], default=None)}
    with contextlib.ExitStack() as stack:
        if reference:
            original, expected = Checkpoint.open(reference), stack.enter_context(SavedLogits())
            windows = shared_windows(checkpoint, original, text)
            expected.extend(_reference_logits(original, windows, settings, progress))
            gc.collect()  # The reference's memory goes back to JAX before the model is planned.
        llm = load(
            checkpoint,
            settings.gpu_memory,
            settings.dtype,
            WINDOW + 1,
            settings.quantize,
            quantize_dense=settings.quantize_dense,
            kv_dtype=settings.kv_dtype,
            progress=progress,
            **pool_options,
        )
        stack.enter_context(llm)
        row = measure_perplexity(llm, text, progress)
        if reference:
            row |= {"reference": reference} | measure_divergence(expected, scored_logits(llm, windows, progress))
        report.add("perplexity", row)


def _reference_logits(
    reference: Checkpoint, windows: np.ndarray, settings: Settings, progress: Progress
) -> Iterator[np.ndarray]:
    """The reference is the larger model, so the flags that pack or place the other's weights do not apply to it."""
    threads = settings.pool_options.get("threads")
    try:
        llm = load(reference, settings.gpu_memory, settings.dtype, KL_WINDOW, progress=progress, threads=threads)
    except NoRoomError as error:  # It would be taken for the other model's, and flags for that one be suggested.
        raise ValueError(f"the reference does not fit: {error}") from error
    with llm:
        yield from scored_logits(llm, windows, progress)


def _names(flags: FlagValues, flag: str, known: Sequence[str]) -> tuple[str, ...]:
    if unknown := [name for name in getattr(flags, flag) if name not in known]:
        raise ValueError(f"--{flag} has {unknown[0]!r}; choose from {', '.join(known)}")
    return tuple(dict.fromkeys(getattr(flags, flag)))


def _title(settings: Settings, experts_only: bool) -> str:
    """The report's title, which says whether the weights and the routing are real or synthetic."""
    work = settings.workload(text=not experts_only)  # Refuses a wrong model or trace before anything runs.
    weights = "random" if experts_only or find_stand_in(settings.model) is not None else "its own"
    synthetic = "flat synthetic" if work.flat else "synthetic"
    if settings.trace:
        routing = f"routing from {Path(settings.trace).name} ({synthetic} in the prompt rows)"
    else:
        routing = f"{synthetic} routing" if work.trace else "its own routing"
    packed = {"experts": settings.quantize, "dense weights": settings.quantize_dense, "KV cache": settings.kv_dtype}
    packing = "".join(f", {format} {part}" for part, format in packed.items() if format)
    return output.printable(f"{os.path.basename(settings.model.rstrip('/'))}: {weights} weights{packing}, {routing}")


def _plot(path: str, title: str, results: dict[str, Any]) -> None:
    lines: dict[str, tuple[list[float], list[float]]] = {}
    for row in (*results.get("decode", []), *results.get("peers", []), *results.get("stack", [])):
        x, y = lines.setdefault(row.get("peer") or row.get("misses") or "jax-moe-offload", ([], []))
        x.append(100 * row["resident"])
        y.append(1e3 / row["ms_per_token"])
    if not lines:
        raise ValueError("--plot has nothing to draw; add decode to --parts")
    device = results.get("hardware", {}).get("device", "")
    plotting.plot_lines(
        path, {device: lines}, title=title.partition(" (")[0], x_label="Experts resident (%)", y_label="Tokens/s"
    )
