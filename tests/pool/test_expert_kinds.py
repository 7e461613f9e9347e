"""Experts with no gate, the other activations, and layers of different sizes in one pool."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from support.reference import (
    HOSTS,
    NATIVE_ROUTES,
    OTHER_ACTIVATIONS,
    ROUTES,
    SOFT_CAPPED,
    Churn,
    assert_close,
    assert_same_bits,
    central_differences,
    pool_of,
    random_layer,
)

import jax_moe_offload as jmo
from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertShape

KINDS = [(name, gated) for name in OTHER_ACTIVATIONS for gated in (True, False)] + [("silu", False), ("gelu", False)]
KINDS += [(activation, True) for activation in SOFT_CAPPED]
SIZES = [(5, 40), (12, 600), (3, 130)]  # The largest is not the first, so the pool grows while it loads.


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def uneven_layers(rng, hidden=96, **options):
    return [random_layer(rng, experts, hidden, width, **options) for experts, width in SIZES]


def uneven_pool(layers, quantize=None, **options):
    pool, first = jmo.ExpertPool(**{"threads": 2, "layers": len(layers), **options}), layers[0]
    if options.get("host") == "offloaded":
        counts, widths = zip(*SIZES, strict=True)
        traits = bool(first.biases), first.activation, quantize, first.gate is not None
        pool.expect(ExpertShape(counts, first.up.shape[2], widths, first.up.dtype, *traits))
    for layer in layers:
        layer.add_to(pool, quantize=quantize)
    return pool


def as_stored(pool, index, layer):
    *gate, up, down = map(np.stack, zip(*(pool.expert_weights(index, e) for e in range(len(layer.up))), strict=True))
    return dataclasses.replace(layer, gate=gate[0] if gate else None, up=up, down=down)


def gradients(pool, layer, x, ids, weights, dy):
    return jax.vjp(lambda x, weights: jmo.apply_experts(pool, layer, x, ids, weights), x, weights)[1](dy)


@pytest.mark.parametrize(("activation", "gated"), KINDS)
def test_every_route_matches_the_reference(device, rng, activation, gated):
    layer = random_layer(rng, 6, 200, 72, "bfloat16", biases=True, activation=activation, gated=gated)
    for misses in ("cpu", "upload", "numpy"):
        with pool_of([layer], resident=0.5, misses=misses) as pool:
            for tokens in (3, 150):
                x, ids, weights = layer.inputs(rng, tokens, 3)
                assert_close(jmo.apply_experts(pool, 0, x, ids, weights), layer(x, ids, weights))


@pytest.mark.parametrize(("activation", "gated"), KINDS)
def test_gradients_match_central_differences(device, rng, activation, gated):
    layer = random_layer(rng, 4, 24, 80, biases=True, activation=activation, gated=gated)
    call = *layer.inputs(rng, 20, 3), layer.inputs(rng, 20, 3)[0]
    with pool_of([layer], slots=1) as pool:
        assert_close(jmo.apply_experts(pool, 0, *call[:3]), layer(*call[:3]))
        dx, weight_grads = gradients(pool, 0, *call)
    expected = central_differences(layer, *call)
    assert_close(dx, expected[0])
    assert_close(weight_grads.reshape(1, -1), expected[1].reshape(1, -1))


@pytest.mark.parametrize(
    ("activation", "gated", "quantize", "activations"),
    [
        ("relu2", False, None, "float"),
        ("gelu_exact", True, None, "float"),
        ("gelu_exact", False, "int4", "int8"),
        ("relu", True, "int8", "float"),
    ],
)
def test_uneven_layers_give_the_same_bits_everywhere(
    device, rng, monkeypatch, activation, gated, quantize, activations
):
    """The expected bits come from the CPU backend's portable tier, each layer in a pool of its own."""
    layers = uneven_layers(rng, dtype="bfloat16", biases=True, activation=activation, gated=gated)
    calls = [(index, *layer.inputs(rng, n, 3, "float32")) for index, layer in enumerate(layers) for n in (1, 16)]
    expected = []
    monkeypatch.setenv("JMO_CPU_TIER", "portable")
    for index, *call in calls:
        with jmo.ExpertPool(threads=1, device=jax.devices("cpu")[0], activations=activations) as pool:
            layers[index].add_to(pool, quantize=quantize)
            expected.append(np.asarray(jmo.apply_experts(pool, 0, *call)))
    for turn, (misses, host) in enumerate((route, host) for route in NATIVE_ROUTES for host in HOSTS):
        monkeypatch.setenv("JMO_CPU_TIER", core.cpu_tiers()[turn % len(core.cpu_tiers())])
        options = {"misses": misses, "host": host, "activations": activations, "slots": 10, "policy": Churn(8)}
        with uneven_pool(layers, quantize, **options) as pool:
            for call, wanted in zip(calls, expected, strict=True):
                assert_same_bits(jmo.apply_experts(pool, *call), wanted)
                pool.step()
                pool.wait()
            assert pool.stats().swaps and pool.placement().sum() == pool.placement()[pool.shape.present(3)].sum() == 10


