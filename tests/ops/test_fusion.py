"""A program gives the same bits whether its native operations are joined into chains or not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.packings import random_tiled
from support.reference import assert_same_bits

from jax_moe_offload import native
from jax_moe_offload.native.chain import Chain, Link, Role, View, chain_p
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.activate import activate
from jax_moe_offload.ops.fusion import fuse
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.norm import Norm, Residual, add_norm
from jax_moe_offload.ops.route import route
from jax_moe_offload.ops.router import Routing
from jax_moe_offload.ops.tiled import describe_bands


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize(("between", "chains"), [(lambda y: y[None][0], 1), (jnp.tanh, 6), (lambda y: y.T.T, 6)])
def test_chains_keep_the_bits(runtime, tokens, between, chains):
    def layers(handle, x, scales, matrices):
        own, stream, kept = Runtime(runtime.gpu, handle), Residual(x), []
        for layer in range(6):
            total, normed = add_norm(stream, Norm(scales[layer], 1e-6), scales.dtype, own)
            stream = Residual(total, (between(linear(normed, matrices[layer], own)),))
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


@pytest.mark.parametrize(("tokens", "normed_term"), [(1, False), (3, False), (1, True)])
@pytest.mark.parametrize(
    ("bands", "columns", "dtype"),
    [({"bfloat16": 40, "int8": 70}, 2048, "bfloat16"), ({"q4_k": 48}, 768, "float32"), ({"q8_0": 33}, 320, "float16")],
)
def test_a_norm_inside_a_packed_layer_keeps_the_bits(runtime, tokens, normed_term, bands, columns, dtype):
    def layer(handle, x, term, scale, matrix):
        own, stream = (
            Runtime(runtime.gpu, handle),
            Residual(x, (term,), norm=Norm(scale, 1e-6) if normed_term else None),
        )
        total, normed = add_norm(stream, Norm(scale, 1e-6, 1.0), dtype, own)
        return linear(normed, matrix, own), normed, total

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


@pytest.mark.parametrize(("tokens", "second"), [(1, {"q6_k": 50, "bfloat16": 3}), (2, {"q6_k": 50}), (1, None)])
def test_layers_with_one_input_share_a_kernel_and_keep_the_bits(runtime, tokens, second):
    def layers(handle, x, scale, matrices):
        own = Runtime(runtime.gpu, handle)
        _, normed = add_norm(Residual(x), Norm(scale, 1e-6), scale.dtype, own)
        return [linear(normed, matrix, own) for matrix in matrices]

    rng = np.random.default_rng(0)
    x, scale, plain = (rng.standard_normal(shape, np.float32) for shape in ((tokens, 512), 512, (24, 512)))
    matrices = [
        random_tiled(rng, bands, 512, "bfloat16", int8_activations=True)[0] if bands else plain.astype(jnp.bfloat16)
        for bands in ({"int8": 70}, second, {"iq2_s": 16})
    ]
    inputs = runtime.handle, x, scale.astype(jnp.bfloat16), matrices
    traced = jax.make_jaxpr(layers)(*inputs)
    fused = fuse(traced.jaxpr)
    assert deferred_in(fused) == ["add_norm", "linear"]
    found = jax.jit(lambda *inputs: jax.core.eval_jaxpr(fused, traced.consts, *inputs))(*jax.tree.leaves(inputs))
    for result, expected in zip(found, jax.jit(layers)(*inputs), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("reads", "deferred"), [("x", ["activate", "route"]), ("the activation", ["route"]), ("other ids", [])]
)
def test_the_experts_take_in_only_what_their_first_kernel_can_run(reads, deferred, monkeypatch):
    monkeypatch.setattr(native, "has_cuda", lambda: True)

    def block(handle, x, projected, choices, other_ids):
        runtime = Runtime(True, handle)
        inner = activate(projected, "silu", 8, 64, False, x.dtype, runtime)
        ids, weights = route(Routing(2), 8, projected, None, choices, 0, runtime)
        x, ids = inner if reads == "the activation" else x, other_ids if reads == "other ids" else ids
        return runtime.call("experts", inputs={"x": x, "ids": ids, "weights": weights}, results={"y": x}), inner

    ids, floats = np.zeros((1, 2), np.int32), np.zeros((1, 136), np.float32)
    traced = jax.make_jaxpr(block)(ids[0], floats[:, :64], floats, ids[None], ids)
    assert deferred_in(fuse(traced.jaxpr)) == deferred


@pytest.mark.parametrize(("role", "chains"), [("inputs", 1), ("early", 2), ("weights", 2), ("state", 2)])
def test_a_chain_computes_nothing_that_a_later_kernel_reads_before_its_wait(role, chains):
    def two(handle, x):
        runtime = Runtime(True, handle)
        length = runtime.call("count", inputs={"x": x}, results={"length": x})["length"]
        return runtime.call("read", **{role: {"length": length[None]}}, results={"y": x})["y"]

    traced = jax.make_jaxpr(two)(np.zeros(1, np.int32), np.zeros(4, np.int32))
    assert sum(equation.primitive is chain_p for equation in fuse(traced.jaxpr).eqns) == chains


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"early": {"ids": np.zeros(2, np.int32)}}, "take_rows takes input:ids, which its call does not declare"),
        ({"inputs": {"rows_wanted": np.zeros(2, np.int32)}}, "take_rows takes input:ids"),
        ({"inputs": {"ids": np.zeros(2, np.float32)}}, "wrong dtype"),
    ],
)
def test_a_call_that_disagrees_with_its_kernel_is_refused(runtime, declared, message):
    matrix, rows = np.zeros((4, 64), np.float32), {"rows": jax.ShapeDtypeStruct((2, 1, 64), np.float32)}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        settings = {"matrix_bands": describe_bands(matrix), "scale": 1.0}
        np.asarray(runtime.call("take_rows", **declared, weights={"matrix": matrix}, results=rows, **settings)["rows"])


def deferred_in(jaxpr):
    chains = [equation.params["chain"] for equation in jaxpr.eqns if equation.primitive is chain_p]
    return [link.operation for chain in chains for link in chain.links if link.deferred]


@pytest.mark.parametrize(("deferred", "independent"), [(False, False), (True, False), (False, True)])
def test_memory_is_reused_unless_a_link_may_still_be_running(deferred, independent):
    def link(operands, result, **fields):
        views = ({name: View(name, (64,), np.dtype("float32")) for name in names} for names in (operands, result))
        return Link("any", dict.fromkeys(operands, Role.INPUT) | {result: Role.RESULT}, *views, **fields)

    links = link("x", "a"), link("a", "b", deferred=deferred), link("x", "c", independent=independent), link("bc", "y")
    offsets, size = Chain(("x",), links, tuple(links[-1].results.values()))._workspace({"x": 0, "y": 1})
    overlap = deferred or independent
    assert (offsets["a"] != offsets["c"], size) == (overlap, 256 * (2 + overlap))
