"""Packed experts: every format decodes as specified, and keeps the contract."""

import functools

import jax
import numpy as np
import pytest
from support import ggufs
from support.packings import PACKINGS, first_of, fitting, in_int8, random_packed
from support.reference import HOSTS, NATIVE_ROUTES, ROUTES, Churn, Layer, assert_close, assert_same_bits, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.native import core
from jax_moe_offload.pool import ExpertShape
from jax_moe_offload.store import dequantize
from jax_moe_offload.store.formats import Format
from jax_moe_offload.store.tiles import tiled_bytes

# Each layer's gate, up and down. The second's records are the largest.
MIXTURE = [("q4_k", "q4_k", "q5_k"), ("float32", "q8_0", "bfloat16"), ("float16",) * 3, ("q2_k", "fp8", "q6_k")]
PLACEMENTS = [{"slots": 6}, {"slots": 2, "misses": "upload"}]


def random_parts(rng, packings, hidden, width, experts):
    sizes = (width, hidden), (width, hidden), (hidden, width)
    for packing, size in zip(packings, sizes, strict=True):
        if packing in PACKINGS:
            yield random_packed(rng, packing, experts, *size)
        else:
            plain = (rng.standard_normal((experts, *size)) / size[1] ** 0.5).astype(packing)
            yield plain, plain.astype(np.float32)


@functools.lru_cache(2)
def packed_layer(packing, hidden=322, width=135, experts=8):
    """Returns a function that adds it to a new pool, and its reference. The sizes leave ragged blocks."""
    rng, hidden, width = np.random.default_rng(0), fitting(packing, hidden), fitting(packing, width)
    packed, weights = zip(*random_parts(rng, [packing] * 3, hidden, width, experts), strict=True)
    biases = random_layer(rng, experts, hidden, width, biases=True).biases

    def pool_with(**options):
        pool = jmo.ExpertPool(**{"threads": 2, **options})
        pool.add_layer(*packed, layout="out_in", **biases)
        return pool

    return pool_with, Layer(*weights, biases)


@pytest.mark.parametrize("misses", ROUTES)
@pytest.mark.parametrize("packing", PACKINGS)
def test_matches_reference_while_swaps_run(device, packing, misses):
    rng = np.random.default_rng(0)
    pool_with, layer = packed_layer(packing)
    host = HOSTS[(ROUTES.index(misses) + PACKINGS.index(packing)) % 3]
    with pool_with(slots=4, misses=misses, policy=Churn(), host=host) as pool:
        apply = jax.jit(functools.partial(jmo.apply_experts, pool, 0))
        half = "float16" if misses == "upload" else "bfloat16"
        for tokens, dtype in [(1, "float32"), (7, "float32"), (90, half)] * 3:
            call = layer.inputs(rng, tokens, 3, dtype)
            assert_close(apply(*call), layer(*call))
            pool.step()
        for expert in range(8):
            for found, wanted in zip(pool.expert_weights(0, expert), (layer.gate, layer.up, layer.down), strict=True):
                np.testing.assert_array_equal(found, wanted[expert])


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_the_same_bits_everywhere(device, packing, activations, monkeypatch):
    """Gate and up have segments of two cells, and a last cell that is short where the format allows it."""
    rng = np.random.default_rng(1)
    pool_with, layer = packed_layer(packing, hidden=2114, width=40, experts=3)
    calls = [layer.inputs(rng, tokens, 2) for tokens in (1, 16, 37)[: 2 + (activations == "int8")]]

    def outputs(tier, **options):
        monkeypatch.setenv("JMO_CPU_TIER", tier)
        with pool_with(activations=activations, **options) as pool:
            pool.wait()  # Slots go on loan, so that uploads pass through them.
            run = jax.jit(lambda calls: [jmo.apply_experts(pool, 0, *call) for call in calls])
            return jax.tree.map(np.asarray, run(calls))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = outputs(core.cpu_tiers()[0], slots=3, threads=1)
    assert np.abs(expected[1] - layer(*calls[1])).max() < 0.04 * np.abs(expected[1]).max()
    # The native tests hold every CPU tier to the stated order, in every format.
    variants = [(core.cpu_tiers()[0], {"slots": 1, "misses": "upload"})]
    if device.platform == "gpu" or packing == "q4_k":
        variants += [(core.cpu_tiers()[0], {"slots": 2, "misses": route}) for route in NATIVE_ROUTES[:2]]
    if packing == "q4_k":
        variants += [(tier, {"slots": 0, "misses": "cpu"}) for tier in core.cpu_tiers()]
    for tier, options in variants:
        for y, wanted in zip(outputs(tier, **options), expected, strict=True):
            assert_same_bits(y, wanted)


