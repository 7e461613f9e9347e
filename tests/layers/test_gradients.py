"""Gradients through frozen experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.packings import random_packed
from support.reference import (
    ACTIVATIONS,
    HOSTS,
    ROUTES,
    Churn,
    Layer,
    assert_close,
    assert_same_bits,
    central_differences,
    pool_of,
    random_layer,
)

import jax_moe_offload as jmo


def gradients(pool, x, ids, weights, dy):
    return jax.vjp(lambda x, weights: jmo.apply_experts(pool, 0, x, ids, weights), x, weights)[1](dy)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("bfloat16", None), ("float32", "int4")])
def test_matches_central_differences(device, activation, dtype, quantize):
    rng = np.random.default_rng(0)
    layer = random_layer(rng, 4, 70, 80, dtype, biases=True, activation=activation)
    x, ids, weights = layer.inputs(rng, 150, 3)
    ids[0], ids[1, 1] = [2, 2, 1], -1
    dy = layer.inputs(rng, 150, 3)[0]
    with jmo.ExpertPool(slots=1, threads=2) as pool:
        layer.add_to(pool, quantize=quantize)
        stored = map(np.stack, zip(*(pool.expert_weights(0, e) for e in range(4)), strict=True))
        expected = central_differences(Layer(*stored, layer.biases, activation), x, ids, weights, dy)
        dx, weight_grads = gradients(pool, x, ids, weights, dy)
    assert_close(dx, expected[0])
    assert_close(weight_grads.reshape(1, -1), expected[1].reshape(1, -1))


@pytest.mark.parametrize(
    "packings", [("iq1_s", "iq2_xxs", "iq3_s"), ("iq1_m", "iq2_xs", "q2_0"), ("iq2_s", "nvfp4_blocks", "iq3_xxs")]
)
def test_packed_experts_have_the_gradients_of_their_weights(device, packings):
    rng = np.random.default_rng(0)
    packed, decoded = zip(*(random_packed(rng, packing, 2, 256, 256) for packing in packings), strict=True)
    layer = Layer(*decoded)
    call = (*layer.inputs(rng, 5, 2), layer.inputs(rng, 5, 2)[0])
    with jmo.ExpertPool(slots=1, threads=2) as pool, pool_of([layer], slots=1) as plain:
        pool.add_layer(*packed, layout="out_in")
        jax.tree.map(assert_close, gradients(pool, *call), jax.tree.map(np.asarray, gradients(plain, *call)))


def test_placement_changes_no_bit_and_a_gradient_is_not_usage(device):
    rng = np.random.default_rng(1)
    layer = random_layer(rng, 24)
    call, found = (*layer.inputs(rng, 9, 4), layer.inputs(rng, 9, 4)[0]), []
    for index, misses in enumerate(ROUTES):
        seen = []
        with pool_of([layer], slots=8 * index, misses=misses, host=HOSTS[index % 3], policy=Churn()) as pool:
            pool.observers.append(seen.append)
            pool.step()
            found.append(jax.block_until_ready(gradients(pool, *call)))
            pool.wait()
            assert pool.stats().hits + pool.stats().misses == sum(len(usage.expert) for usage in seen) == 36
    for other in found[1:]:
        jax.tree.map(assert_same_bits, other, found[0])


def test_router_and_adapter_train_as_around_plain_experts(device):
    rng = np.random.default_rng(2)
    layer = random_layer(rng, 6, 32, 16)
    router, adapter, x = (rng.standard_normal(shape, np.float32) / 3 for shape in [(6, 32), (32, 32), (2, 5, 32)])

    def plain(router, x):
        best, ids = jax.lax.top_k(x @ router.T, 2)
        gate, up, down = (jnp.asarray(m)[ids] for m in (layer.gate, layer.up, layer.down))
        hidden = jax.nn.silu(jnp.einsum("tkih,th->tki", gate, x)) * jnp.einsum("tkih,th->tki", up, x)
        return jnp.einsum("tk,tkhi,tki->th", jax.nn.softmax(best), down, hidden)

    with jmo.ExpertPool(slots=2) as pool, jax.default_matmul_precision("highest"):
        moe = jmo.MoE.from_arrays(router, layer.gate, layer.up, layer.down, layout="out_in", top_k=2, pool=pool)
        graph, params, rest = nnx.split(moe, nnx.Param, ...)

        def per_example(block, params):
            loss = jax.grad(lambda params, adapter, x: (block(params, x @ adapter) ** 2).sum(), (0, 1))
            return jax.tree.leaves(jax.jit(jax.vmap(loss, (None, None, 0)))(params, adapter, x))

        found = per_example(lambda params, x: nnx.merge(graph, params, rest)(x), params)
        for ours, theirs in zip(found, per_example(plain, router), strict=True):
            assert_close(ours.reshape(2, -1), np.asarray(theirs, np.float64).reshape(2, -1))


def test_what_cannot_be_differentiated_raises(device):
    rng = np.random.default_rng(3)
    layer = random_layer(rng)
    x, ids, weights = layer.inputs(rng, 2, 2)
    with pool_of([layer]) as pool:

        def loss(x):
            return jmo.apply_experts(pool, 0, x, ids, weights).sum()

        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(loss, (x,), (x,))
        with pytest.raises(ValueError, match="cannot be differentiated"):
            jax.grad(lambda x: jax.grad(loss)(x).sum())(x)
