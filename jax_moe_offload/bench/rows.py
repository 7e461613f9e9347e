"""The measurements of a whole model. Each returns one row of results."""

import contextlib
import dataclasses
import resource
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.stack import SCORED_REQUESTS, Stack
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.loading.plan import Plan
from jax_moe_offload.models import Model
from jax_moe_offload.native import core
from jax_moe_offload.ops.pages import PAGE_TOKENS
from jax_moe_offload.placement import Policy, Usage
from jax_moe_offload.placement.policy import NO_MOVES, KeepsUploads, KnowsSizes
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
        if isinstance(policy, KeepsUploads):
            self.note_uploads = policy.note_uploads
        if isinstance(policy, KnowsSizes):
            self.note_sizes = policy.note_sizes

    def propose(self, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
        return NO_MOVES if self.paused else self._policy.propose(resident, busy, limit)


@dataclasses.dataclass(frozen=True)
class Meter:
    """Measures a loaded model at whatever share of its experts is resident now."""

    model: Model
    plan: Plan
    driver: Driver
    policy: Pausable

    def decode(self, requests: Sequence[Request]) -> Row:
        """The last three requests are scored, but never the first of several. The others let the placement settle."""
        runs = [self._decode([request]) for request in requests]
        runs = runs[1:][-SCORED_REQUESTS:] or runs
        seconds, stats = np.concatenate([times for times, _ in runs]), sum((stats for _, stats in runs), Stats())
        tokens, record = len(seconds), self._record_bytes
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
            **self._disk(stats.bytes_read / tokens),
        }

    def block(self, tokens: int) -> Row:
        """One layer's expert call and a norm, with uniform routing."""
        pool, top_k = self.model.pool, self.model.decoder.sparse_mlps[0].routing.top_k
        with self._paused():
            seconds = Stack(pool, self.model.dtype).time_block(tokens, top_k, repeats=max(3, 64 // tokens))
        experts = pool.shape.experts * (1 - (1 - top_k / pool.shape.experts) ** tokens)
        return {"tokens": tokens, "us_per_layer": 1e6 * seconds, "bytes_per_layer": experts * self._record_bytes}

    def depth(self, request: Request) -> Row:
        """Decode after a prompt. The first quarter of the steps is not scored."""
        seconds = self._decode([request])[0]
        return {"context": len(request.prompt), "ms_per_token": 1e3 * seconds[len(seconds) // 4 :].mean()}

    def prompt(self, counted: Request, timed: Sequence[Request]) -> Row:
        """The first prompt runs with no swaps, which also warms its programs. The others run as a user's would."""
        counts, times = self._count_misses([counted], prompt=True), []
        before = self.model.pool.stats()
        for request in timed:
            with self.driver.start([request]) as run:
                run.finish()
                times.append(run.prompt_seconds)
        plan = self.model.pool.plan
        return {
            "tokens": len(counted.prompt),
            "ms": 1e3 * np.median(times),
            "experts_off_gpu": plan.experts - plan.slots,
            "record_bytes": self._record_bytes,
            **counts,
            **self._disk((self.model.pool.stats() - before).bytes_read / len(timed)),
        }

    def prefix(self, turns: list[Request]) -> Row:
        """See `Workload.turns`. The other prompts push the conversation's pages to RAM, if experts want the room."""
        (_, first, _), *later = self.driver.in_turn(turns)
        sequence, seconds, in_ram = sorted(later[1::2], key=lambda turn: turn[1])[len(later) // 4]
        return {
            "tokens": len(sequence.request.prompt),
            "cached_tokens": sequence.cached_tokens,
            "tokens_from_ram": min(in_ram * PAGE_TOKENS, sequence.cached_tokens),
            "ms": 1e3 * seconds,
            "uncached_ms": 1e3 * first,
        }

    def agent(self, turns: list[Request], questions: list[Request]) -> Row:
        """See `Workload.agent`. The first turn is the process's first request, and the questions come all at once."""
        self.driver.warm_up()
        first, *later, _, _, _, _ = seconds = [seconds for _, seconds, _ in self.driver.in_turn(turns)]
        with self.driver.start(questions, in_step=False) as run:
            run.finish()
        return {
            "turn_tokens": len(turns[0].prompt),
            "first_turn_ms": 1e3 * first,
            "later_turn_ms": 1e3 * np.median(later),
            "new_tokens": len(turns[-1].prompt) - len(turns[-2].prompt),
            "context": len(turns[-4].prompt),
            "new_tokens_ms": 1e3 * np.median(seconds[-3:]),
            "questions": len(questions),
            "question_tokens": len(questions[0].prompt),
            "questions_ms": 1e3 * run.prompt_seconds,
        }

    def batch(self, requests: list[Request]) -> Row:
        """Concurrent requests. The second half of the steps is scored."""
        short = [
            dataclasses.replace(one, max_new_tokens=min(one.max_new_tokens, 1 + _COUNTED_STEPS)) for one in requests
        ]
        counts, seconds = self._count_misses(short, prompt=False), self._decode(requests)[0]
        step = seconds[len(seconds) // 2 :].mean()
        return {
            "sequences": len(requests),
            "ms_per_step": 1e3 * step,
            "tokens_per_second": len(requests) / step,
            **counts,
        }

    def memory(self, gpu_limit: int) -> Row:
        """The peaks of the whole process so far. Without a GPU, the device's part of the plan is RAM too."""
        device = (self.model.pool.device.memory_stats() or {}) if self.plan.gpu else {}
        return {
            "gpu_peak_bytes": device.get("peak_bytes_in_use"),
            "gpu_limit_bytes": gpu_limit,
            "host_peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "host_limit_bytes": int(_HOST_FACTOR * self.plan.ram_bytes) + _HOST_ALLOWANCE,
        }

    def _decode(self, requests: list[Request]) -> tuple[np.ndarray, Stats]:
        """Each decode step's seconds, and what those steps counted."""
        with self.driver.start(requests) as run:
            before = self.model.pool.stats()
            return run.finish(), self.model.pool.stats() - before

    def _disk(self, bytes_read: float) -> Row:
        """What a token or a prompt read from disk, and how fast one of the same files can be read now."""
        if (file := self.model.pool.binding().owner.pool.file()) is None:
            return {}
        return {"disk_bytes": bytes_read, "disk_bandwidth": core.measure_disk(file)}

    def _count_misses(self, requests: list[Request], prompt: bool) -> Row:
        """Counts each call's distinct missed experts, and the uploads and CPU runs for them, in prefill or decode."""
        pool = self.model.pool
        missed: list[int] = []

        def count(usage: Usage) -> None:
            resident = pool.placement().reshape(-1)  # A prompt may have borrowed slots.
            pairs = np.unique((usage.call.astype(np.int64) * resident.size + usage.expert)[~resident[usage.expert]])
            missed.append(len(pairs))

        with self._paused():
            before = pool.stats()
            pool.observers.append(count)
            try:
                with self.driver.start(requests) as run:
                    if not prompt:
                        pool.wait()
                        before, missed[:] = pool.stats(), []
                    run.finish()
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

    @property
    def _record_bytes(self) -> int:
        """The mean. A slot has room for the largest, but only an expert's own bytes are read."""
        return self.model.pool.shape.mean_record_bytes(self.model.pool.layers)

    def _dense_bytes_read(self) -> int:
        """A step reads every dense weight, but only one row of an embedding that is not also the head.

        It reads a looped layer's in every pass.
        """
        decoder, weights = self.model.decoder, dict(self.model.weights)
        weights["layers"] = [decoder.layer_weights(weights["layers"], index) for index in range(len(decoder.layers))]
        read = [tree for name, tree in weights.items() if name != "embedding" or decoder.tied]
        return sum(array.nbytes for array in jax.tree.leaves(read))
