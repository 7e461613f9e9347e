"""The measurements of a whole model. Each returns one row of results."""

import contextlib
import dataclasses
import resource
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_moe_offload.bench.stack import SCORED_REQUESTS, Stack
from jax_moe_offload.generation.plan import Plan
from jax_moe_offload.generation.runner import Request, Runner
from jax_moe_offload.models import Model
from jax_moe_offload.placement import Policy, Usage
from jax_moe_offload.placement.policy import NO_MOVES
from jax_moe_offload.pool import Stats

Row = dict[str, Any]

_COUNTED_STEPS = 4
_HOST_FACTOR, _HOST_ALLOWANCE = 1.1, 4 << 30


class Pausable:
    """A policy that can be kept from swapping, so that a run's misses can be counted against one placement."""

    def __init__(self, policy: Policy) -> None:
        self.paused = False
        self.reset, self.observe, self.scores = policy.reset, policy.observe, policy.scores
        self._policy = policy

    def propose(self, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
        return NO_MOVES if self.paused else self._policy.propose(resident, busy, limit)


@dataclasses.dataclass(frozen=True)
class Meter:
    """Measures a loaded model at whatever share of its experts is resident now."""

    model: Model
    plan: Plan
    runner: Runner
    policy: Pausable

    def decode(self, requests: Sequence[Request]) -> Row:
        """The last three requests are scored, but never the first of several. The others let the placement settle."""
        runs = [self._decode(request) for request in requests]
        runs = runs[1:][-SCORED_REQUESTS:] or runs
        seconds, stats = np.concatenate([times for times, _ in runs]), sum((stats for _, stats in runs), Stats())
        tokens, record = len(seconds), self.plan.pool.record_bytes
        return {
            "ms_per_token": 1e3 * seconds.mean(),
            "p99_ms": 1e3 * np.percentile(seconds, 99),
            "misses_per_token": stats.misses / tokens,
            "swaps_per_token": stats.swaps / tokens,
            "dense_bytes": self._dense_bytes_read(),
            "hit_bytes_per_token": stats.hits * record / tokens,
            "miss_bytes_per_token": stats.misses * record / tokens,
            "tokens": tokens,
            "stats": stats.counters(),
        }

    def block(self, tokens: int) -> Row:
        """One layer's expert call and a norm, with uniform routing."""
        pool, top_k = self.model.pool, self.model.decoder.sparse_mlps[0].routing.top_k
        with self._paused():
            seconds = Stack(pool, self.model.dtype).time_block(tokens, top_k, repeats=max(3, 64 // tokens))
        experts = pool.shape.experts * (1 - (1 - top_k / pool.shape.experts) ** tokens)
        return {"tokens": tokens, "us_per_layer": 1e6 * seconds, "bytes_per_layer": experts * pool.shape.record_bytes}

    def prompt(self, counted: Request, timed: Sequence[Request]) -> Row:
        """The first prompt runs with no swaps, which also warms its program. The others run as a user's would."""
        counts = self._count_misses(counted, prompt=True)
        times = []
        for request in timed:
            tokens, start = self.runner.generate(request), time.perf_counter()
            next(tokens)
            times.append(time.perf_counter() - start)
            self.runner.finish()
        plan = self.model.pool.plan
        return {
            "tokens": counted.longest,
            "ms": 1e3 * np.median(times),
            "experts_off_gpu": plan.experts - plan.slots,
            "record_bytes": plan.record_bytes,
            **counts,
        }

    def batch(self, request: Request) -> Row:
        """The second half of the steps is scored."""
        counts = self._count_misses(dataclasses.replace(request, count=min(request.count, 1 + _COUNTED_STEPS)), False)
        seconds = self._decode(request)[0]
        step, batch = seconds[len(seconds) // 2 :].mean(), len(request.prompts)
        return {"sequences": batch, "ms_per_step": 1e3 * step, "tokens_per_second": batch / step, **counts}

    def memory(self, gpu_limit: int) -> Row:
        """The peaks of the whole process so far. Without a GPU, the device's part of the plan is RAM too."""
        device = (self.model.pool.device.memory_stats() or {}) if self.plan.gpu else {}
        return {
            "gpu_peak_bytes": device.get("peak_bytes_in_use"),
            "gpu_limit_bytes": gpu_limit,
            "host_peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "host_limit_bytes": int(_HOST_FACTOR * self.plan.ram_bytes) + _HOST_ALLOWANCE,
        }

    def _decode(self, request: Request) -> tuple[np.ndarray, Stats]:
        """Each decode step's seconds, and what those steps counted."""
        tokens = self.runner.generate(request)
        next(tokens)
        before, times = self.model.pool.stats(), [time.perf_counter()]
        times.extend(time.perf_counter() for _ in tokens)
        self.runner.finish()
        return np.diff(times), self.model.pool.stats() - before

    def _count_misses(self, request: Request, prompt: bool) -> Row:
        """Distinct missed experts, call by call, beside the reads that served them: of the prompt, or of decode."""
        pool = self.model.pool
        missed: list[int] = []

        def count(usage: Usage) -> None:
            pairs = np.unique((usage.call.astype(np.int64) * resident.size + usage.expert)[~resident[usage.expert]])
            missed.append(len(pairs))

        with self._paused():
            resident, tokens = pool.placement().reshape(-1), self.runner.generate(request)
            if not prompt:
                next(tokens)
                pool.wait()
            before = pool.stats()
            pool.observers.append(count)
            try:
                list(tokens)
                self.runner.finish()
            finally:
                pool.observers.remove(count)
        stats = pool.stats() - before
        return {"missed_experts": sum(missed), "uploads": stats.uploads, "cpu_experts": stats.cpu_experts}

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self.policy.paused = True
        try:
            self.model.pool.wait()
            yield
        finally:
            self.policy.paused = False

    def _dense_bytes_read(self) -> int:
        """A step reads every dense weight, but only one row of an embedding that is not also the head."""
        weights = self.model.weights
        unread = 0 if self.model.decoder.tied else weights["embedding"].nbytes
        return sum(weight.nbytes for weight in jax.tree.leaves(weights)) - unread