def assert_a_prompt_has_the_bits_of_the_cpu(rng, parts, layer, dtype="float32", placements=PLACEMENTS):
    """Of 300 tokens, the first expert meets all, and the others so few that they end in every size of task."""
    x, ids, weights = layer.inputs(rng, 300, 2, dtype)
    ids[:, 0], ids[:, 1] = 0, rng.permutation(np.repeat([1, 2, 3, 4, 5, -1], [1, 8, 9, 17, 33, 232]))
    x[7, 3] = np.nan

    def output(**options):
        with jmo.ExpertPool(activations="int8", threads=2, **options) as pool:
            pool.add_layer(*parts, layout="out_in", **layer.biases)
            y = np.asarray(jmo.apply_experts(pool, 0, x, ids, weights))
        assert np.isnan(y[7]).all()
        return np.delete(y, 7, axis=0)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = output(slots=6)
    assert np.isfinite(expected).all() and expected.any()
    for options in placements:
        assert_same_bits(output(**options), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_prompt_in_int8_has_the_bits_of_the_cpu(packing):
    rng, hidden, width = np.random.default_rng(5), fitting(packing, 322), fitting(packing, 135)
    parts, weights = zip(*random_parts(rng, [packing] * 3, hidden, width, 6), strict=True)
    # FP8 is computed in floats, so its prompts take the tensor cores unless the CPU is to have the misses.
    placements = [own | {"misses": "cpu"} for own in PLACEMENTS] if packing.startswith("fp8") else PLACEMENTS
    assert_a_prompt_has_the_bits_of_the_cpu(rng, parts, Layer(*weights), "bfloat16", placements)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("packings", "hidden", "width", "gated"),
    [
        (("q4_k", "q6_k", "q2_k"), 2560, 256, True),
        (("iq1_s", "iq2_s", "iq3_s"), 768, 256, True),
        (("q5_1", "int8", "mxfp4"), 320, 2368, True),
        (("int4", "int4", "int8"), 4400, 192, False),
        (("q4_0", "bfloat16", "q8_0"), 320, 64, True),
    ],
)
def test_so_does_one_with_mixed_formats_biases_and_long_segments(packings, hidden, width, gated):
    rng = np.random.default_rng(6)
    (gate, *rest), weights = zip(*random_parts(rng, packings, hidden, width, 6), strict=True)
    biases = random_layer(rng, 6, hidden, width, biases=True, gated=gated).biases
    assert_a_prompt_has_the_bits_of_the_cpu(rng, [gate if gated else None, *rest], Layer(*weights, biases))


@pytest.mark.parametrize("misses", ROUTES)
def test_int8_activations_round_as_stated(device, misses):
    pool_with, layer = packed_layer("q4_k")
    x, ids, weights = layer.inputs(np.random.default_rng(2), 6, 1)
    x[1, :32], x[2, 5] = 0, np.inf
    expected = []
    for row, (e,), (weight,) in zip(x[:2, None], ids, weights, strict=False):
        bias = {name: values[e] for name, values in layer.biases.items()}
        gate, up = in_int8(row) @ layer.gate[e].T + bias["gate_bias"], in_int8(row) @ layer.up[e].T + bias["up_bias"]
        expected.append(weight * (in_int8(gate / (1 + np.exp(-gate)) * up) @ layer.down[e].T + bias["down_bias"])[0])
    with pool_with(slots=2, misses=misses, activations="int8") as pool:
        y = np.asarray(jmo.apply_experts(pool, 0, x, ids, weights))
    assert_close(y[:2], np.array(expected))
    assert np.isnan(y[2]).all() and np.isfinite(y[3:]).all()


@pytest.mark.parametrize(("host", "misses"), list(zip([*HOSTS, "all"], ROUTES, strict=True)))
def test_formats_may_differ_by_layer_and_by_part(device, host, misses):
    rng = np.random.default_rng(3)
    given = [list(zip(*random_parts(rng, packings, 512, 256, 4), strict=True)) for packings in MIXTURE]
    shape = ExpertShape(4, 512, 256, "float32", packing=[tuple(map(Format, layer)) for layer in MIXTURE])
    with jmo.ExpertPool(slots=6, host=host, misses=misses, policy=Churn(), threads=2) as pool:
        pool.expect(shape)
        for parts, _ in given:
            pool.add_layer(*parts, layout="out_in")
        apply = jax.jit(functools.partial(jmo.apply_experts, pool))
        for tokens, dtype in [(1, "float32"), (9, "float32"), (70, "bfloat16")] * 2:
            for index, (_, weights) in enumerate(given):
                call = Layer(*weights).inputs(rng, tokens, 2, dtype)
                assert_close(apply(np.int32(index), *call), Layer(*weights)(*call))
                pool.step()
        pool.wait()
        assert pool.stats().swaps > 0
        for index, (_, weights) in enumerate(given):
            for found, wanted in zip(pool.expert_weights(index, 3), weights, strict=True):
                np.testing.assert_array_equal(found, wanted[3])
        sizes = [shape.layer_record_bytes(index) for index in range(4)]
        assert pool.plan.record_bytes == sizes[1] == 512 * 256 * (4 + 34 / 32 + 2)
        assert host != "all" or pool.plan.host_bytes == 4 * sum(sizes)


