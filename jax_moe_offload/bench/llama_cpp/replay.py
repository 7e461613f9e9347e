"""Times llama.cpp on a model with random weights, with the requests and the routing that this library is timed on."""

import contextlib
import dataclasses
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP
from jax_moe_offload.bench.llama_cpp.architectures import ARCHITECTURES
from jax_moe_offload.bench.llama_cpp.driver import DriverProcess, Tokens, find_build
from jax_moe_offload.bench.llama_cpp.model_file import ModelFile, quantized_as
from jax_moe_offload.bench.llama_cpp.planting import Planted, plant_in_subprocess
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import (
    CPU_LONG_PROMPT,
    GPU_LONG_PROMPT,
    GPU_SHARES,
    TIMED_PROMPTS,
    Settings,
)
from jax_moe_offload.bench.stack import SCORED_REQUESTS
from jax_moe_offload.bench.workload import SHORT_PROMPT, Workload
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.models import checkpoint_decoder
from jax_moe_offload.native.machine import default_threads, usable_cores
from jax_moe_offload.sizes import format_size, parse_size
from jax_moe_offload.stand_ins import find_stand_in

_LEAST_AGREEMENT = 0.98
_CPU_SHARES = 0.5, 0.75  # beside 0. At 1, a full cache would never take another expert.
_TRIAL_STEPS = 96
_BATCH = 512  # llama.cpp's default. A larger one's buffers would leave less of `gpu_memory` for the cache.
_LONG_BATCHES = 4096, 16384  # Each batch uploads the experts again, so a larger one is faster if it fits.

T = TypeVar("T")


class _Requests(NamedTuple):
    decode: list[Tokens]
    short: list[Tokens]  # The first prompt of each length warms up.
    long: list[Tokens]


def model_file(settings: Settings) -> ModelFile:
    """Refuses a run in which the two engines would do different work."""
    if (stand_in := find_stand_in(settings.model)) is None:
        raise ValueError(
            f"--model={settings.model} is not a GGUF file, and has weights of its own;"
            f" for {LLAMA_CPP}, give the path of a GGUF, or a config.json for random weights"
        )
    if stand_in.mixture and (settings.quantize or settings.quantize_dense):
        raise ValueError(f"--model={settings.model} has types of its own; leave --quantize and --quantize_dense out")
    checkpoint = settings.open_checkpoint()
    family = checkpoint.config.text("model_type") or ""
    if (architecture := ARCHITECTURES.get(family.removesuffix("_text"))) is None:
        raise ValueError(
            f"{LLAMA_CPP} gets random weights only for {' and '.join(ARCHITECTURES)},"
            f" and --model={settings.model} is {family}"
        )
    if (dtype := settings.dtype or checkpoint.config.text("dtype")) != "bfloat16":
        raise ValueError(f"{LLAMA_CPP}'s random weights are not made in {dtype}; give --dtype=bfloat16")
    mixture = stand_in.mixture or quantized_as(settings.quantize, settings.quantize_dense)
    return ModelFile(architecture(checkpoint_decoder(checkpoint)), mixture)


