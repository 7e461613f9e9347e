"""Runs a whole model at each share resident, from high to low, loading and compiling it only once if it can."""

import dataclasses
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_moe_offload import native
from jax_moe_offload.bench.compiling import time_compiling
from jax_moe_offload.bench.drafts_row import measure_drafts
from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.floors import with_floor
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Meter, Pausable, Row
from jax_moe_offload.bench.settings import (
    CPU_LONG_PROMPT,
    CPU_PROMPT,
    GPU_LONG_PROMPT,
    GPU_PROMPT,
    GPU_SHARES,
    TIMED_PROMPTS,
    Settings,
)
from jax_moe_offload.bench.stack import shrink_cold
from jax_moe_offload.bench.workload import SHORT_PROMPT
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.loading.plan import NoRoomError
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.models import Progress
from jax_moe_offload.native.hardware import Bandwidths
from jax_moe_offload.placement import make_policy
from jax_moe_offload.sizes import parse_size

BATCH_SHARES = 1.0, 0.5, 0.25
BLOCK_TOKENS = 512

Share = float | None  # None is whatever `gpu_memory` gives.


def on_gpu() -> bool:
    return native.is_gpu(jax.local_devices()[0])


def default_shares() -> tuple[float, ...]:
    """Without a GPU, slots would only duplicate RAM."""
    return GPU_SHARES if on_gpu() else (0.0,)


