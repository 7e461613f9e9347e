"""An adapter's term in a dense layer. On a GPU it is part of the layer's own operation."""

import jax
import numpy as np
import pytest
from support.operations import exact, normal, on_gpu, run
from support.packings import random_tiled
from support.reference import assert_close, assert_same_bits

from jax_moe_offload.engine.compiler import GPU_OPTIONS
from jax_moe_offload.native.chain import chain_p
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.fusion import fuse
from jax_moe_offload.ops.linear import Affine, LowRank
from jax_moe_offload.ops.norm import Norm, Residual, add_norm


def adapted(rng, bands, columns, rank, bias=False, **options):
    """`bands` are a packed matrix's, or the rows of a plain one."""
    if isinstance(bands, int):
        matrix = normal(rng, bands, columns, dtype="bfloat16")
    else:
        matrix, _ = random_tiled(rng, bands, columns, "bfloat16", int8_activations=True, **options)
    rows = matrix.shape[0]
    adapter = LowRank(normal(rng, rank, columns), normal(rng, rows, rank))
    return Affine(matrix, normal(rng, rows) if bias else None, adapter)


@pytest.mark.batch_invariance
@pytest.mark.parametrize(
    ("bands", "columns", "rank", "options"),
    [
        (70, 2368, 16, {"bias": True}),
        ({"q4_k": 70, "bfloat16": 3}, 768, 48, {"bias": True}),
        ({"q4_k": 16}, 768, 16, {"input_order": (0, 2, 5, 1, 4, 3)}),
        ({"q4_k": 16}, 768, 16, {"input_order": (1, 3, 0, 2)}),
        ({"int8": 5}, 50, 16, {}),
        ({"q8_0": 33}, 9280, 32, {}),
    ],
)
def test_the_term_is_added_with_the_same_bits_in_any_batch(runtime, rng, bands, columns, rank, options):
    layer, x = adapted(rng, bands, columns, rank, **options), normal(rng, 70, columns, dtype="bfloat16")

    def call(runtime, layer, x):
        return [[own(x[:n], runtime) for own in (layer, layer._replace(adapter=None))] for n in (1, 3, 16, 50, 70)]

    # As the engine compiles it. Where no kernel reorders x, the adapter is XLA's, which by default tunes each product.
    found = run(runtime, call, layer, x, gpu_options=GPU_OPTIONS)
    term = exact(x) @ exact(layer.adapter.down).T @ exact(layer.adapter.up).T
    for y, bare in found:
        assert_close(y, exact(bare) + term[: len(y)])
    for y, _ in found[:2]:
        assert_same_bits(y, found[2][0][: len(y)])


@on_gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_chain_of_adapted_layers_keeps_the_bits_at_every_replay(runtime, rng, packed):
    """The wide layers have more blocks than a GPU holds at once. A value left from the last call would show."""

    def layers(handle, x, scale, wide, beside, narrow):
        own, stream, kept = Runtime(True, handle), Residual(x), []
        for _ in range(3):
            total, normed = add_norm(stream, Norm(scale, 1e-6), scale.dtype, own)
            kept += [layer(normed, own) for layer in (wide, beside)]
            stream = Residual(total, (narrow(normed, own),))
        return *kept, *stream.terms

    sizes = (20000, 16), (24, 32), (2048, 16)
    weights = [adapted(rng, {"int8": rows} if packed else rows, 2048, rank) for rows, rank in sizes]
    scale, weights = normal(rng, 2048, dtype="bfloat16"), jax.device_put(weights, runtime.handle.sharding)
    traced = jax.make_jaxpr(layers)(runtime.handle, normal(rng, 1, 2048), scale, *weights)
    fused = fuse(traced.jaxpr)
    assert sum(equation.primitive is chain_p for equation in fused.eqns) == 1
    chained, apart = jax.jit(lambda *inputs: jax.core.eval_jaxpr(fused, traced.consts, *inputs)), jax.jit(layers)
    for x in normal(rng, 20, 2, 2048):
        found = chained(runtime.handle, x[:1], scale, *jax.tree.leaves(weights))
        for result, expected in zip(found, apart(runtime.handle, x, scale, *weights), strict=True):
            assert np.isfinite(result).all()
            assert_same_bits(result, np.asarray(expected)[:1])


def test_blanks_end_the_workspace_and_share_no_memory(monkeypatch):
    def three(handle, x):
        runtime = Runtime(True, handle)
        for _ in range(3):
            x = runtime.call("any", inputs={"x": x}, results={"y": x}, blanks={"inner": x})["y"]
        return x

    (equation,) = fuse(jax.make_jaxpr(three)(np.zeros(1, np.int32), np.zeros(8, np.float32)).jaxpr).eqns
    chain = equation.params["chain"]
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda _, results, **__: lambda *_, **given: [given, results[-1], None])
    given, workspace = chain.custom_call(None, None)
    offsets = [given[f"{index}.views"][-4] for index in range(3)]
    assert offsets == [512, 768, 1024] and (workspace.size, given["blank_bytes"]) == (1280, 768)
