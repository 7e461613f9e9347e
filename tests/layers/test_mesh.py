"""`MoE` under a mesh of one device, where the type of an array includes its sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.reference import assert_close, assert_same_gradients, pool_of
from support.routers import LAYERS, ROUTERS, ROUTINGS, X, expected, expected_stack, stacked

import jax_moe_offload as jmo

MASK = np.array([[True, False, True], [True, True, False]])
SPECS = [P("data"), P(None, "data"), P("data", None, "model")]


@pytest.fixture(params=["auto", "numpy"])
def pool(device, request):
    with pool_of(LAYERS, resident=0.5, misses=request.param) as pool:
        yield pool


@pytest.fixture
def mesh(device):
    return jax.make_mesh((1, 1), ("data", "model"), devices=[device])


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_the_output_keeps_the_inputs_sharding(pool, mesh, spec):
    moe, x = jmo.MoE(pool, 0, top_k=2, router=ROUTERS[0]), jax.device_put(X, NamedSharding(mesh, spec))
    outputs = [jax.jit(moe.__call__)(x)]
    with jax.set_mesh(mesh):
        outputs += [moe(x), jax.jit(jax.vmap(moe))(x)]
        outputs.append(jax.shard_map(moe.__call__, in_specs=P("data"), out_specs=P("data"))(jax.reshard(x, P("data"))))
        outputs[-1] = jax.reshard(outputs[-1], spec)
        masked = jax.jit(moe.__call__)(x, jax.device_put(MASK, P(*spec[:2])))
    assert all(jax.typeof(y) == jax.typeof(x) for y in (*outputs, masked))
    for y in outputs:
        assert_close(y, expected(X))
    assert_close(masked, expected(X) * MASK[..., None])


@pytest.mark.parametrize("how", ["explicit", "auto", "shard_map", "shard_map of one axis"])
def test_scan_and_grad(pool, mesh, how):
    if how == "shard_map of one axis" and pool.options.misses == "numpy":
        pytest.skip("JAX refuses a host callback where only some of a mesh's axes are manual")

    def run(stack, x):
        return jax.lax.scan(jax.checkpoint(lambda x, moe: (x + moe(x), None)), x, stack)[0]

    def gradients(run, x):
        def loss(stack, x):
            y = run(stack, x)
            return (y**2).sum(), y

        (stack, dx), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))(stacked(pool), x)
        return y, (stack.router[...], dx)

    _, wanted = gradients(run, X)
    if how == "auto":
        mesh = mesh.update(axis_types=(AxisType.Auto,) * 2)
    if how.startswith("shard_map"):
        axes = {"data", "model"} if how == "shard_map" else {"data"}
        run = jax.shard_map(run, in_specs=(P(), P("data")), out_specs=P("data"), axis_names=axes)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, SPECS[0 if how == "shard_map" else 2])
        y, found = gradients(run, x)
    assert jax.typeof(y) == jax.typeof(found[1]) == jax.typeof(x)
    assert_close(y, expected_stack(X))
    assert_same_gradients(found, wanted)


@pytest.mark.parametrize("mapped", [False, True])
def test_every_routing_option_with_sharded_parameters(device, mesh, mapped):
    biases = np.random.default_rng(0).normal(0, 0.3, (2, 16)).astype(np.float32)
    with pool_of(LAYERS, resident=0.5) as pool:
        module = jmo.linen.MoE(pool, 1, top_k=3, use_router_bias=True, use_choice_bias=True, **ROUTINGS["groups"])

        def block(router, router_bias, choice_bias, x):
            params = {"router": router, "router_bias": router_bias}
            return module.apply({"params": params, "frozen": {"choice_bias": choice_bias}}, x, MASK)

        def gradients(block, *arguments):
            return jax.jit(jax.grad(lambda *arguments: (block(*arguments) ** 2).sum(), (0, 1, 3)))(*arguments)

        arguments, specs = (ROUTERS[1], *biases, X), (P("model", "data"), P("model"), P("model"), SPECS[2])
        wanted = gradients(block, *arguments)
        with jax.set_mesh(mesh):
            block = jax.shard_map(block, in_specs=specs, out_specs=SPECS[2]) if mapped else block
            assert_same_gradients(gradients(block, *jax.device_put(arguments, specs)), wanted)


def test_layers_under_vmap_and_an_empty_batch(pool, mesh):
    with jax.set_mesh(mesh):
        stack, x = jax.device_put((stacked(pool), X), (P("model"), P("data")))
        y = jax.jit(jax.vmap(lambda moe: moe(x)))(stack)
        empty = jax.device_put(X[:, :0], P("data"))
        assert jax.typeof(jax.jit(jmo.MoE(pool, 0, top_k=2, router=ROUTERS[0]).__call__)(empty)) == jax.typeof(empty)
    assert jax.typeof(y).sharding.spec == P("model", "data", None, None)
    assert_close(y, np.stack([expected(X, layer) for layer in range(3)]))


def test_only_the_routing_varies_in_shard_map(pool, mesh):
    x, ids, weights = LAYERS[1].inputs(np.random.default_rng(0), 3, 4)

    def experts(x, ids, weights):
        return jmo.apply_experts(pool, 1, x, ids, weights)

    def gradients(experts, ids):
        return jax.jit(jax.grad(lambda x, weights: jnp.square(experts(x, ids, weights)).sum(), (0, 1)))(x, weights)

    wanted = gradients(experts, ids)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(experts, in_specs=(P(), P("data"), P()), out_specs=P("data"))
        assert_same_gradients(gradients(mapped, jax.device_put(ids, P("data"))), wanted)
