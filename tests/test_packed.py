"""Packed experts: every format decodes as specified, and keeps the contract."""

import jax
import ml_dtypes
import numpy as np
import pytest
from reference import HOSTS, NATIVE_ROUTES, ROUTES, Churn, Layer, assert_close, assert_same_bits, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.native import core

BLOCKS = {"int8": (1, 64), "int4": (1, 32), "fp8": (128, 128), "mxfp4": (1, 32)}
MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_packed(rng, packing, experts, rows, columns):
    """Every code at random, and the float32 weights that they stand for."""
    down, across = BLOCKS[packing]
    blocks = experts, -(-rows // down), -(-columns // across)
    codes = rng.integers(0, 256, (experts, rows, columns if "8" in packing else -(-columns // 2)), np.uint8)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(experts, rows, -1)[..., :columns]
    if packing == "fp8":
        codes[codes & 127 == 127] = 1  # The two NaNs.
    values = {
        "int8": lambda: codes.view(np.int8),
        "int4": lambda: (nibbles ^ 8).astype(int) - 8,
        "fp8": lambda: codes.view(ml_dtypes.float8_e4m3fn),
        "mxfp4": lambda: MXFP4_VALUES[nibbles],
    }[packing]().astype(np.float32)
    factors = (rng.uniform(0.5, 1.5, blocks) / values.std() / columns**0.5).astype(np.float32)
    if packing == "mxfp4":
        scales = (np.log2(factors).round() + 127).astype(np.uint8)
        factors = np.exp2(scales - 127.0)
    else:
        scales = factors = factors.astype(np.float32 if packing == "fp8" else ml_dtypes.bfloat16)
    spread = factors.astype(np.float32).repeat(down, axis=1).repeat(across, axis=2)[:, :rows, :columns]
    return jmo.Packed(packing, codes, scales), values * spread


def packed_layer(rng, packing, hidden=322, width=135):
    """Returns a function that adds it to a new pool, and its reference. The sizes leave ragged blocks."""
    sizes = (width, hidden), (width, hidden), (hidden, width)
    packed, weights = zip(*(random_packed(rng, packing, 8, *size) for size in sizes), strict=True)
    biases = random_layer(rng, 8, hidden, width, biases=True).biases

    def pool_with(**options):
        pool = jmo.ExpertPool(**{"threads": 2, **options})
        pool.add_layer(*packed, layout="out_in", **biases)
        return pool

    return pool_with, Layer(*weights, biases)


@pytest.mark.parametrize("misses", ROUTES)
@pytest.mark.parametrize("packing", BLOCKS)
def test_matches_reference_while_swaps_run(device, packing, misses):
    rng = np.random.default_rng(0)
    pool_with, layer = packed_layer(rng, packing)
    with pool_with(slots=4, misses=misses, policy=Churn(), host=HOSTS[ROUTES.index(misses) % 3]) as pool:
        for tokens, dtype in [(1, "float32"), (7, "float32"), (90, "bfloat16")] * 3:
            call = layer.inputs(rng, tokens, 3, dtype)
            assert_close(jmo.apply_experts(pool, 0, *call), layer(*call))
            pool.step()
        for expert in range(8):
            for found, wanted in zip(pool.expert_weights(0, expert), (layer.gate, layer.up, layer.down), strict=True):
                np.testing.assert_array_equal(found, wanted[expert])


@pytest.mark.parametrize("packing", BLOCKS)
def test_the_same_bits_everywhere(device, packing, monkeypatch):
    rng = np.random.default_rng(1)
    pool_with, layer = packed_layer(rng, packing, hidden=1090, width=200)
    calls = [layer.inputs(rng, tokens, 3) for tokens in (1, 16)]

    def outputs(tier, **options):
        monkeypatch.setenv("JMO_CPU_TIER", tier)
        with pool_with(**options) as pool:
            pool.wait()  # Slots go on loan, so that uploads pass through them.
            return [np.asarray(jmo.apply_experts(pool, 0, *call)) for call in calls]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = outputs("portable", slots=8, threads=1)
    variants = [(core.cpu_tiers()[0], {"slots": 4, "misses": route}) for route in NATIVE_ROUTES]
    variants += [(tier, {"slots": 0, "misses": "cpu"}) for tier in core.cpu_tiers()]
    for tier, options in variants:
        for y, wanted in zip(outputs(tier, **options), expected, strict=True):
            assert_same_bits(y, wanted)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("quantize", "error", "bytes_per_weight"), [("int8", 0.007, 1.04), ("int4", 0.085, 0.57)])
def test_quantizing_at_load(device, quantize, error, bytes_per_weight, host):
    rng = np.random.default_rng(2)
    layer = random_layer(rng, 4, 512, 256, "bfloat16")
    layer.up[0, :2] = 0
    with jmo.ExpertPool(slots=2, host=host) as pool:
        layer.add_to(pool, quantize=quantize)
        decoded = Layer(*map(np.stack, zip(*(pool.expert_weights(0, e) for e in range(4)), strict=True)))
        call = layer.inputs(rng, 5, 2, "float32")
        assert_close(jmo.apply_experts(pool, 0, *call), decoded(*call))
        assert pool.plan.record_bytes <= bytes_per_weight * 3 * 512 * 256
    for name in ("gate", "up", "down"):
        exact = getattr(layer, name).astype(np.float32)
        assert np.linalg.norm(getattr(decoded, name) - exact) < error * np.linalg.norm(exact)
    assert not decoded.up[0, :2].any()


def test_mistakes_are_named():
    rng = np.random.default_rng(3)
    layer, (packed, _) = random_layer(rng, 2, 64, 64), random_packed(rng, "int4", 2, 64, 64)
    with jmo.ExpertPool() as pool:
        with pytest.raises(ValueError, match=r"quantize='nf4'.*int8"):
            layer.add_to(pool, quantize="nf4")
        with pytest.raises(ValueError, match=r"packing='awq'.*mxfp4"):
            jmo.Packed("awq", packed.codes, packed.scales)
        with pytest.raises(ValueError, match="pack all three alike"):
            pool.add_layer(packed, packed, layer.down, layout="out_in")
        with pytest.raises(ValueError, match="out_in"):
            pool.add_layer(packed, packed, packed, layout="in_out")
        with pytest.raises(ValueError, match=r"down.scales has shape \[2, 64, 1\]; it needs \[2, 64, 2\]"):
            pool.add_layer(packed, packed, jmo.Packed("int4", packed.codes, packed.scales[..., :1]), layout="out_in")
        layer.down[1, 5, 5] = np.inf
        with pytest.raises(ValueError, match="NaN or infinite"):
            layer.add_to(pool, quantize="int4")
        assert pool.add_layer(packed, packed, packed, layout="out_in") == 0