class Sweep:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings, self._progress, self._gpu = settings, progress, on_gpu()
        self._shares: Sequence[Share] = settings.resident or ([None] if settings.gpu_memory else default_shares())
        work, parts = settings.workload(), settings.parts
        lengths = [settings.prompt_tokens or (GPU_PROMPT if self._gpu else CPU_PROMPT), *[SHORT_PROMPT] * self._gpu]
        self._decode = work.decode() if "decode" in parts else []
        self._prompts = [work.prompts(length, 1 + TIMED_PROMPTS) for length in lengths if "prompt" in parts]
        self._batches = [work.batch(count) for count in settings.sequences if "batch" in parts]
        self._drafted = (
            [[[request] for request in work.decode()], *([batch] * 2 for batch in self._batches)]
            if "drafts" in parts
            else []
        )
        long = settings.long_tokens or (GPU_LONG_PROMPT if self._gpu else CPU_LONG_PROMPT)
        self._long = [work.prompts(long, 2)] if "long" in parts else []
        depths = sorted({min(SHORT_PROMPT, long), max(long // 4, 1), long})
        self._depths = [work.prompts(depth, 1, settings.tokens)[0] for depth in depths if "depth" in parts]
        self._turns = work.turns(long) if "prefix" in parts else []
        self._agent = [(work.agent(long), work.questions())] if "agent" in parts else []

    def run(self, bandwidths: Bandwidths, report: Report) -> None:
        settings, shares, gpu_limits = self._settings, list(self._shares), []
        if (self._prompts or self._long) and self._gpu and (highest := max(share or 0 for share in shares)):
            shares += {share for share in settings.prompt_resident if share < highest} - set(shares)
        shares.sort(key=lambda share: -(share or 0))
        alone = [*self._decode, *self._depths, *self._turns, *(prompts[0] for prompts in (*self._prompts, *self._long))]
        alone += [batch[0] for batches in self._drafted for batch in batches]
        alone += [request for turns, questions in self._agent for request in (*turns, questions[0])]

        def measure(meter: Meter, share: Share) -> None:
            gpu_limits.append(parse_size("gpu_memory", settings.gpu_memory or meter.plan.device_bytes))
            for part, rows in self._parts(meter, share, share == shares[0]).items():
                with report.attempt(f"{part} at resident={share}"):
                    for row in rows:
                        resident = {"resident": meter.plan.pool.resident if share is None else share}
                        report.add(part, resident | with_floor(part, row, bandwidths))
            if "memory" in settings.parts and share == shares[-1]:
                report.add("memory", meter.memory(max(gpu_limits)))

        self._at_each(shares, [*([request] for request in alone), *self._batches], measure, report.note)

    def time_decode(self, requests: Sequence[Request]) -> list[Row]:
        """Only these requests, at each share, with nothing printed."""
        rows: list[Row] = []
        shares = sorted(self._shares, key=lambda share: -(share or 0))
        batches = [[request] for request in requests]
        self._at_each(shares, batches, lambda meter, share: rows.append({"resident": share} | meter.decode(requests)))
        return rows

    def _at_each(
        self,
        shares: Sequence[Share],
        batches: list[list[Request]],
        measure: Callable[[Meter, Share], None],
        note: Callable[..., None] = lambda line, **values: None,
    ) -> None:
        for group in self._settings.loads(shares):
            gc.collect()  # The last model's memory goes back to JAX.
            meter = self._load(group[0], batches, note)
            with meter.model.pool:
                for share in group:
                    if share is not None and share != group[0]:
                        shrink_cold(meter.model.pool, share, self._settings.pool_options.get("profile"))
                    measure(meter, share)
            del meter, self._drafting

    def _load(self, share: Share, batches: list[list[Request]], note: Callable[..., None]) -> Meter:
        settings, start = self._settings, time.perf_counter()
        policy = Pausable(make_policy(settings.pool_options.get("policy", "adaptive")))
        try:
            setup = Setup.of(
                settings.open_checkpoint(),
                settings.gpu_memory,
                settings.dtype,
                settings.context(max((request.positions for batch in batches for request in batch), default=0)),
                settings.quantize,
                max([1, *map(len, batches)]),
                settings.pool_options | {"resident": share, "policy": policy},
                quantize_dense=settings.quantize_dense,
                kv_dtype=settings.kv_dtype,
                drafts="auto" if self._drafted else 0,
            )
        except NoRoomError as error:
            if error.changes.keys().isdisjoint({"max_batch"} if settings.max_context else {"max_batch", "max_context"}):
                raise
            raise ValueError(  # It would offer flags for what the rows decide.
                f"{error}. Here max_batch is the most --sequences and max_context the longest request, so run the"
                " batch and long rows apart, or make them smaller"
            ) from None
        model = setup.load(self._progress)
        driver = self._drafting = Driver(model, setup.plan.layout)
        if model.decoder.draft is not None:  # The other rows, and the run without drafts, do not fill its cache.
            plain = dataclasses.replace(model, decoder=model.decoder.without_draft(), draft_weights=None)
            driver = Driver(plain, dataclasses.replace(setup.plan.layout, drafts=0))
        loaded = time.perf_counter()
        seconds: dict[str, Any] = {"load_seconds": loaded - start}
        try:
            driver.compile(batches, self._progress)
        except Exception as error:  # The parts that need the program meet the error again, and report it.
            note(f"a program did not compile: {type(error).__name__}")
        seconds["compile_seconds"] = time.perf_counter() - loaded
        line = "loaded in {load_seconds:.1f} s, compiled in {compile_seconds:.1f} s".format(**seconds)
        note(f"{setup.plan}; {line}", plan=setup.plan.as_json(), **seconds)
        return Meter(model, setup.plan, driver, policy)

    def _parts(self, meter: Meter, share: Share, first: bool) -> dict[str, Iterator[Row]]:
        """Each part's rows at this share, measured as they are asked for. Without a GPU, shares matter little."""
        settings = self._settings
        anywhere = first and (share is None or not self._gpu)
        blocks = [1, BLOCK_TOKENS] if self._gpu else [1]
        block = "block" in settings.parts and (meter.model.pool.plan.resident == 1 if self._gpu else first)
        prompt = anywhere or (self._gpu and share in settings.prompt_resident)
        layouts = [meter.plan.layout] * ("compile" in settings.parts)
        return {
            "agent": (meter.agent(*requests) for requests in self._agent if first),
            "decode": (meter.decode(requests) for requests in [self._decode] if requests and share in self._shares),
            "drafts": (
                measure_drafts(meter.driver, self._drafting, own) for own in self._drafted if share in self._shares
            ),
            "block": (meter.block(tokens) for tokens in blocks if block),
            "prompt": (meter.prompt(counted, timed) for counted, *timed in self._prompts if prompt),
            "batch": (meter.batch(requests) for requests in self._batches if anywhere or share in BATCH_SHARES),
            "depth": (meter.depth(request) for request in self._depths if first),
            "long": (meter.prompt(counted, timed) for counted, *timed in self._long if first or prompt),
            "prefix": (meter.prefix(turns) for turns in [self._turns] if turns and first),
            "compile": (time_compiling(meter.driver.programs.model, layout) for layout in layouts if first),
        }