@pytest.mark.parametrize("kind", [*ggufs.CODEBOOKS, "Q2_0"])
def test_few_bits_stay_at_the_size_of_their_file(kind):
    _, block, block_bytes = ggufs.TYPES[kind]
    assert tiled_bytes(Format(kind.lower()), 32, 768) == 32 * 768 // block * block_bytes


def test_slots_grow_with_the_layers_unless_they_are_filled_as_those_arrive():
    rng = np.random.default_rng(4)
    small, large = ([random_packed(rng, packing, 2, 64, 64)[0]] * 3 for packing in ("q4_0", "q8_0"))
    with jmo.ExpertPool(slots=2) as pool, jmo.ExpertPool(slots=2, host="offloaded") as offloaded:
        pool.add_layer(*small, layout="out_in"), offloaded.add_layer(*small, layout="out_in")
        pool.add_layer(*large, layout="out_in")
        with pytest.raises(ValueError, match=r"larger than the slots.*pool\.expect"):
            offloaded.add_layer(*large, layout="out_in")
        pool.start(), offloaded.start()
        assert (pool.plan.record_bytes, offloaded.plan.record_bytes) == (3 * 128 * 34, 3 * 128 * 18)
        np.testing.assert_array_equal(pool.expert_weights(1, 0)[0], dequantize(first_of(large[0]), (64, 64)))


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


def test_a_shape_takes_three_formats_or_names_for_each_layer():
    named = ExpertShape(4, 512, 256, "float32", packing=MIXTURE)
    assert named.formats == tuple(tuple(map(Format, layer)) for layer in MIXTURE)
    for flat in ["q4_k", "q6_k"], ["fp8"], [Format("q4_k")] * 3, [("q4_k", "q6_k")]:
        with pytest.raises(ValueError, match="formats of its gate, up and down"):
            ExpertShape(4, 512, 256, "float32", packing=flat)


def test_scales_of_groups_may_be_lists():
    part = jmo.Packed("int8_groups", np.ones((2, 64, 64), np.int8), np.full((2, 64, 2), 0.5).tolist())
    with jmo.ExpertPool() as pool:
        pool.add_layer(part, part, part, layout="out_in")
        assert (pool.expert_weights(0, 1)[0] == 0.5).all()


def test_mistakes_are_named():
    rng = np.random.default_rng(3)
    layer, (packed, _) = random_layer(rng, 2, 64, 64), random_packed(rng, "int4", 2, 64, 64)
    with jmo.ExpertPool() as pool:
        with pytest.raises(ValueError, match=r"quantize='nf4'.*int8"):
            layer.add_to(pool, quantize="nf4")
        with pytest.raises(ValueError, match=r"packing='awq'.*mxfp4"):
            jmo.Packed("awq", packed.codes, packed.scales)
        with pytest.raises(ValueError, match=r"down has shape \[2, 64, 60\]; it needs \[2, 64, 64\]"):
            pool.add_layer(packed, packed, layer.down[..., :60], layout="out_in")
        with pytest.raises(ValueError, match="q4_k take no scales"):
            jmo.Packed("q4_k", packed.codes, packed.scales)
        with pytest.raises(ValueError, match="multiple of 256 columns, and this has 64"):
            pool.add_layer(packed, packed, jmo.Packed("q4_k", packed.codes), layout="out_in")
        with pytest.raises(ValueError, match=r"for each 8 columns is not supported"):
            pool.add_layer(packed, packed, jmo.Packed("uint4", packed.codes, layer.up[..., :8]), layout="out_in")
        with pytest.raises(ValueError, match=r"activations='int4'.*int8"):
            jmo.ExpertPool(activations="int4")
        with pytest.raises(TypeError, match=r"shape=\(2, 64, 64\).*ExpertShape"):
            pool.expect((2, 64, 64))
        with pytest.raises(ValueError, match="out_in"):
            pool.add_layer(packed, packed, packed, layout="in_out")
        with pytest.raises(ValueError, match=r"down.scales has shape \[2, 64, 1\]; it needs \[2, 64, 2\]"):
            pool.add_layer(packed, packed, jmo.Packed("int4", packed.codes, packed.scales[..., :1]), layout="out_in")
        layer.down[1, 5, 5] = np.inf
        with pytest.raises(ValueError, match="NaN or infinite"):
            layer.add_to(pool, quantize="int4")
        assert pool.add_layer(packed, packed, packed, layout="out_in") == 0
