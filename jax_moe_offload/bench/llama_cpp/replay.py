"""Times llama.cpp on a model with random weights, with the requests and the routing that this library is timed on."""

import contextlib
import dataclasses
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.bench.llama_cpp.driver import DriverProcess, Tokens, find_build
from jax_moe_offload.bench.llama_cpp.model_file import ModelFile
from jax_moe_offload.bench.llama_cpp.planting import Planted, plant_in_subprocess
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import (
    CPU_LONG_PROMPT,
    GPU_LONG_PROMPT,
    GPU_SHARES,
    TIMED_PROMPTS,
    Settings,
    bare_config,
)
from jax_moe_offload.bench.stack import SCORED_REQUESTS
from jax_moe_offload.bench.weights import GGUF_TAG
from jax_moe_offload.bench.workload import SHORT_PROMPT, Workload
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.models import checkpoint_decoder
from jax_moe_offload.native.machine import default_threads

_FAMILY = "qwen3_5_moe"
_LEAST_AGREEMENT = 0.98
_CPU_SHARES = 0.0, 0.5, 0.75  # At 1, a full cache would never take another expert.
_TRIAL_STEPS = 96
_BATCH = 2048
_LONG_BATCHES = 4096, 16384  # Each batch uploads the experts again, so a larger one is faster if it fits.
_CACHE_PADDING = 1024  # llama.cpp aligns each of the cache's three tensors.

T = TypeVar("T")


class _Requests(NamedTuple):
    decode: list[Tokens]
    short: list[Tokens]  # The first prompt of each length warms up.
    long: list[Tokens]


def model_file(settings: Settings) -> ModelFile:
    """Refuses a run in which the two engines would do different work."""
    if bare_config(settings.model) is None:
        raise ValueError(
            f"--model={settings.model} is not a GGUF file, and has weights of its own;"
            f" for {LLAMA_CPP}, give the path of a GGUF, or a config.json for random weights"
        )
    if settings.model.lower().endswith(GGUF_TAG):
        raise ValueError(f"{LLAMA_CPP} is not given the types of {GGUF_TAG.upper()}; use --quantize instead")
    checkpoint = settings.open_checkpoint()
    if (family := checkpoint.config.text("model_type")) not in (_FAMILY, f"{_FAMILY}_text"):
        raise ValueError(
            f"{LLAMA_CPP} gets random weights only for {_FAMILY}, and --model={settings.model} is {family}"
        )
    if (dtype := settings.dtype or checkpoint.config.text("dtype")) != "bfloat16":
        raise ValueError(f"{LLAMA_CPP}'s random weights are not made in {dtype}; give --dtype=bfloat16")
    if settings.gpu_memory and not settings.resident:
        raise ValueError(f"{LLAMA_CPP} cannot take its share from --gpu_memory={settings.gpu_memory}; add --resident")
    return ModelFile(checkpoint_decoder(checkpoint), settings.quantize, settings.quantize_dense)


def replay_llama_cpp(settings: Settings, build: str | Path, report: Report | None = None) -> list[Row]:
    """Returns a row for each share. The rows are also printed and added to `report`, as is any setting that fails.

    Call it before JAX's backend starts in this process, since that takes the GPU's memory.
    """
    report = report or Report(lambda results: None)
    file, found, work = model_file(settings), find_build(build), settings.workload()
    requests, planted = _plant(settings, work)
    threads = settings.pool_options.get("threads") or default_threads(planted.gpu)
    layers, experts, top_k = work.routing_shape
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        program, path = Path(folder, "driver"), Path(folder, "model.gguf")
        found.compile_driver(program)
        file.write(path, planted)
        for share in _shares(settings, planted.gpu):
            placement = "cpu" if not planted.gpu else "gpu" if share == 1 else "offloaded"
            slots = round(share * layers * experts) if placement == "offloaded" else 0
            name = f"the peer {LLAMA_CPP} at resident={share}"
            # A process for each share, so that a crash in llama.cpp loses only that row.
            driver = DriverProcess([str(program), str(found.libraries), str(path), str(threads), placement])
            with report.attempt(name), contextlib.closing(driver):
                meter = _Meter(driver, requests, slots, top_k, file.expert_bytes, report, name)
                row = {"peer": LLAMA_CPP, "resident": share} | meter.decode_and_prompt()
                if requests.long and (share in settings.prompt_resident or not planted.gpu):
                    row |= meter.long_prompt()
                rows.append(row | {"threads": threads, "routing_agreement": planted.agreement})
                report.add("peers", rows[-1])
    return rows


def _shares(settings: Settings, gpu: bool) -> list[float]:
    shares = set(settings.resident or (GPU_SHARES if gpu else [0.0]))
    if gpu and ("long" in settings.parts or "prompt" in settings.parts):
        shares |= {share for share in settings.prompt_resident if "long" in settings.parts or share < max(shares)}
    return sorted(shares, reverse=True)


