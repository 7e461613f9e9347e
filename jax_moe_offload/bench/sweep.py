"""Runs a whole model at each share resident, from high to low, loading and compiling it only once if it can."""

import dataclasses
import gc
import time
from collections.abc import Iterator

import jax

from jax_moe_offload import native
from jax_moe_offload.bench.machine import Bandwidths, describe_hardware, measure_bandwidths, versions
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Meter, Pausable, Row
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.workload import BATCH, SHORT_PROMPT, Workload
from jax_moe_offload.generation.buckets import decode_context
from jax_moe_offload.generation.loading import Setup
from jax_moe_offload.generation.runner import Request, Runner
from jax_moe_offload.models import Progress, build_decoder
from jax_moe_offload.placement import make_policy
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.sizes import parse_size

GPU_SHARES, BATCH_SHARES = (1.0, 0.9023, 0.5, 0.25, 0.0), (1.0, 0.5)
GPU_PROMPT, CPU_PROMPT, BLOCK_TOKENS = 2048, 128, 512
TIMED_PROMPTS = 2


def describe_machine(settings: Settings, report: Report) -> Bandwidths:
    pool = ExpertPool(**settings.pool_options)
    native.register_handlers()
    hardware, bandwidths = describe_hardware(pool.device), measure_bandwidths(pool.device, pool.options.threads)
    report.note(
        f"{hardware['device']}; {hardware['cpu']}, {pool.options.threads} workers; jax {jax.__version__}; {bandwidths}",
        hardware=hardware,
        versions=versions(),
        bandwidths=dataclasses.asdict(bandwidths),
    )
    return bandwidths


class Sweep:
    def __init__(self, settings: Settings, report: Report, progress: Progress) -> None:
        self._settings, self._report, self._progress = settings, report, progress
        self._gpu = native.is_gpu(jax.local_devices()[0])
        self._checkpoint = settings.open_checkpoint()
        decoder, parts = build_decoder(self._checkpoint.config), settings.parts
        work = Workload.of(
            decoder, self._checkpoint.tokenizer, settings.open_trace(), settings.requests, settings.tokens
        )
        lengths = [settings.prompt_tokens or (GPU_PROMPT if self._gpu else CPU_PROMPT), *[SHORT_PROMPT] * self._gpu]
        self._decode = work.decode() if "decode" in parts else []
        self._prompts = [work.prompts(length, 1 + TIMED_PROMPTS) for length in lengths if "prompt" in parts]
        self._batches = [work.batch()] if "batch" in parts else []

    def run(self, bandwidths: Bandwidths) -> None:
        settings, meter = self._settings, None
        # With a budget and no shares, the budget decides.
        default = [None] if settings.gpu_memory else GPU_SHARES if self._gpu else [0.0]
        shares = self._with_prompts(settings.resident) if settings.resident else default
        try:
            for share in shares:
                if meter is not None and meter.model.pool.options.host != "all":
                    meter.model.pool.close()
                    meter = None
                    gc.collect()
                first = share == shares[0]
                meter = meter or self._load(share, bandwidths)
                with self._report.attempt(f"resident={share}"):
                    self._start_cold(meter.model.pool, share)
                    self._measure(meter, share, first)
                if "memory" in settings.parts and first:
                    limit = parse_size("gpu_memory", settings.gpu_memory or meter.plan.device_bytes)
                if "memory" in settings.parts and share == shares[-1]:
                    self._report.add("memory", meter.memory(limit))
        finally:
            if meter is not None:
                meter.model.pool.close()

    def _with_prompts(self, shares: tuple[float, ...]) -> list[float]:
        extra = [
            share for share in self._settings.prompt_resident if self._prompts and self._gpu and share <= max(shares)
        ]
        return sorted({*shares, *extra}, reverse=True)

    def _load(self, share: float | None, bandwidths: Bandwidths) -> Meter:
        settings, start = self._settings, time.perf_counter()
        requests: list[Request] = [*self._decode, *(prompts[0] for prompts in self._prompts), *self._batches]
        policy = Pausable(make_policy(settings.pool_options.get("policy", "adaptive")))
        setup = Setup.of(
            self._checkpoint,
            settings.gpu_memory,
            settings.dtype,
            decode_context(max((request.positions for request in requests), default=1) - 1, 2**24),
            settings.quantize,
            BATCH if self._batches else 1,
            settings.pool_options | {"resident": share, "policy": policy},
        )
        model = setup.load(self._progress)
        runner, loaded = Runner(model, setup.plan.max_context, self._progress), time.perf_counter()
        with self._report.attempt("compiling"):  # Each part then compiles what it still lacks.
            runner.compile(requests)
        seconds = {"load_seconds": loaded - start, "compile_seconds": time.perf_counter() - loaded}
        line = "loaded in {load_seconds:.1f} s, compiled in {compile_seconds:.1f} s".format(**seconds)
        self._report.note(f"{setup.plan}; {line}", plan=setup.plan.as_json(), **seconds)
        return Meter(model, setup.plan, runner, policy, bandwidths)

    def _start_cold(self, pool: ExpertPool, share: float | None) -> None:
        """The policy forgets the last share's run, in which it saw the very requests that are scored."""
        if share is not None and round(share * pool.plan.experts) < pool.plan.slots:
            pool.wait()
            pool.policy.reset(pool.layers, pool.shape.experts, None)
            pool.shrink(share)

    def _measure(self, meter: Meter, share: float | None, first: bool) -> None:
        for part, rows in self._parts(meter, share, first).items():
            with self._report.attempt(f"{part} at resident={share}"):
                for row in rows:
                    self._report.add(part, {"resident": meter.plan.pool.resident if share is None else share} | row)

    def _parts(self, meter: Meter, share: float | None, first: bool) -> dict[str, Iterator[Row]]:
        """Each part's rows at this share, measured as they are asked for. Without a GPU, shares matter little."""
        settings = self._settings
        anywhere = first and (share is None or not self._gpu)
        decode = self._decode and (settings.resident is None or share in settings.resident)
        blocks = [1, BLOCK_TOKENS] if self._gpu else [1]
        block = "block" in settings.parts and (meter.model.pool.plan.resident == 1 if self._gpu else first)
        prompt = anywhere or (self._gpu and share in settings.prompt_resident)
        base = self._report.all_resident("decode", "ms_per_token")
        return {
            "decode": (meter.decode(requests) | {"all_resident_ms": base} for requests in [self._decode] if decode),
            "block": (meter.block(tokens) for tokens in blocks if block),
            "prompt": (meter.prompt(counted, timed) for counted, *timed in self._prompts if prompt),
            "batch": (meter.batch(request) for request in self._batches if anywhere or share in BATCH_SHARES),
        }