def replay_llama_cpp(settings: Settings, build: str | Path, report: Report | None = None) -> list[Row]:
    """Returns a row for each share. The rows are also printed and added to `report`, as is any setting that fails.

    Call it before JAX's backend starts in this process, since that takes the GPU's memory.
    """
    report = report or Report(lambda results: None)
    file, found, work = model_file(settings), find_build(build), settings.workload()
    requests, planted = _plant(settings, work)
    threads = settings.pool_options.get("threads") or default_threads(planted.gpu)
    most_threads = settings.pool_options.get("threads") or usable_cores()
    positions = settings.context(max(len(request.ids) for group in requests for request in group))
    _, _, top_k = work.routing_shape
    budget = None if settings.resident or not settings.gpu_memory else parse_size("gpu_memory", settings.gpu_memory)
    if budget and not planted.gpu:
        raise ValueError(f"{LLAMA_CPP} has no GPU to fit into --gpu_memory={settings.gpu_memory}; give --resident=0")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        program, path = Path(folder, "driver"), Path(folder, "model.gguf")
        found.compile_driver(program)
        file.write(path, planted)

        @contextlib.contextmanager
        def loaded(whole: bool, name: str) -> Iterator[_Meter]:
            """A process for each row, so that a crash in llama.cpp loses only that one."""
            placement = "cpu" if not planted.gpu else "gpu" if whole else "offloaded"
            driver = DriverProcess([str(program), str(found.libraries), str(path), placement])
            with report.attempt(name), contextlib.closing(driver):
                yield _Meter(driver, requests, file, top_k, positions, threads, most_threads, report, name)

        def add(row: Row) -> None:
            rows.append({"peer": LLAMA_CPP} | row | {"routing_agreement": planted.agreement})
            report.add("peers", rows[-1])

        if budget:
            name, fits = f"the peer {LLAMA_CPP} in {settings.gpu_memory}", False
            with loaded(False, name) as meter:
                share = meter.share_in(budget)
                if not (fits := share >= 1):
                    add({"resident": share, "gpu_memory": budget} | meter.caching(share).row(long=True))
            if fits:
                with loaded(True, name) as meter:
                    add({"resident": 1.0, "gpu_memory": budget} | meter.row(long=True))
            return rows
        for share in _shares(settings, planted.gpu):
            with loaded(share == 1, f"the peer {LLAMA_CPP} at resident={share}") as meter:
                cached = meter.caching(share) if planted.gpu and share < 1 else meter
                add({"resident": share} | cached.row(long=share in settings.prompt_resident or not planted.gpu))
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
    file: ModelFile
    top_k: int
    positions: int
    threads: int  # as many as this library has workers
    most_threads: int  # llama.cpp has no other threads that need a core, so it may gain from them all.
    report: Report
    name: str
    cache_bytes: int = 0  # for experts in the MoE cache, beside its spare slots

    def caching(self, share: float) -> Self:
        return dataclasses.replace(self, cache_bytes=round(share * self.file.expert_bytes))

    def share_in(self, budget: int) -> float:
        """The share of the experts that fits beside what llama.cpp is measured to take without a cache."""
        taken = self._new_context(0.0, _BATCH, self.threads) + self.file.spare_bytes(1 + self.top_k)
        if taken >= budget:
            raise ValueError(f"{LLAMA_CPP} takes {format_size(taken)} before it caches an expert; raise --gpu_memory")
        return (budget - taken) / self.file.expert_bytes

    def row(self, long: bool) -> Row:
        return self._decode_and_prompt() | (self._long_prompt() if long and self.requests.long else {})

    def _decode_and_prompt(self) -> Row:
        """The prompts follow decode, which alone fills llama.cpp's cache."""
        trials = self._trials() if self.cache_bytes else {}
        cpu_share, threads = min(trials, key=trials.__getitem__, default=(0.0, self.threads))
        gpu_bytes = self._new_context(cpu_share, _BATCH, threads)
        runs = [(self.driver.time(request).decode_ms, request.steps) for request in self.requests.decode]
        milliseconds, steps = map(sum, zip(*(runs[1:][-SCORED_REQUESTS:] or runs), strict=True))
        prompts = [self.driver.time(request).prompt_ms for request in self.requests.short]
        row: Row = {
            "ms_per_token": milliseconds / steps,
            "tokens": steps,
            "prompt_tokens": SHORT_PROMPT,
            "prompt_ms": statistics.median(prompts[1:]),
            "gpu_bytes": gpu_bytes,
            "threads": threads,
        }
        if trials:
            tried = [{"cpu_share": share, "threads": count, "ms": ms} for (share, count), ms in trials.items()]
            row |= {"cache_bytes": self.cache_bytes, "cache_cpu_share": cpu_share, "trials": tried}
        return row

    def _long_prompt(self) -> Row:
        length = self.requests.long[0].prompt
        times = self._try_each("n_ubatch", sorted({min(batch, length) for batch in _LONG_BATCHES}), self._long_ms)
        if not times:
            return {}
        batch = min(times, key=times.__getitem__)
        return {"long_tokens": length, "long_ms": times[batch], "long_batch": batch}

    def _trials(self) -> dict[tuple[float, int], float]:
        """Milliseconds a token, by the CPU's share of the misses and its threads."""
        trials = {(0.0, self.threads): self._trial(0.0, self.threads)}  # If this fails, the others would too.
        shared = self._try_each("moe_cache_cpu_share", _CPU_SHARES, lambda share: self._trial(share, self.threads))
        trials |= {(share, self.threads): ms for share, ms in shared.items()}
        if shared and self.most_threads > self.threads:
            best = min(shared, key=shared.__getitem__)
            more = self._try_each("n_threads", [self.most_threads], lambda threads: self._trial(best, threads))
            trials |= {(best, threads): ms for threads, ms in more.items()}
        return trials

    def _trial(self, cpu_share: float, threads: int) -> float:
        """The CPU takes misses only once the cache is full, so a whole request runs before the one that is timed."""
        self._new_context(cpu_share, _BATCH, threads)
        self.driver.time(self.requests.decode[0])
        ids, prompt = self.requests.decode[:2][-1]
        timed = Tokens(ids[: prompt + _TRIAL_STEPS], prompt)
        return self.driver.time(timed).decode_ms / timed.steps

    def _long_ms(self, batch: int) -> float:
        warm_up, timed = self.requests.long
        self._new_context(0.0, batch, self.threads)
        if self.cache_bytes:
            self.driver.time(self.requests.decode[0])  # A prompt copies experts from the cache, but adds none to it.
        self.driver.time(Tokens(warm_up.ids[:batch], batch))
        return self.driver.time(timed).prompt_ms

    def _new_context(self, cpu_share: float, batch: int, threads: int) -> int:
        # llama.cpp takes spare slots out of the cache's size: one, and `top_k` more if the CPU takes misses.
        spare = self.file.spare_bytes(1 + (self.top_k if cpu_share else 0)) if self.cache_bytes else 0
        return self.driver.new_context(self.cache_bytes + spare, cpu_share, self.positions, batch, threads)

    def _try_each(self, option: str, values: Sequence[T], time: Callable[[T], float]) -> dict[T, float]:
        """The times of the values that llama.cpp survives."""
        times = {}
        for value in values:
            with self.report.attempt(f"{self.name} with {option}={value}"):
                times[value] = time(value)
        return times