def _plant(settings: Settings, work: Workload) -> tuple[_Requests, Planted]:
    """Each distinct row of choices becomes a token of the vocabulary."""
    long = work.prompts(settings.long_tokens or GPU_LONG_PROMPT, 2) if "long" in settings.parts else []
    ids: dict[bytes, int] = {}

    def tokens(request: Request) -> Tokens:
        assert request.choices is not None
        rows = request.choices[: len(request.prompt) + request.max_new_tokens - 1].astype(np.int32)
        return Tokens(np.array([ids.setdefault(row.tobytes(), len(ids)) for row in rows]), len(request.prompt))

    groups = work.decode(), work.prompts(SHORT_PROMPT, 1 + TIMED_PROMPTS), long
    requests = _Requests(*([tokens(request) for request in group] for group in groups))
    if len(ids) > work.decoder.vocabulary:
        raise ValueError(
            f"the requests route in {len(ids)} ways, each of which needs a token, but vocab_size is"
            f" {work.decoder.vocabulary}; raise it, or lower --requests or --tokens"
        )
    layers, experts, top_k = work.routing_shape
    choices = np.frombuffer(b"".join(ids), np.int32).reshape(-1, layers, top_k)
    planted = plant_in_subprocess(choices, experts, work.decoder.hidden)
    if not planted.agreement >= _LEAST_AGREEMENT:
        raise ValueError(
            f"only {planted.agreement:.1%} of {LLAMA_CPP}'s choices would follow the trace, and a comparison needs"
            f" {_LEAST_AGREEMENT:.0%}; hidden_size={work.decoder.hidden} is too small to steer {layers} layers of"
            f" {experts} experts"
        )
    if not (planted.gpu or settings.long_tokens):
        requests = requests._replace(long=[Tokens(one.ids[:CPU_LONG_PROMPT], CPU_LONG_PROMPT) for one in requests.long])
    return requests, planted


@dataclasses.dataclass(frozen=True)
class _Meter:
    """Measures llama.cpp at one share, by the rules of `rows.Meter`."""

    driver: DriverProcess
    requests: _Requests
    slots: int  # of the MoE cache
    top_k: int
    expert_bytes: int
    report: Report
    name: str

    def decode_and_prompt(self) -> Row:
        """The prompts follow decode, which alone fills llama.cpp's cache."""
        trials = {}
        if self.slots:
            trials = {_CPU_SHARES[0]: self._trial(_CPU_SHARES[0])}  # If this fails, the others would too.
            trials |= self._try_each("moe_cache_cpu_share", _CPU_SHARES[1:], self._trial)
        cpu_share = min(trials, key=trials.__getitem__, default=0.0)
        self._new_context(cpu_share, _BATCH, self.requests.short)
        runs = [(self.driver.time(request).decode_ms, request.steps) for request in self.requests.decode]
        milliseconds, steps = map(sum, zip(*(runs[1:][-SCORED_REQUESTS:] or runs), strict=True))
        prompts = [self.driver.time(request).prompt_ms for request in self.requests.short]
        row: Row = {
            "ms_per_token": milliseconds / steps,
            "tokens": steps,
            "prompt_tokens": SHORT_PROMPT,
            "prompt_ms": statistics.median(prompts[1:]),
        }
        if trials:
            row |= {"cache_slots": self.slots, "cache_cpu_share": cpu_share, "trial_ms_by_cpu_share": trials}
        return row

    def long_prompt(self) -> Row:
        length = self.requests.long[0].prompt
        times = self._try_each("n_ubatch", sorted({min(batch, length) for batch in _LONG_BATCHES}), self._long_ms)
        if not times:
            return {}
        batch = min(times, key=times.__getitem__)
        return {"long_tokens": length, "long_ms": times[batch], "long_batch": batch}

    def _trial(self, cpu_share: float) -> float:
        """The CPU takes misses only once the cache is full, so a whole request runs before the one that is timed."""
        self._new_context(cpu_share, _BATCH)
        self.driver.time(self.requests.decode[0])
        ids, prompt = self.requests.decode[:2][-1]
        timed = Tokens(ids[: prompt + _TRIAL_STEPS], prompt)
        return self.driver.time(timed).decode_ms / timed.steps

    def _long_ms(self, batch: int) -> float:
        warm_up, timed = self.requests.long
        self._new_context(0.0, batch, self.requests.long)
        if self.slots:
            self.driver.time(self.requests.decode[0])  # A prompt copies experts from the cache, but adds none to it.
        self.driver.time(Tokens(warm_up.ids[:batch], batch))
        return self.driver.time(timed).prompt_ms

    def _new_context(self, cpu_share: float, batch: int, prompts: Sequence[Tokens] = ()) -> None:
        # llama.cpp takes spare slots out of the cache's size: one, and `top_k` more if the CPU takes misses.
        spare = 1 + (self.top_k if cpu_share else 0)
        cache_bytes = (self.slots + spare) * self.expert_bytes + _CACHE_PADDING if self.slots else 0
        positions = max(len(request.ids) for request in (*self.requests.decode, *prompts))
        self.driver.new_context(cache_bytes, cpu_share, positions, batch)

    def _try_each(self, option: str, values: Sequence[T], time: Callable[[T], float]) -> dict[T, float]:
        """The times of the values that llama.cpp survives."""
        times = {}
        for value in values:
            with self.report.attempt(f"{self.name} with {option}={value}"):
                times[value] = time(value)
        return times
