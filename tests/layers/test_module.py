"""`MoE` and `Routing`, held to a float64 router written with loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.reference import DTYPES, ROUTES, Layer, assert_close, assert_same_bits, pool_of, random_layer
from support.routers import ROUTINGS, draw_router, logits_of, route

import jax_moe_offload as jmo


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_from_arrays(device, rng, layout, dtype):
    """Every matrix is square, so only the values can show a missed transpose."""
    layer = random_layer(rng, 12, 12, 12, dtype, biases=True, activation="gelu")
    router, x = draw_router(rng, layer), layer.inputs(rng, 5, 3)[0]
    arrays = [router, layer.gate, layer.up, layer.down]
    arrays = [jnp.asarray(a.swapaxes(-1, -2)) for a in arrays] if layout == "in_out" else arrays
    with jmo.ExpertPool(slots=5, threads=2) as pool:
        moe = jmo.MoE.from_arrays(*arrays, layout=layout, top_k=3, pool=pool, activation="gelu", **layer.biases)
        y = nnx.jit(jmo.MoE.__call__)(moe, x)
        assert y.dtype == dtype
        assert_close(y, layer(x, *route(logits_of(x, router), 3)))
        for expert in range(12):
            for found, given in zip(moe.expert_weights(expert), (layer.gate, layer.up, layer.down), strict=True):
                assert_same_bits(found, given[expert])


def test_the_callers_arrays_are_copied(device, rng):
    layer = random_layer(rng)
    router, x = draw_router(rng, layer), layer.inputs(rng, 5, 2)[0]
    expected = layer(x, *route(logits_of(x, router), 2))
    with jmo.ExpertPool(slots=3, threads=2) as pool:
        moe = jmo.MoE.from_arrays(router, layer.gate, layer.up, layer.down, layout="out_in", top_k=2, pool=pool)
        for array in (router, layer.gate, layer.up, layer.down):
            array[:] = np.nan
        assert_close(jax.jit(moe.__call__)(x), expected)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_variants(device, rng, name, biased):
    layer = random_layer(rng, experts=16)
    router, x = draw_router(rng, layer), layer.inputs(rng, 9, 3)[0]
    router_bias, choice_bias = rng.normal(0, 0.3, (2, 16)).astype(np.float32) if biased else (None, None)
    expected = route(logits_of(x, router) + (router_bias if biased else 0), 3, choice_bias, **ROUTINGS[name])
    with pool_of([layer], slots=6) as pool:
        moe = jmo.MoE(
            pool, 0, top_k=3, router=router, router_bias=router_bias, choice_bias=choice_bias, **ROUTINGS[name]
        )
        (ids, weights), y = jax.jit(lambda x: (moe.route(x), moe(x)))(x)
        np.testing.assert_array_equal(ids, expected[0])
        np.testing.assert_allclose(weights, expected[1], rtol=1e-5)
        assert_close(y, layer(x, *expected))


@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (32, 32), (60, 4), (256, 8), (257, 8), (1024, 32), (1024, 33), (1025, 8)]
)
def test_top_k_equals_laxs_with_ties(device, rng, experts, top_k):
    """On a GPU this is the kernel, up to 1,024 experts and 32 choices."""
    logits = rng.standard_normal((4, 5, experts)).astype(np.float32)
    logits[1] = rng.integers(-3, 4, logits[1].shape)
    logits[2] = np.float32([-7, 0, 1e30, -1e30, 1e-30])[:, None]
    logits[3, :, 1:] = np.where(rng.random((5, experts - 1)) < 0.98, -np.inf, logits[3, :, 1:])
    best, expected = jax.lax.top_k(logits, top_k)
    np.testing.assert_array_equal(expected, np.argsort(-logits, kind="stable")[..., :top_k])
    for routing in (jmo.Routing(top_k), jax.vmap(jmo.Routing(top_k))):
        ids, weights = jax.jit(routing)(logits)
        np.testing.assert_array_equal(ids, expected)
        np.testing.assert_allclose(weights, jax.nn.softmax(best), rtol=1e-5)


@pytest.mark.parametrize("name", ["default", "groups"])
def test_a_nan_token_gives_nan_and_spares_the_others(device, rng, name):
    layer = random_layer(rng, experts=16)
    router, x = draw_router(rng, layer), layer.inputs(rng, 4, 3)[0]
    expected = layer(x, *route(logits_of(x, router), 3, **ROUTINGS[name]))
    x[1], x[2] = np.nan, -np.nan
    with pool_of([layer], slots=6) as pool:
        moe = jmo.MoE(pool, 0, top_k=3, router=router, **ROUTINGS[name])
        y = np.asarray(jax.jit(moe.__call__)(x, np.array([True, True, False, True])))
    assert np.isnan(y[1]).all() and not y[2].any()
    assert_close(y[::3], expected[::3])


@pytest.mark.parametrize("name", ["default", "softmax over all", "groups"])
def test_the_routers_gradient_matches_differences(device, rng, name):
    logits, direction = rng.standard_normal((2, 6, 16)).astype(np.float32)
    cotangent = rng.standard_normal((6, 3)).astype(np.float32)
    routing = jmo.Routing(3, **ROUTINGS[name])
    gradient = jax.jit(jax.grad(lambda logits: (routing(logits)[1] * cotangent).sum()))(logits)
    ahead, behind = (route(logits + h * direction.astype(np.float64), 3, **ROUTINGS[name])[1] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(np.vdot(gradient, direction), np.vdot(ahead - behind, cotangent) / 2e-6, rtol=1e-4)


@pytest.mark.parametrize("slots", [0, 3, 8])
@pytest.mark.parametrize("misses", ROUTES)
def test_the_scale_is_applied_once_beside_a_shared_expert(device, rng, misses, slots):
    layer, shared = random_layer(rng), random_layer(rng)
    router, x = draw_router(rng, layer), layer.inputs(rng, 3, 4)[0]
    always = np.zeros((3, 1), np.int32), np.ones((3, 1), np.float32)
    with pool_of([layer, shared], slots=2 * slots, misses=misses) as pool:
        moe = jmo.MoE(pool, 0, top_k=4, router=router, scale=2.5)
        y = jax.jit(lambda x: moe(x) + jmo.apply_experts(pool, 1, x, *always))(x)
        assert_close(y, 2.5 * layer(x, *route(logits_of(x, router), 4)) + shared(x, *always))


def test_nnx_scan_over_layers_made_under_vmap(device, rng):
    layers = [random_layer(rng) for _ in range(3)]
    x = layers[0].inputs(rng, 4, 2)[0]
    with pool_of(layers, resident=0.5) as pool:
        build = nnx.vmap(lambda layer, key: jmo.MoE(pool, layer, top_k=2, rngs=nnx.Rngs(key)))
        stack = build(jnp.arange(3), jax.random.split(jax.random.key(0), 3))
        y = nnx.jit(nnx.scan(lambda x, moe: x + moe(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry))(x, stack)
        for layer, router in zip(layers, stack.router[...], strict=True):
            x = x + layer(x, *route(logits_of(x, router), 2))
        assert_close(y, x)


def test_eval_shape_builds_and_calls_without_running(device, rng):
    with pool_of([random_layer(rng)], slots=3) as pool:
        moe = nnx.eval_shape(lambda: jmo.MoE(pool, 0, top_k=2, rngs=nnx.Rngs(0), param_dtype=jnp.bfloat16))
        graph, state = nnx.split(moe)
        assert [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)] == [((), "int32"), ((8, 128), "bfloat16")]
        x = jax.ShapeDtypeStruct((2, 7, 128), jnp.float16)
        y = jax.eval_shape(lambda state, x: nnx.merge(graph, state)(x), state, x)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        assert pool.stats() == jmo.Stats()


def test_only_the_router_is_trained(device, rng):
    with pool_of([random_layer(rng)], slots=3) as pool:
        moe = jmo.MoE(pool, 0, top_k=2, rngs=nnx.Rngs(0), router_bias=np.zeros(8), choice_bias=np.zeros(8))
    assert set(nnx.state(moe, nnx.Param)) == {"router", "router_bias"}
    assert set(nnx.state(moe)) == {"router", "router_bias", "choice_bias", "layer"}


def test_nan_in_padding_stays_out_of_the_routers_gradient(device, rng):
    layer = random_layer(rng)
    x, mask = layer.inputs(rng, 3, 2)[0], np.array([True, True, False])
    x[2] = np.nan
    with pool_of([layer], slots=3) as pool:
        moe = jmo.MoE(pool, 0, top_k=2, router=draw_router(rng, layer))
        gradient = nnx.jit(nnx.grad(lambda moe, x, mask: moe(x, mask).sum()))
        padded, bare = (gradient(moe, x[:rows], mask[:rows])["router"][...] for rows in (3, 2))
    assert np.any(bare)
    np.testing.assert_allclose(padded, bare, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_from_arrays_quantizes(device, rng):
    layer = random_layer(rng)
    router, x = draw_router(rng, layer), layer.inputs(rng, 3, 2)[0]
    arrays = router, layer.gate, layer.up, layer.down
    with jmo.ExpertPool(slots=3, threads=2) as pool:
        moe = jmo.MoE.from_arrays(*arrays, layout="out_in", top_k=2, pool=pool, quantize="int8")
        rounded = Layer(*map(np.stack, zip(*map(moe.expert_weights, range(8)), strict=True)))
        assert pool.plan.record_bytes < layer.gate[0].nbytes
        assert 0 < np.abs(rounded.gate - layer.gate).max() < 0.01
        assert_close(jax.jit(moe.__call__)(x), rounded(x, *route(logits_of(x, router), 2)))
