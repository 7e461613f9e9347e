"""What every route, store and backend must do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.reference import (
    ACTIVATIONS,
    DTYPES,
    HOSTS,
    NATIVE_ROUTES,
    ROUTES,
    Churn,
    Layer,
    assert_close,
    assert_same_bits,
    pool_of,
    random_layer,
)

from jax_moe_offload import ExpertPool, apply_experts
from jax_moe_offload.native import core

TOP_K = 4


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("slots", [0, 1, TOP_K - 1, 16])
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("misses", ROUTES)
def test_matches_reference_while_swaps_run(device, rng, misses, host, slots):
    layers = [random_layer(rng, dtype="bfloat16") for _ in range(2)]
    chosen = 0
    with pool_of(layers, slots=slots, misses=misses, host=host, policy=Churn()) as pool:
        for step, tokens in enumerate([1, 5, 40] * 4):
            x, ids, weights = layers[step % 2].inputs(rng, tokens, TOP_K)
            y = apply_experts(pool, step % 2, x, ids, weights)
            pool.step()
            assert_close(y, layers[step % 2](x, ids, weights))
            chosen += ids.size
        pool.wait()
        stats = pool.stats()
        assert pool.placement().sum() == slots
    assert stats.hits + stats.misses == chosen
    assert (stats.swaps > 0) == (0 < slots < 16)
    assert (stats.misses == 0) == (slots == 16)
    assert (stats.hits == 0) == (slots == 0)
    if misses == "upload":  # Only the workers can wait for the disk in a captured call.
        assert (stats.uploads > 0) == (slots < 16) and (stats.cpu_experts == 0 or host == "disk")
    else:
        assert misses == "auto" or stats.uploads == 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("misses", ["cpu", "upload", "numpy"])
def test_formats_biases_and_activations(device, rng, misses, dtype, activation):
    layer = random_layer(rng, hidden=200, width=72, dtype=dtype, biases=True, activation=activation)
    with pool_of([layer], resident=0.5, misses=misses) as pool:
        for tokens in (3, 150):
            x, ids, weights = layer.inputs(rng, tokens, TOP_K)
            assert_close(apply_experts(pool, 0, x, ids, weights), layer(x, ids, weights))


@pytest.mark.parametrize("dtype", DTYPES)
def test_small_calls_give_the_same_bits_everywhere(device, rng, dtype, monkeypatch):
    """The expected bits come from the CPU backend's portable tier, so on a GPU this compares two processors."""
    layer = random_layer(rng, hidden=1088, width=576, dtype=dtype, biases=True)
    calls = [layer.inputs(rng, 1, TOP_K, "float32"), layer.inputs(rng, 16, TOP_K, "float32"), layer.inputs(rng, 2, 8)]

    def outputs(tier, **options):
        monkeypatch.setenv("JMO_CPU_TIER", tier)
        with pool_of([layer], **options) as pool:
            return [np.asarray(apply_experts(pool, 0, *call)) for call in calls]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = outputs("portable", slots=8, threads=1)
    assert_close(expected[1], layer(*calls[1]))
    best = core.cpu_tiers()[0]
    variants = [(best, {"slots": 8})]
    variants += [(best, {"slots": 3, "misses": route, "host": host}) for route in NATIVE_ROUTES for host in HOSTS]
    variants += [(tier, {"slots": 0, "misses": "cpu", "threads": n}) for tier in core.cpu_tiers() for n in (1, 5)]
    for tier, options in variants:
        for y, wanted in zip(outputs(tier, **options), expected, strict=True):
            assert_same_bits(y, wanted)


