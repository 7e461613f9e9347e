"""Runs a model's expert blocks alone at each share resident, with the NumPy callback as their peer."""

import gc

import jax.numpy as jnp

from jax_moe_offload.bench.floors import with_floor
from jax_moe_offload.bench.report import Report
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import GPU_SHARES, SLOW_TOKENS, Settings
from jax_moe_offload.bench.stack import Replayed, Stack, random_pool, shrink_cold
from jax_moe_offload.loading.setup import default_activations
from jax_moe_offload.native.hardware import Bandwidths
from jax_moe_offload.placement import Trace


def run_stacks(settings: Settings, numpy_peer: bool, bandwidths: Bandwidths, report: Report) -> None:
    work, dtype = settings.workload(text=False), jnp.dtype(settings.dtype or "bfloat16")
    shape, trace = work.decoder.expert_shape(dtype, settings.quantize), work.trace
    assert trace is not None
    kept = trace.request < int(trace.request.min()) + settings.requests
    trace = Trace(trace.experts[kept], trace.request[kept], trace.decode[kept], trace.num_experts)
    activations = default_activations(settings.open_checkpoint(), settings.quantize_dense)
    for misses in dict.fromkeys([settings.pool_options.get("misses", "auto"), *["numpy"] * numpy_peer]):
        options = {"activations": activations} | settings.pool_options | {"misses": misses}
        tokens = min(settings.tokens, SLOW_TOKENS) if misses == "numpy" else settings.tokens
        for shares in settings.loads(sorted(settings.resident or GPU_SHARES[:2], reverse=True)):
            gc.collect()  # The last pool's slots go back to JAX.
            with (
                report.attempt(f"misses={misses}"),
                random_pool(shape, len(work.decoder.sparse_mlps), resident=shares[0], **options) as pool,
            ):
                stack = Stack(pool, dtype, work.decoder.pool_layers)
                layer_bytes = trace.top_k * pool.shape.record_bytes
                for share in shares:
                    if share != shares[0]:
                        shrink_cold(pool, share, options.get("profile"))
                    row = {"resident": share, "misses": misses, "bytes_per_layer": layer_bytes}
                    row |= _row(stack.replay(trace, tokens), trace.layers)
                    report.add("stack", with_floor("stack", row, bandwidths))
                del stack, pool


def _row(replayed: Replayed, layers: int) -> Row:
    return {
        "ms_per_token": replayed.ms_per_token,
        "us_per_layer": 1e3 * replayed.ms_per_token / layers,
        "misses_per_token": replayed.stats.misses / replayed.tokens,
        "swaps_per_token": replayed.stats.swaps / replayed.tokens,
        "compilations": replayed.compilations,
        "sha256": replayed.sha256,
        "stats": replayed.stats.counters(),
    }
