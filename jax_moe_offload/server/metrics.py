"""The server's counters, and the engine's and the pool's, for Prometheus."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jax_moe_offload.generation import LLM
from jax_moe_offload.streams import Tally

_SECONDS = 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250
_SPEEDS = 1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 200, 300, 500


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("jmo_requests", "Requests that have ended.", ["route", "status"], registry=registry)
        self.open = Gauge("jmo_requests_open", "Places taken, of --max_requests.", registry=registry)
        self._tokens = Counter("jmo_tokens", "Tokens of requests that have ended.", ["kind"], registry=registry)
        self._first_token = Histogram(
            "jmo_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )
        self._speed = Histogram("jmo_tokens_per_second", "Each answer's decoding.", buckets=_SPEEDS, registry=registry)

    def watch(self, llm: LLM) -> None:
        self._registry.register(_ModelCollector(llm))

    def observe(self, answers: Iterable[Tally], prepared_seconds: float) -> None:
        """An answer that was cancelled, or that failed, counts as far as it came."""
        for answer in answers:
            self._tokens.labels("prompt").inc(answer.read)
            self._tokens.labels("cached").inc(answer.cached)
            self._tokens.labels("generated").inc(answer.written)
            self._tokens.labels("drafted").inc(answer.drafted)
            self._tokens.labels("accepted").inc(answer.accepted)
            if answer.written:
                self._first_token.observe(prepared_seconds + answer.prompt_seconds)
            if answer.tokens_per_second:
                self._speed.observe(answer.tokens_per_second)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _ModelCollector(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        activity, stats = self._llm.activity(), self._llm.pool.stats()
        yield GaugeMetricFamily("jmo_requests_running", "Sequences in prefill or decode.", activity.running)
        yield GaugeMetricFamily("jmo_requests_waiting", "Sequences in the engine's queue.", activity.waiting)
        yield CounterMetricFamily("jmo_expert_hits", "Choices of a resident expert.", stats.hits)
        yield CounterMetricFamily("jmo_expert_misses", "Choices of an expert without a slot.", stats.misses)
        yield GaugeMetricFamily("jmo_expert_hit_rate", "The share of hits since the start.", stats.hit_rate)
        yield CounterMetricFamily("jmo_expert_swaps", "Experts that gained a slot.", stats.swaps)
