"""Runs a model's expert blocks alone at each share resident, with the NumPy callback as their peer."""

import gc

import jax.numpy as jnp

from jax_moe_offload.bench.machine import Bandwidths
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.settings import Settings
from jax_moe_offload.bench.stack import Stack, random_pool
from jax_moe_offload.bench.workload import Workload
from jax_moe_offload.models import build_decoder
from jax_moe_offload.placement import Trace

SHARES = 1.0, 0.9023
SLOW_TOKENS = 16


def run_stacks(settings: Settings, numpy_peer: bool, bandwidths: Bandwidths, report: Report) -> None:
    decoder, dtype = build_decoder(settings.open_checkpoint().config), jnp.dtype(settings.dtype or "bfloat16")
    shape = decoder.expert_shape(dtype, settings.quantize)
    trace = Workload.of(decoder, None, settings.open_trace(), settings.requests, settings.tokens).trace
    assert trace is not None
    kept = trace.request < trace.request.min() + settings.requests
    trace = Trace(trace.experts[kept], trace.request[kept], trace.decode[kept], trace.num_experts)
    shares = sorted(settings.resident or SHARES, reverse=True)
    for misses in dict.fromkeys([settings.pool_options.get("misses", "auto"), *["numpy"] * numpy_peer]):
        options = settings.pool_options | {"misses": misses}
        tokens = min(settings.tokens, SLOW_TOKENS) if misses == "numpy" else settings.tokens
        for group in [shares] if options.get("host", "all") == "all" else [[share] for share in shares]:
            gc.collect()  # The last pool's slots go back to JAX.
            with (
                report.attempt(f"misses={misses}"),
                random_pool(shape, trace.layers, resident=group[0], **options) as pool,
            ):
                stack = Stack(pool, dtype)
                for share in group:
                    if share != group[0]:
                        pool.policy.reset(trace.layers, trace.num_experts, None)
                        pool.shrink(share)
                    replayed = stack.replay(trace, tokens)
                    row = {
                        "resident": share,
                        "misses": misses,
                        "ms_per_token": replayed.ms_per_token,
                        "us_per_layer": 1e3 * replayed.ms_per_token / trace.layers,
                        "floor_us": 1e6 * trace.top_k * shape.record_bytes / bandwidths.device,
                        "misses_per_token": replayed.stats.misses / replayed.tokens,
                        "swaps_per_token": replayed.stats.swaps / replayed.tokens,
                        "compilations": replayed.compilations,
                        "sha256": replayed.sha256,
                        "stats": replayed.stats.counters(),
                    }
                    report.add("stack", row)
                del stack, pool
