"""Other ways to run the same model. Each has a process of its own, so that its memory is freed before the next."""

import concurrent.futures
import dataclasses
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.bench.llama_cpp.llama_bench import has_gguf, time_llama_cpp
from jax_moe_offload.bench.llama_cpp.replay import replay_llama_cpp
from jax_moe_offload.bench.plain_jax import time_plain_jax
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import SLOW_TOKENS, Settings
from jax_moe_offload.bench.sweep import Sweep, default_shares
from jax_moe_offload.bench.torch_peers import time_transformers
from jax_moe_offload.bench.workload import Workload
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.placement import Profile

_STATIC_TOKENS = 64
_WARM_UP_TOKENS = 4

_Job = tuple[Callable[..., list[Row]], tuple[Any, ...]]  # a function, and its arguments after the settings


def run_peers(names: Sequence[str], settings: Settings, report: Report, llama_cpp: Path | None = None) -> None:
    """Call it before JAX's backend starts in this process, since that takes the GPU's memory.

    `llama_cpp` is its llama-bench if the model is a GGUF, and otherwise its build folder. It goes last, so that its
    timing and ours are as close in time as they can be.
    """
    jobs: dict[str, _Job] = {name: (job, ()) for name, job in _PEERS.items() if name in names}
    if torch_peers := [name for name in TORCH_PEERS if name in names]:
        jobs = {" and ".join(torch_peers): (time_transformers, (torch_peers,)), **jobs}
    if LLAMA_CPP in names and has_gguf(settings):
        jobs[LLAMA_CPP] = time_llama_cpp, (llama_cpp,)
    for name, (job, arguments) in jobs.items():
        with (
            report.attempt(f"the peer {name}"),
            concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            for row in process.submit(job, settings, *arguments).result():
                report.add("peers", row)
    if LLAMA_CPP in names and LLAMA_CPP not in jobs:  # It starts its own processes.
        assert llama_cpp is not None
        with report.attempt(f"the peer {LLAMA_CPP}"):
            replay_llama_cpp(settings, llama_cpp, report)


def _static_layers(settings: Settings) -> list[Row]:
    """The first layers keep all their experts, and the CPU computes the rest. Nothing settles, so a short run does."""
    work = settings.workload()
    mlps = work.decoder.sparse_mlps
    scores = np.linspace(1, 0, len(mlps))[:, None].repeat(mlps[0].experts, axis=1)
    requests = _one_scored(work.decode()[-1], _STATIC_TOKENS)
    return _decode("static whole layers", settings, work, requests, scores, misses="cpu", policy="static")


def _upload_lru(settings: Settings) -> list[Row]:
    """A cache of experts. With no slots it would be no cache, and would take longer than all the rest."""
    work, shares = settings.workload(), tuple(filter(None, settings.resident or default_shares()))
    settings = dataclasses.replace(settings, resident=shares or (0.0,))
    return _decode("upload-only LRU", settings, work, work.decode(), None, misses="upload", policy="lru")


def _numpy_callback(settings: Settings) -> list[Row]:
    """It is so slow that it skips the prompt, and starts with the trace's most used experts resident."""
    work, scores = settings.workload(), None
    request = work.decode()[-1]
    if work.trace is not None and request.choices is not None:
        scores = np.zeros((len(work.decoder.sparse_mlps), work.trace.num_experts))
        np.add.at(scores, (np.array(work.decoder.pool_layers)[:, None], work.trace.experts), 1)
        request = dataclasses.replace(request, choices=request.choices[len(request.prompt) - 1 :])
    request = dataclasses.replace(request, prompt=request.prompt[-1:])
    return _decode("NumPy callback", settings, work, _one_scored(request, SLOW_TOKENS), scores, misses="numpy")


def _one_scored(request: Request, tokens: int) -> list[Request]:
    """A few steps to warm the programs, and the request that is scored."""
    return [
        dataclasses.replace(request, max_new_tokens=min(request.max_new_tokens, steps + 1))
        for steps in (_WARM_UP_TOKENS, tokens)
    ]


def _decode(
    peer: str, settings: Settings, work: Workload, requests: list[Request], scores: np.ndarray | None, **options: Any
) -> list[Row]:
    """This library's decode loop with other options. With every expert resident they would change nothing."""
    shares = tuple(share for share in settings.resident or default_shares() if share < 1)
    if not shares:
        raise ValueError("it differs only where experts lack a slot; add a share below 1 to --resident")
    with tempfile.TemporaryDirectory() as folder:
        if scores is not None:
            mlp, options["profile"] = work.decoder.sparse_mlps[0], Path(folder, "profile.json")
            Profile(scores, mlp.hidden, mlp.width).save(options["profile"])
        changes: dict[str, Any] = {"resident": shares, "parts": (), "pool_options": settings.pool_options | options}
        rows = Sweep(dataclasses.replace(settings, **changes), progress=lambda *_: None).time_decode(requests)
    return [{"peer": peer} | row for row in rows]


TORCH_PEERS = "transformers", "accelerate"
_PEERS: dict[str, Callable[..., list[Row]]] = {
    "jax": time_plain_jax,
    "static": _static_layers,
    "lru": _upload_lru,
    "numpy": _numpy_callback,
}
PEERS = (*TORCH_PEERS, *_PEERS, LLAMA_CPP)
