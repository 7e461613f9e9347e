"""A program gives the same bits whether its native operations are joined into chains or not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.packings import random_tiled
from support.reference import assert_same_bits

from jax_moe_offload.native.chain import Chain, Link, View, chain_p
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.activate import activate
from jax_moe_offload.ops.fusion import fuse
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.norm import Residual, add_norm
from jax_moe_offload.ops.route import route
from jax_moe_offload.ops.router import Routing


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize(("between", "chains"), [(lambda y: y[None][0], 1), (jnp.tanh, 6), (lambda y: y.T.T, 6)])
def test_chains_keep_the_bits(runtime, tokens, between, chains):
    def layers(handle, x, scales, matrices):
        own, stream, kept = Runtime(runtime.gpu, handle), Residual(x), []
        for layer in range(6):
            normed = add_norm(stream, scales[layer], 1e-6, 0.0, scales.dtype, own)
            stream = stream.add(between(linear(normed, matrices[layer], own)))
            kept.append(normed.reshape(-1))
        return kept[1], stream.x, *stream.terms

    rng = np.random.default_rng(0)
    x, scales, matrices = (rng.standard_normal(shape, np.float32) for shape in ((tokens, 512), (6, 512), (6, 512, 512)))
    inputs = runtime.handle, x, scales.astype(jnp.bfloat16), matrices.astype(jnp.bfloat16)
    traced = jax.make_jaxpr(layers)(*inputs)
    fused = fuse(traced.jaxpr)
    assert sum(equation.primitive is chain_p for equation in fused.eqns) == chains
    found = jax.jit(lambda *inputs: jax.core.eval_jaxpr(fused, traced.consts, *inputs))(*inputs)
    for result, expected in zip(found, jax.jit(layers)(*inputs), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("bands", "columns", "dtype"),
    [({"bfloat16": 40, "int8": 70}, 2048, "bfloat16"), ({"q4_k": 48}, 768, "float32"), ({"q8_0": 33}, 320, "float16")],
)
def test_a_norm_inside_a_packed_layer_keeps_the_bits(runtime, tokens, bands, columns, dtype):
    def layer(handle, x, term, scale, matrix):
        own, stream = Runtime(runtime.gpu, handle), Residual(x).add(term)
        normed = add_norm(stream, scale, 1e-6, 1.0, dtype, own)
        return linear(normed, matrix, own), normed, stream.x

    rng = np.random.default_rng(0)
    (x, term), scale = rng.standard_normal((2, tokens, columns), np.float32), rng.standard_normal(columns)
    matrix, _ = random_tiled(rng, bands, columns, dtype, int8_activations=True)
    inputs = runtime.handle, x, term, scale.astype(jnp.dtype(dtype)), matrix
    traced = jax.make_jaxpr(layer)(*inputs)
    fused = fuse(traced.jaxpr)
    assert deferred_in(fused) == ["add_norm"]
    found = jax.jit(lambda *inputs: jax.core.eval_jaxpr(fused, traced.consts, *inputs))(*jax.tree.leaves(inputs))
    for result, expected in zip(found, jax.jit(layer)(*inputs), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("reads", "deferred"), [("x", ["activate", "route"]), ("the activation", ["route"]), ("other ids", [])]
)
def test_the_experts_take_in_only_what_their_first_kernel_can_run(reads, deferred):
    def block(handle, x, projected, choices, other_ids):
        runtime = Runtime(True, handle)
        inner = activate(projected, "silu", 8, 64, False, x.dtype, runtime)
        ids, weights = route(Routing(2), 8, projected, None, choices, 0, runtime)
        operands = inner if reads == "the activation" else x, other_ids if reads == "other ids" else ids, weights
        return runtime.call("experts", jax.ShapeDtypeStruct(x.shape, x.dtype), operands), inner

    ids, floats = np.zeros((1, 2), np.int32), np.zeros((1, 136), np.float32)
    traced = jax.make_jaxpr(block)(ids[0], floats[:, :64], floats, ids[None], ids)
    assert deferred_in(fuse(traced.jaxpr)) == deferred


def deferred_in(jaxpr):
    chains = [equation.params["chain"] for equation in jaxpr.eqns if equation.primitive is chain_p]
    return [link.operation for chain in chains for link in chain.links if link.deferred]


@pytest.mark.parametrize(("deferred", "independent"), [(False, False), (True, False), (False, True)])
def test_memory_is_reused_unless_a_link_may_still_be_running(deferred, independent):
    def link(operands, result, **fields):
        views = [View(name, (64,), np.dtype("float32")) for name in operands + result]
        return Link("any", tuple(views[:-1]), (views[-1],), {}, **fields)

    links = link("x", "a"), link("a", "b", deferred=deferred), link("x", "c", independent=independent), link("bc", "y")
    offsets, size = Chain(("x",), links, links[-1].results)._workspace({"x": 0, "y": 1})
    overlap = deferred or independent
    assert (offsets["a"] != offsets["c"], size) == (overlap, 256 * (2 + overlap))
