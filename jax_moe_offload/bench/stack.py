"""Replays a trace through a stack of expert blocks with random weights, and nothing else of a model."""

import dataclasses
import hashlib
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.bench.readback import Readback
from jax_moe_offload.bench.weights import random_layers
from jax_moe_offload.engine.state import STEPS_AHEAD
from jax_moe_offload.layers import apply_experts
from jax_moe_offload.placement import Profile, Trace
from jax_moe_offload.placement.policy import KnowsSizes
from jax_moe_offload.pool import ExpertPool, ExpertShape, Stats
from jax_moe_offload.pool.stepper import Stepper

SCORED_REQUESTS = 3
HIT_RATE_TOKENS = 16


def random_pool(shape: ExpertShape, layers: int, **options: Any) -> ExpertPool:
    pool = ExpertPool(layers=layers, **options)
    for gate, up, down in random_layers(shape, layers):
        pool.add_layer(gate if shape.gated else None, up, down, layout="out_in", activation=shape.activation)
    return pool


def shrink_cold(pool: ExpertPool, resident: float, profile: str | None) -> None:
    """Shrinks a pool whose policy first forgets the last run, in which it saw the very requests that are scored."""
    pool.wait()
    scores = None if profile is None else Profile.load(profile).with_more_layers(pool.draft_layers).scores
    pool.policy.reset(pool.layers, pool.shape.experts, scores)
    if isinstance(pool.policy, KnowsSizes):
        pool.policy.note_sizes(np.array(pool.plan.arena.layer_classes))
    pool.shrink(resident)


@dataclasses.dataclass(frozen=True)
class Replayed:
    """The decode tokens of the scored requests, except `hit_rates`, which has one for every 16 of any request."""

    tokens: int
    seconds: float
    stats: Stats
    compilations: int
    sha256: str
    hit_rates: list[float]

    @property
    def ms_per_token(self) -> float:
        return 1e3 * self.seconds / self.tokens


class Stack:
    """One expert call and one norm for each layer of a pool, in one program that feeds itself."""

    def __init__(self, pool: ExpertPool, dtype: np.dtype | None = None, calls: Sequence[int] | None = None) -> None:
        """`dtype` is that of the activations, and by default the experts' own.

        `calls` are the pool's layers in the order that a token visits them, if a looped model visits some again.
        """
        self._pool, self._calls = pool, calls
        self._dtype = pool.shape.dtype if dtype is None else dtype
        self._traces = 0
        self._step = jax.jit(self._layers, donate_argnums=(1, 2))

    def replay(self, trace: Trace, most_tokens: int | None = None) -> Replayed:
        """Runs each request's prompt as one call and then decodes, as generation does. The last three are scored."""
        pool, digest = self._pool, hashlib.sha256()
        choices = jax.device_put(trace.experts.astype(np.int32), pool.device)
        rates: list[float] = []
        scored: list[tuple[int, float, Stats, int]] = []
        for request in np.unique(trace.request):
            prompt, decode = (np.flatnonzero((trace.request == request) & (trace.decode == d)) for d in (False, True))
            if len(prompt):
                self._run(choices, prompt[0], len(prompt), 1)
            if not len(decode := decode[:most_tokens]):
                continue
            self._step.lower(*self._start(choices, 0, 1)).compile()
            before, traces = pool.stats(), self._traces
            x, seconds = self._run(choices, decode[0], 1, len(decode), rates)
            scored.append((len(decode), seconds, pool.stats() - before, self._traces - traces))
            digest.update(x.tobytes())
        if not scored:
            raise ValueError("the trace has no decode tokens; record one with generate --record_trace")
        tokens, times, stats, compilations = zip(*scored[-SCORED_REQUESTS:], strict=True)
        return Replayed(sum(tokens), sum(times), sum(stats, Stats()), sum(compilations), digest.hexdigest(), rates)

    def time_block(self, tokens: int, top_k: int, repeats: int = 10) -> float:
        """Seconds for one layer's call on `tokens` tokens with uniform random routing."""
        scores = np.random.default_rng(0).random((tokens * (repeats + 1), self._pool.shape.experts))
        ids = np.argsort(scores)[:, None, :top_k].astype(np.int32).repeat(self._pool.layers, axis=1)
        choices = jax.device_put(ids, self._pool.device)
        self._run(choices, 0, tokens, 1)
        return self._run(choices, tokens, tokens, repeats)[1] / repeats / self._pool.layers

    def _run(
        self, choices: jax.Array, first: int, tokens: int, steps: int, hit_rates: list[float] | None = None
    ) -> tuple[np.ndarray, float]:
        choices, x, position = self._start(choices, first, tokens)
        in_flight = Readback(position)
        counted, start = self._pool.stats(), time.perf_counter()
        with Stepper(self._pool) as stepper:
            for step in range(steps):
                with stepper.token():
                    x, position = self._step(choices, x, position)
                    in_flight.take(position)
                    while len(in_flight) > (STEPS_AHEAD if step + 1 < steps else 0):
                        np.array(in_flight.oldest())
                if hit_rates is not None and step % HIT_RATE_TOKENS == HIT_RATE_TOKENS - 1:
                    before, counted = counted, self._pool.stats()
                    hit_rates.append((counted - before).hit_rate)
            seconds = time.perf_counter() - start
        self._pool.step()
        self._pool.wait()
        return np.asarray(x), seconds

    def _start(self, choices: jax.Array, first: int, tokens: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = np.random.default_rng(first).standard_normal((tokens, self._pool.shape.hidden)).astype(self._dtype)
        return jax.block_until_ready(jax.device_put((choices, x, np.int32(first)), self._pool.device))

    def _layers(self, choices: jax.Array, x: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        self._traces += 1
        ids = jax.lax.dynamic_slice_in_dim(choices, position, len(x)).swapaxes(0, 1)
        weights = jnp.full(ids.shape[1:], 1 / ids.shape[2])
        for call, layer in enumerate(self._calls or range(len(ids))):
            total = x.astype(jnp.float32) + apply_experts(self._pool, layer, x, ids[call], weights)
            x = (total * jax.lax.rsqrt((total * total).mean(axis=-1, keepdims=True))).astype(x.dtype)
        return x, position + len(x)