@pytest.mark.parametrize("misses", NATIVE_ROUTES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_calls_do_not_depend_on_the_placement(device, rng, misses, dtype):
    layer = random_layer(rng, experts=24, dtype=dtype)
    call = layer.inputs(rng, 500, TOP_K)
    outputs = []
    for options in ({"slots": 24}, {"slots": 0, "threads": 3}, {"slots": 5, "host": "disk"}):
        with pool_of([layer], misses=misses, **options) as pool:
            outputs.append(np.asarray(apply_experts(pool, 0, *call)))
    assert_close(outputs[0], layer(*call))
    for y in outputs[1:]:
        assert_same_bits(y, outputs[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "options"), [(17, {}), (64, {}), (256, {"activations": "int8"})])
def test_the_workers_and_the_bus_share_a_short_prompts_misses(rng, tokens, options):
    layer = random_layer(rng, 24, 1024, 512, "bfloat16")  # A record must outweigh the rows that the workers return.
    call, outputs = layer.inputs(rng, tokens, TOP_K), []
    for slots in (24, 5):
        with ExpertPool(slots=slots, policy="static", **options) as pool:
            layer.add_to(pool, quantize="int4" if options else None)
            outputs += [np.asarray(apply_experts(pool, 0, *call)) for _ in range(8)]
            stats = pool.stats()
    assert stats.cpu_experts > 0 and stats.uploads > 0
    for y in outputs[1:]:
        assert_same_bits(y, outputs[0])


def test_in_int8_a_token_has_the_same_bits_in_a_call_of_any_size(device, rng):
    layer = random_layer(rng, experts=24, dtype="bfloat16")
    call, outputs = layer.inputs(rng, 700, TOP_K, "float32"), []
    for misses in NATIVE_ROUTES:
        with ExpertPool(slots=5, misses=misses, activations="int8", threads=2) as pool:
            layer.add_to(pool, quantize="int4")
            for tokens in 700, 257, 40, 1:
                outputs.append(np.asarray(apply_experts(pool, 0, *(each[:tokens] for each in call))))
    for y in outputs[1:]:
        assert_same_bits(y, outputs[0][: len(y)])


def test_denormal_products_give_the_same_bits(device, rng):
    layer = random_layer(rng)
    layer.down *= np.float32(1e-39)
    call = layer.inputs(rng, 2, TOP_K)
    outputs = []
    for options in ({"slots": 8, "threads": 1}, {"slots": 0, "misses": "cpu"}, {"slots": 3, "misses": "upload"}):
        with pool_of([layer], **options) as pool:
            outputs.append(np.asarray(apply_experts(pool, 0, *call)))
    assert 0 < np.abs(outputs[0]).max() < np.finfo(np.float32).tiny
    np.testing.assert_allclose(outputs[0], layer(*call), atol=1e-42)
    for y in outputs[1:]:
        assert_same_bits(y, outputs[0])


@pytest.mark.parametrize("tokens", [4, 20])
@pytest.mark.parametrize("misses", ROUTES)
class TestAwkwardRouting:
    def test_repeated_and_absent_ids(self, device, rng, misses, tokens):
        layer = random_layer(rng)
        x = layer.inputs(rng, tokens, 2)[0]
        ids = np.tile([[3, 3], [0, 0], [-1, 5], [8, 1]], (tokens // 4, 1))
        weights = np.where((ids < 0) | (ids > 7), np.nan, np.float32([0.25, 0.75]))
        with pool_of([layer], slots=2, misses=misses) as pool:
            assert_close(apply_experts(pool, 0, x, ids, weights), layer(x, ids, weights))

    def test_padding_that_holds_nan(self, device, rng, misses, tokens):
        layer = random_layer(rng, dtype="bfloat16")
        x, ids, weights = layer.inputs(rng, tokens, 2)
        mask = np.arange(tokens) % 2 == 0
        ids[mask], ids[~mask], x[~mask], weights[~mask] = [0, 1], [6, 7], np.nan, np.nan
        with pool_of([layer], slots=2, misses=misses) as pool:
            y = np.asarray(apply_experts(pool, 0, x, ids, weights, mask))
            stats = pool.stats()
        assert_close(y[mask], layer(x[mask], ids[mask], weights[mask]))
        assert not y[~mask].any()
        assert (stats.hits, stats.misses, stats.uploads, stats.cpu_experts) == (tokens, 0, 0, 0)

    @pytest.mark.parametrize(("gate", "up", "down"), [(20, 10, 500), (200, 500, 1)])
    def test_float16_beyond_its_range_before_the_weight(self, device, misses, tokens, gate, up, down):
        layer = Layer(*(np.full((2, 1, 1), value, np.float16) for value in (gate, up, down)))
        ids = np.arange(tokens)[:, None] % 2
        with pool_of([layer], slots=1, misses=misses) as pool:
            y = apply_experts(pool, 0, np.ones((tokens, 1), np.float16), ids, np.full((tokens, 1), 0.25))
        np.testing.assert_allclose(np.asarray(y, np.float32), 25_000, rtol=2e-3)


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "width", "tokens"),
    [(4, 2, 50, 7, 0), (1, 1, 50, 7, 3), (6, 6, 50, 7, 30), (40, 40, 3, 130, 16), (16, 16, 64, 64, 16)],
)
@pytest.mark.parametrize("misses", ROUTES)
def test_odd_sizes(device, rng, misses, experts, top_k, hidden, width, tokens):
    layer = random_layer(rng, experts, hidden, width)
    x, ids, weights = layer.inputs(rng, tokens, top_k)
    with pool_of([layer], resident=0.4, misses=misses) as pool:
        assert_close(apply_experts(pool, 0, x, ids, weights), layer(x, ids, weights))


@pytest.mark.parametrize("misses", ROUTES)
def test_one_layer_twice_in_a_program_and_two_pools(device, rng, misses):
    first, second = random_layer(rng), random_layer(rng)
    with (
        pool_of([first], slots=3, misses=misses, policy=Churn()) as a,
        pool_of([second], slots=1, misses=misses, policy=Churn()) as b,
    ):
        run = jax.jit(lambda calls: [apply_experts(pool, 0, *call) for pool, call in zip([a] * 6 + [b], calls)])  # noqa: B905
        for _ in range(10):
            calls = [first.inputs(rng, 2, TOP_K) for _ in range(7)]
            outputs = run(calls)
            a.step(), b.step()
            for layer, call, y in zip([first] * 6 + [second], calls, outputs, strict=True):
                assert_close(y, layer(*call))


def test_steady_decode_neither_synchronises_nor_recompiles(device, rng):
    layers = [random_layer(rng, dtype="bfloat16") for _ in range(6)]
    with pool_of(layers, resident=0.5, policy=Churn()) as pool:

        @jax.jit
        def step(x, ids, weights):
            return jnp.stack([apply_experts(pool, index, x, ids, weights) for index in range(6)])

        call = layers[0].inputs(rng, 1, TOP_K)
        outputs = []
        for _ in range(200):
            outputs.append(step(*call))
            pool.step()
        jax.block_until_ready(outputs)
        pool.wait()
        stats = pool.stats()
    assert (step._cache_size(), stats.hosted_calls, stats.waits) == (1, 0, 0)
    assert stats.swaps > 0 and stats.hits + stats.misses == 200 * 6 * TOP_K
    assert_close(outputs[0], np.stack([layer(*call) for layer in layers]))
    for y in outputs:
        assert_same_bits(y, outputs[0])


@pytest.mark.parametrize("host", ["all", "offloaded"])
def test_an_upload_that_the_policy_wants_crosses_the_bus_once(device, rng, host):
    layer = random_layer(rng, experts=16, biases=True)
    with pool_of([layer], slots=8, misses="upload", host=host, policy="lru") as pool:
        pool.wait()
        for _ in range(30):
            call = layer.inputs(rng, 1, 1)
            assert_close(apply_experts(pool, 0, *call), layer(*call))
            pool.step(), pool.wait()
        stats, record = pool.stats(), pool.plan.record_bytes
        for expert in range(16):
            assert_same_bits(pool.expert_weights(0, expert)[2], layer.down[expert])
    assert stats.swaps == stats.uploads > 5
    assert stats.bytes_swapped == (stats.swaps * record if host == "offloaded" else 0)