@pytest.mark.parametrize(("gated", "quantize"), [(True, None), (False, None), (False, "int8"), (True, "int4")])
def test_uneven_layers_in_large_calls_and_backward(device, rng, gated, quantize):
    layers = uneven_layers(rng, 24, dtype="bfloat16", biases=True, activation="gelu", gated=gated)
    with uneven_pool(layers, quantize, slots=6) as pool:
        for index, layer in enumerate(layers):
            stored, (x, ids, weights) = as_stored(pool, index, layer), layer.inputs(rng, 100, 2)
            ids[0] = [len(layer.up), 0]  # Another layer may have an expert with this id.
            y = jmo.apply_experts(pool, index, x, ids, weights)
            assert_close(y.reshape(1, -1), stored(x, ids, weights).reshape(1, -1))
            call = x[:5].astype(np.float32), ids[:5], weights[:5], x[5:10].astype(np.float32)
            assert_close(jmo.apply_experts(pool, index, *call[:3]), stored(*call[:3]))
            for found, wanted in zip(gradients(pool, index, *call), central_differences(stored, *call), strict=True):
                assert_close(found.reshape(1, -1), wanted.reshape(1, -1))
        pool.wait()
        assert not pool.stats().usage[~pool.shape.present(3)].any()


@pytest.mark.parametrize("misses", ROUTES)
def test_a_traced_layer_has_its_own_size(device, rng, misses):
    layers = uneven_layers(rng)
    x, ids, weights = layers[1].inputs(rng, 4, 6)
    with uneven_pool(layers, resident=0.5, misses=misses) as pool:
        each = jax.lax.map(lambda layer: jmo.apply_experts(pool, layer, x, ids, weights), np.arange(3))
        assert_close(each, np.stack([layer(x, ids, weights) for layer in layers]))


def test_only_what_exists_takes_memory(rng):
    layers = uneven_layers(rng, 64, gated=False)
    with uneven_pool(layers, resident=1.0) as pool:
        assert pool.plan.experts == pool.plan.slots == pool.placement().sum() == 20
        assert pool.plan.record_bytes == 2 * 64 * 640 * 4
        assert pool.plan.host_bytes == pytest.approx(2 * 64 * 4 * (5 * 64 + 12 * 640 + 3 * 192), abs=20)
        assert_same_bits(pool.expert_weights(2, 1)[0], layers[2].up[1])
        with pytest.raises(IndexError, match="no expert 3 of layer 2"):
            pool.expert_weights(2, 3)


@pytest.mark.parametrize("policy", ["adaptive", "threshold", "lru"])
def test_modules_policies_and_profiles_follow_each_layers_size(rng, tmp_path, policy):
    layers = uneven_layers(rng, gated=False, activation="relu")
    x = layers[0].inputs(rng, 1, 1)[0]
    with uneven_pool(layers, slots=9, policy=policy) as pool:
        blocks = [jmo.MoE(pool, index, top_k=2, rngs=nnx.Rngs(index)) for index in range(3)]
        assert [block.router_logits(x).shape for block in blocks] == [(1, 5), (1, 12), (1, 3)]
        twin = jmo.linen.MoE(pool, 2, top_k=2)
        assert twin.init(jax.random.key(0), x)["params"]["router"].shape == (3, 96)
        for _ in range(12):
            for block, layer in zip(blocks, layers, strict=True):
                assert_close(block(x), layer(x, *block.route(x)))
            pool.step()
            pool.wait()
        used = pool.stats().usage > 0
        pool.save_profile(tmp_path / "profile.json")
        with pytest.raises(ValueError, match=r"\[3, 5, 12\] experts"):
            jax.vmap(lambda layer: jmo.MoE(pool, layer, top_k=2, rngs=nnx.Rngs(0)).router[...])(np.arange(3))
    with uneven_pool(layers, slots=6, profile=tmp_path / "profile.json") as pool:
        np.testing.assert_array_equal(pool.placement(), used)


@pytest.mark.parametrize("host", ["all", "disk"])
def test_a_larger_layer_that_fails_leaves_the_pool_as_it_was(rng, host):
    small, large, _ = uneven_layers(rng)
    large.up[7, 0, 0] = np.inf
    with jmo.ExpertPool(resident=0.5, host=host) as pool:
        small.add_to(pool, quantize="int8")
        small.add_to(pool, quantize="int8")
        with pytest.raises(ValueError, match=r"infinit|finite"):
            large.add_to(pool, quantize="int8")
        assert (pool.layers, pool.shape.experts, pool.shape.width) == (2, 5, 40)
        call = small.inputs(rng, 2, 3)
        assert_close(jmo.apply_experts(pool, 1, *call), as_stored(pool, 0, small)(*call))


def test_what_cannot_share_a_pool_is_refused(rng):
    small, large, _ = uneven_layers(rng)
    with jmo.ExpertPool(resident=0.5, host="offloaded") as pool:
        small.add_to(pool)
        with pytest.raises(ValueError, match=r"pool\.expect"):
            large.add_to(pool)
        with pytest.raises(ValueError, match="with no gate"):
            dataclasses.replace(small, gate=None).add_to(pool)
        with pytest.raises(ValueError, match="gate_bias is given for experts with no gate"):
            pool.add_layer(None, small.up, small.down, layout="out_in", gate_bias=small.up[:, :, 0])
        with pytest.raises(ValueError, match="offset"):
            pool.add_layer(None, small.up, small.down, layout="out_in", activation="clamped_silu")
        assert pool.layers == 1
