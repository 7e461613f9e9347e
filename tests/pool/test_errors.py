"""A wrong shape, dtype, option or path gives an error that names the value and the fix."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.reference import assert_close, pool_of, random_layer

import jax_moe_offload as jmo
from jax_moe_offload.native import machine
from jax_moe_offload.pool import ExpertShape, plan_pool

LAYER = random_layer(np.random.default_rng(0), experts=4, hidden=6, width=5)
ARRAYS = {"router": np.ones((4, 6), np.float32), "gate": LAYER.gate, "up": LAYER.up, "down": LAYER.down}
X, IDS, WEIGHTS = LAYER.inputs(np.random.default_rng(0), 3, 2)


@pytest.fixture(scope="module")
def pool():
    with pool_of([LAYER], slots=2) as pool:
        yield pool


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slots": 1, "resident": 0.5}, ValueError, "slots=1 and resident=0.5.*only one"),
        ({"slots": -1}, ValueError, "slots=-1.*from 0"),
        ({"slots": 0.5}, ValueError, "slots=0.5.*whole number"),
        ({"resident": 50}, ValueError, "resident=50.*0 to 1"),
        ({"resident": float("nan")}, ValueError, "resident=nan.*0 to 1"),
        ({"resident": "50%"}, ValueError, "resident='50%'.*0 to 1"),
        ({"expert_memory": "lots"}, ValueError, "expert_memory='lots'.*20GiB"),
        ({"expert_memory": 0.5}, ValueError, "expert_memory=0.5.*20GiB"),
        ({"misses": "gpu"}, ValueError, "misses='gpu'.*'upload'"),
        ({"host": "ram"}, ValueError, "host='ram'.*'offloaded'"),
        ({"host_memory": "1GiB"}, ValueError, "host_memory='1GiB'.*disk"),
        ({"host": "disk", "host_memory": -1}, ValueError, "host_memory=-1.*20GiB"),
        ({"policy": "lfu"}, ValueError, "policy='lfu'.*adaptive"),
        ({"policy": jmo.Threshold}, TypeError, "Threshold"),
        ({"threads": 0}, ValueError, "threads=0.*from 1"),
        ({"timeout": 0}, ValueError, "timeout=0.*seconds"),
        ({"timeout": None}, ValueError, "timeout=None.*seconds"),
        ({"layers": 0}, ValueError, "layers=0.*from 1"),
        ({"grouped_uploads": "no"}, ValueError, "grouped_uploads='no'.*True or False"),
        ({"device": 0}, TypeError, r"device=0.*jax.devices\(\)"),
        ({"device": np.zeros(3)}, TypeError, r"device=array.*jax.devices\(\)"),
        ({"device": "cuda:0"}, ValueError, r"device='cuda:0'.*jax.devices\(\)"),
        ({"profile": "no such file.json"}, (ValueError, OSError), "no such file.json"),
    ],
)
def test_pool_options(options, error, message):
    with pytest.raises(error, match=message):
        jmo.ExpertPool(**options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layout": "io"}, ValueError, "layout='io'.*out_in.*in_out"),
        ({"layout": "in_out"}, ValueError, r"router has shape \[4, 6\].*\[5, 4\]"),
        ({"down": LAYER.gate}, ValueError, r"down \[4, 5, 6\].*\[E, H, I\]"),
        ({"up": LAYER.up[:3]}, ValueError, r"up \[3, 5, 6\].*\[E, I, H\]"),
        ({"gate": LAYER.gate[0]}, ValueError, r"gate has shape \[5, 6\].*3 dimensions"),
        ({"gate": [*LAYER.gate[:3], LAYER.down[0]]}, ValueError, r"gate.*\(6, 5\).*one shape"),
        ({"gate": LAYER.gate[:0]}, ValueError, "gate.*one shape"),
        ({"gate": LAYER.gate.astype(np.int8)}, TypeError, "gate has dtype int8.*bfloat16"),
        ({"gate": LAYER.gate.astype(np.float64)}, TypeError, "gate has dtype float64.*float32"),
        ({"up": None}, TypeError, "up.*float32"),
        ({"up": LAYER.up.astype(np.float16)}, TypeError, "float16.*float32.*dtype="),
        ({"dtype": "int3"}, TypeError, "int3.*bfloat16"),
        ({"down_bias": np.ones((4, 5))}, ValueError, r"down_bias has shape \[4, 5\].*\[4, 6\]"),
        ({"activation": "mish"}, ValueError, "activation='mish'.*silu"),
        ({"activation": jax.nn.silu}, ValueError, "activation=.*'silu'"),
        ({"router": np.ones((6, 4))}, ValueError, r"router has shape \[6, 4\].*\[4, 6\]"),
        ({"router": np.ones((4, 6), np.int32)}, TypeError, "router has dtype int32.*float32"),
        ({"router_bias": np.ones(6)}, ValueError, r"router_bias has shape \[6\].*\[4\]"),
        ({"choice_bias": np.ones((1, 4))}, ValueError, r"choice_bias has shape \[1, 4\].*\[4\]"),
        ({"top_k": 5}, ValueError, "top_k=5.*1 to 4"),
        ({"top_k": 0}, ValueError, "top_k=0.*from 1"),
        ({"top_k": 3, "groups": 2}, ValueError, "top_k=3.*1 to 2"),
        ({"groups": 3}, ValueError, "groups=3.*4 experts"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups=3.*1 to 2"),
        ({"scoring": "tanh"}, ValueError, "scoring='tanh'.*sigmoid"),
        ({"renormalize": "false"}, ValueError, "renormalize='false'.*True or False"),
        ({"scale": float("inf")}, ValueError, "scale=inf.*finite"),
        ({"normalize": True}, TypeError, "normalize.*renormalize"),
        ({"pool": None}, TypeError, "pool is a NoneType.*ExpertPool"),
    ],
)
def test_a_wrong_layer_leaves_the_pool_empty(change, error, message):
    with jmo.ExpertPool(slots=2) as pool:
        with pytest.raises(error, match=message):
            jmo.MoE.from_arrays(**{**ARRAYS, "layout": "out_in", "top_k": 2, "pool": pool, **change})
        assert pool.layers == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layer": 1}, ValueError, "layer=1.*has 1.*add_layer"),
        ({"layer": -1}, ValueError, "layer=-1.*add_layer"),
        ({"layer": 0.0}, TypeError, "layer is float64.*add_layer"),
        ({"rngs": None}, TypeError, r"rngs=nnx.Rngs\(0\)"),
        ({"rngs": 0}, TypeError, r"rngs=0.*nnx.Rngs\(0\)"),
        ({"param_dtype": jnp.int32}, TypeError, "param_dtype.*int32.*float32"),
        ({"pool": jmo.ExpertPool}, TypeError, "pool is a type.*ExpertPool"),
    ],
)
def test_module_arguments(pool, change, error, message):
    with pytest.raises(error, match=message):
        jmo.MoE(**{"pool": pool, "layer": 0, "top_k": 2, "rngs": nnx.Rngs(0), **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[:, :5]}, ValueError, r"x has shape \[3, 5\].*hidden size, 6"),
        ({"x": 1.0}, ValueError, r"x has shape \[\].*hidden size, 6"),
        ({"x": X.astype(np.int32)}, TypeError, "x has dtype int32.*float32"),
        ({"ids": WEIGHTS, "weights": IDS}, TypeError, "ids are float32.*integers"),
        ({"ids": IDS[:2]}, ValueError, r"ids \[2, 2\].*\[3, k\]"),
        ({"weights": WEIGHTS[:, :1]}, ValueError, r"weights \[3, 1\].*\[3, k\]"),
        ({"mask": np.ones(3, np.int32)}, ValueError, r"mask is int32.*bool \[3\]"),
        ({"mask": np.ones((3, 1), bool)}, ValueError, r"mask is bool \[3, 1\].*bool \[3\]"),
        ({"layer": [0]}, TypeError, r"layer is int64 \[1\].*add_layer"),
        ({"pool": None}, TypeError, "pool is a NoneType.*ExpertPool"),
    ],
)
def test_call_arguments(pool, change, error, message):
    with pytest.raises(error, match=message):
        jmo.apply_experts(**{"pool": pool, "layer": 0, "x": X, "ids": IDS, "weights": WEIGHTS, **change})
    assert_close(jmo.apply_experts(pool, 0, X, IDS, WEIGHTS), LAYER(X, IDS, WEIGHTS))


def test_a_numpy_id_beyond_32_bits_does_not_wrap_round(pool):
    ids = IDS + np.int64([0, 1 << 32])
    assert_close(jmo.apply_experts(pool, 0, X, ids, WEIGHTS), LAYER(X, ids, WEIGHTS))


def test_a_stack_of_modules_cannot_be_called_as_one(pool):
    stack = nnx.vmap(lambda layer: jmo.MoE(pool, layer, top_k=2, router=ARRAYS["router"]))(jnp.zeros(6, int))
    with pytest.raises(ValueError, match=r"router has shape \[6, 4, 6\].*\[4, 6\]"):
        stack(X)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda pool: pool.expert_weights(0, 4), IndexError, "expert 4 of layer 0.*0 to 3"),
        (lambda pool: pool.expert_weights(-1, 0), IndexError, "layer -1.*0 to 0"),
        (lambda pool: pool.expert_weights(0, 1.5), TypeError, "expert=1.5.*integers"),
        (lambda pool: (pool.start(), LAYER.add_to(pool)), ValueError, "has started.*before the first call"),
        (lambda pool: jax.jit(pool.step)(), RuntimeError, r"pool.step\(\).*under jit.*between steps"),
        (lambda pool: jax.vmap(lambda _: pool.wait())(X), RuntimeError, r"pool.wait\(\).*between steps"),
        (lambda pool: pool.save_profile("no such folder/p.json"), (ValueError, OSError), "no such folder/p.json"),
        (lambda pool: pool.shrink(0.9), ValueError, "resident=0.9.*lower share"),
        (lambda pool: pool.shrink(None), ValueError, "resident=None.*0 to 1"),
        (pickle.dumps, TypeError, "cannot be pickled.*new pool"),
    ],
)
def test_misuse_of_a_pool(pool, action, error, message):
    with pytest.raises(error, match=message):
        action(pool)
    pool.check()


def test_a_narrow_numpy_id_names_the_same_expert():
    layer = random_layer(np.random.default_rng(0), experts=200, hidden=6, width=5)
    with pool_of([layer, layer], slots=2) as pool:
        np.testing.assert_array_equal(pool.expert_weights(1, np.uint8(100))[0], layer.gate[100])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((4, 64, 128 / 2), "width=64.0"), ((4, "64", 64), "hidden='64'"), (([4, None], 64, 64), r"experts=\[4, None\]")],
)
def test_a_shape_takes_whole_numbers(sizes, message):
    with pytest.raises(TypeError, match=f"{message}.*whole number"):
        ExpertShape(*sizes, "float32")


def test_a_plan_names_an_unknown_host():
    with pytest.raises(ValueError, match=r"host='ram'.*'offloaded'"):
        plan_pool(ExpertShape(4, 64, 64, "float32"), 2, gpu=True, host="ram")


def test_a_first_layer_that_fails_leaves_no_shape_behind():
    with jmo.ExpertPool(slots=2) as pool:
        with pytest.raises(ValueError, match="NaN or infinite"):
            pool.add_layer(LAYER.gate * np.nan, LAYER.up, LAYER.down, layout="out_in", quantize="int8")
        assert LAYER.add_to(pool) == 0
        assert_close(jmo.apply_experts(pool, 0, X, IDS, WEIGHTS), LAYER(X, IDS, WEIGHTS))


def test_layers_must_be_present_concrete_and_alike():
    with jmo.ExpertPool(slots=2) as pool:
        with pytest.raises(ValueError, match=r"no layers.*add_layer"):
            pool.step()
        with pytest.raises(TypeError, match=r"gate is traced.*outside jit"):
            jax.jit(lambda gate: pool.add_layer(gate, LAYER.up, LAYER.down, layout="out_in"))(LAYER.gate)
        LAYER.add_to(pool)
        with pytest.raises(ValueError, match=r"float16.*float32.*its own pool"):
            LAYER.add_to(pool, dtype="float16")
        assert LAYER.add_to(pool) == 1


def test_a_budget_below_the_minimum_names_one_that_works(device):
    with pytest.raises(ValueError, match=r"expert_memory=1KiB.*at least") as refusal:
        pool_of([LAYER], expert_memory="1KiB")
    with pool_of([LAYER], expert_memory=str(refusal.value).split()[-1]) as pool:
        with pytest.warns(RuntimeWarning, match="no slots") as warnings:
            assert_close(jmo.apply_experts(pool, 0, X, IDS, WEIGHTS), LAYER(X, IDS, WEIGHTS))
        assert len(warnings) == 1 and pool.plan.slots == 0


def test_a_model_larger_than_ram_is_refused_at_its_first_layer(device, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 1 << 20)
    with pytest.raises(ValueError, match=r"need .*MiB of RAM.*allows 1MiB.*disk"):
        LAYER.add_to(jmo.ExpertPool(slots=2, layers=1000))


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_traced_layer_out_of_range_fails_the_pool(device, tokens):
    pool = pool_of([LAYER], slots=2)
    call = LAYER.inputs(np.random.default_rng(0), tokens, 2)
    assert np.isnan(jax.jit(lambda layer: jmo.apply_experts(pool, layer, *call))(1)).all()
    with pytest.raises(jmo.PoolError, match=r"named .*layer"):
        pool.close()


def test_what_is_no_number_is_refused_in_an_activation_and_in_scores():
    with pytest.raises(ValueError, match=r"limit=None.*a limit above 0"):
        jmo.Activation(limit=None)
    with pytest.raises(ValueError, match="scores hold NaN"):
        jmo.placement.simulate(jmo.placement.synthesize(1, 4, 2), "lru", 2, scores=np.full((1, 4), np.nan))
