"""How long the whole set of programs takes to compile, and whether any request then needs another."""

import contextlib
import tempfile
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.engine.layout import Layout
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.models import Model

_REQUESTS = 200
_LONGEST_GPU_PROMPT, _LONGEST_CPU_PROMPT = 4096, 128


def time_compiling(model: Model, layout: Layout) -> Row:
    """`warm_up` with an empty folder as the disk cache, and then afresh with what that left there."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder, disk_cache(folder):
        for _ in range(2):
            jax.clear_caches()
            started, driver = time.perf_counter(), Driver(model, layout)
            driver.programs.compile(keys := driver.programs.every_key(), lambda *_: None)
            seconds.append(time.perf_counter() - started)
    longest = _LONGEST_GPU_PROMPT if model.pool.binding().gpu else _LONGEST_CPU_PROMPT
    requests = random_requests(_REQUESTS, min(longest, layout.max_context // 2), model.decoder.vocabulary)
    with compilations() as seen, driver.start(requests, in_step=False) as run:
        run.finish()
    times = {"cold_seconds": seconds[0], "cached_seconds": seconds[1]}
    return {"programs": len(keys), **times, "requests": len(requests), "later_compilations": len(seen)}


def random_requests(count: int, longest: int, vocabulary: int) -> list[Request]:
    """Of all lengths and settings. Every other one goes on from the one before."""
    random, requests = np.random.default_rng(0), list[Request]()
    for index in range(count):
        prompt = random.integers(vocabulary, size=round(longest ** random.random()), dtype=np.int32)
        if index % 2:
            prompt = np.concatenate([requests[-1].prompt, prompt])[:longest]
        settings = {
            "temperature": 2 * random.random(),
            "top_k": int(random.integers(1, 100)),
            "top_p": random.random(),
            "min_p": random.random() / 4,
            "presence_penalty": random.random(),
            "frequency_penalty": random.random(),
            "repetition_penalty": 1 + random.random(),
            "logit_bias": {int(random.integers(vocabulary)): 5.0},
            "logprobs": int(random.integers(6)),
        }
        sampling = Sampling(**{name: value for name, value in settings.items() if random.random() < 0.2})  # type: ignore[arg-type]
        requests.append(Request(prompt, int(random.integers(1, min(longest, 24))), sampling))
    return requests


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """Lists each program that any thread compiles, or reads from the disk cache."""
    seen = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            seen.append(str(details.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def disk_cache(folder: str) -> Iterator[None]:
    before = jax.config.values["jax_compilation_cache_dir"]
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(folder)
    try:
        yield
    finally:
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(before)
