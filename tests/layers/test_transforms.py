"""`MoE` inside someone else's model: under each transformation, from Linen, and through Orbax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.reference import Churn, assert_close, assert_same_bits, pool_of
from support.routers import (
    LAYERS,
    ROUTERS,
    ROUTINGS,
    X,
    expected,
    expected_stack,
    logits_of,
    route,
    stacked,
)

import jax_moe_offload as jmo


@pytest.fixture(params=["auto", "numpy"])
def pool(device, request):
    with pool_of(LAYERS, resident=0.5, misses=request.param, policy=Churn()) as pool:
        yield pool


@pytest.fixture
def moe(pool):
    return jmo.MoE(pool, 0, top_k=2, router=ROUTERS[0])


def chosen(pool):
    return pool.stats().hits + pool.stats().misses


def split_and_merged(moe):
    graph, state = nnx.split(moe)
    run = jax.jit(lambda state, x: nnx.merge(graph, state)(x))
    return lambda x: run(state, x)


WRAPPERS = {
    "eager": lambda moe: moe,
    "closed over": lambda moe: jax.jit(lambda x: moe(x)),
    "an argument of jit": lambda moe: jax.tree_util.Partial(jax.jit(lambda moe, x: moe(x)), moe),
    "nnx.jit": lambda moe: jax.tree_util.Partial(nnx.jit(lambda moe, x: moe(x)), moe),
    "split and merged": split_and_merged,
    "cloned": lambda moe: jax.jit(nnx.clone(moe).__call__),
    "donated": lambda moe: jax.jit(lambda x: moe(x), donate_argnums=0),
    "rematerialised": lambda moe: jax.jit(jax.checkpoint(lambda x: moe(x))),
    "vmap": lambda moe: jax.jit(jax.vmap(moe)),
    "vmap twice, on the second axis": lambda moe: jax.jit(jax.vmap(jax.vmap(moe), in_axes=1, out_axes=1)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_follows_the_placement(pool, moe, name):
    run = WRAPPERS[name](moe)
    for _ in range(4):
        assert_close(run(jnp.array(X)), expected(X))
        pool.step()
        pool.wait()
    assert pool.stats().swaps > 0 and chosen(pool) == 4 * 6 * 2


def test_without_jit_at_all(moe):
    with jax.disable_jit():
        assert_close(moe(X), expected(X))


def test_with_64_bit_types_enabled(moe):
    with jax.enable_x64():
        y = jax.jit(moe.__call__)(X)
        assert y.dtype == np.float32
        assert_close(y, expected(X))


@pytest.mark.parametrize("leading", [(), (2, 1, 3, 5), (3, 0)])
def test_any_leading_dimensions(moe, leading):
    x, mask = np.random.default_rng(0).standard_normal((*leading, 64), np.float32), np.ones(leading, bool)
    mask.flat[1:2] = False
    y = jax.jit(moe.__call__)(x, mask)
    assert_close(y, expected(x) * mask[..., None] if x.size else x)


def test_lax_scan_over_layers(pool):
    run = jax.jit(lambda x, stack: jax.lax.scan(lambda x, moe: (x + moe(x), None), x, stack)[0])
    assert_close(run(X, stacked(pool)), expected_stack(X))


def test_a_scan_that_stacks_and_carries_an_output_runs_the_experts_once(pool):
    def layer(x, moe):
        y = moe(x)
        return x + y, y

    x, ys = jax.jit(lambda x, stack: jax.lax.scan(layer, x, stack))(X.reshape(6, 64), stacked(pool))
    assert_close(x, expected_stack(X).reshape(6, 64))
    assert_close(ys[0], expected(X).reshape(6, 64))
    pool.wait()
    assert chosen(pool) == 3 * 6 * 2


def test_vmap_over_layers(pool):
    y = jax.jit(jax.vmap(lambda moe: moe(X)))(stacked(pool))
    assert_close(y, np.stack([expected(X, layer) for layer in range(3)]))


def test_vmap_over_the_routing_alone(pool):
    x, ids, weights = LAYERS[1].inputs(np.random.default_rng(0), 3, 4)
    y = jax.jit(jax.vmap(lambda ids: jmo.apply_experts(pool, 1, x, ids, weights)))(np.stack([ids, 15 - ids]))
    assert_close(y, np.stack([LAYERS[1](x, ids, weights), LAYERS[1](x, 15 - ids, weights)]))


def test_vmap_makes_one_call_that_reads_each_expert_once(pool, moe):
    x = np.broadcast_to(X[0, 0], (40, 64))
    assert_close(jax.jit(jax.vmap(moe))(x), expected(x))
    assert pool.stats().hosted_calls == 1 and pool.stats().uploads + pool.stats().cpu_experts <= 2


def test_while_loop_over_tokens(pool, moe):
    def body(carry):
        step, x = carry
        return step + 1, jnp.tanh(x + moe(x))

    run, x = jax.jit(lambda steps: jax.lax.while_loop(lambda carry: carry[0] < steps, body, (0, X[0, :1]))[1]), X[0, :1]
    for steps in range(1, 5):
        y, x = run(steps), np.tanh(x + expected(x))
        pool.step()
        assert_close(y, x)
    assert chosen(pool) == 10 * 2


def test_cond_runs_only_the_branch_taken(pool, moe):
    run = jax.jit(lambda use, x: jax.lax.cond(use, moe.__call__, lambda x: x, x))
    assert_close(run(False, X), X)
    assert chosen(pool) == 0
    assert_close(run(True, X), expected(X))


@pytest.mark.parametrize("how", ["eager", "jit", "shard_map"])
def test_a_sharded_input_is_refused(how):
    devices = jax.devices("cpu")
    mesh, rows = Mesh(np.array(devices[:2]), ["rows"]), PartitionSpec("rows")
    with jax.default_device(devices[0]), pool_of(LAYERS, slots=4) as pool:
        moe = jmo.MoE(pool, 0, top_k=2, router=ROUTERS[0])
        mapped = jax.shard_map(moe.__call__, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        run = {"eager": moe, "jit": jax.jit(moe.__call__), "shard_map": jax.jit(mapped)}[how]
        with pytest.raises(ValueError, match=r"one device|its pool has one"):
            run(jax.device_put(X, NamedSharding(mesh, rows)))
        assert_close(moe(X), expected(X))


def test_the_phases_have_named_scopes(moe):
    text = jax.jit(moe.__call__).lower(X).as_text(debug_info=True)
    assert "router/" in text and "experts/" in text


def test_linen_init_neither_starts_the_pool_nor_counts(device):
    with pool_of(LAYERS[:1], resident=0.5) as pool:
        module = jmo.linen.MoE(pool, 0, top_k=2, param_dtype=jnp.bfloat16)
        variables = jax.jit(module.init)(jax.random.key(0), X)
        assert jax.tree.map(lambda a: (a.shape, a.dtype), variables) == {"params": {"router": ((16, 64), "bfloat16")}}
        assert LAYERS[1].add_to(pool) == 1 and pool.stats() == jmo.Stats()
        assert_close(jax.jit(module.apply)({"params": {"router": ROUTERS[0]}}, X), expected(X))
        assert_same_bits(module.expert_weights(3)[2], LAYERS[0].down[3])


def test_linen_takes_every_routing_option(pool):
    options = {**ROUTINGS["groups"], "renormalize": False}
    module = jmo.linen.MoE(pool, 1, top_k=3, use_router_bias=True, use_choice_bias=True, **options)
    biases, mask = np.random.default_rng(0).normal(0, 0.3, (2, 16)).astype(np.float32), np.array([True, False, True])
    variables = {"params": {"router": ROUTERS[1], "router_bias": biases[0]}, "frozen": {"choice_bias": biases[1]}}
    assert jax.tree.structure(jax.eval_shape(module.init, jax.random.key(0), X)) == jax.tree.structure(variables)
    routing = route(logits_of(X[0], ROUTERS[1]) + biases[0], 3, biases[1], **options)
    assert_close(jax.jit(module.apply)(variables, X[0], mask), LAYERS[1](X[0], *routing) * mask[:, None])
    assert_close(module.apply({}, X[0], *routing, method="experts"), LAYERS[1](X[0], *routing))


def test_linen_ranks_groups_as_it_is_told(pool):
    x = np.random.default_rng(0).normal(size=(64, X.shape[-1])).astype(np.float32)

    def ids(group_best):
        options = dict(top_k=3, groups=4, top_groups=1, group_best=group_best)
        found, _ = jmo.linen.MoE(pool, 1, **options).apply({"params": {"router": ROUTERS[1]}}, x, method="route")
        np.testing.assert_array_equal(found, jmo.Routing(**options)(logits_of(x, ROUTERS[1]))[0])
        return found

    assert (ids(1) != ids(4)).any()


def test_linen_scan_over_layers(pool):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, layer):
            return x + jmo.linen.MoE(pool, top_k=2, name="moe")(x, layer=layer), None

    stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True})()
    shapes = jax.eval_shape(stack.init, jax.random.key(0), X, jnp.arange(3))
    assert shapes["params"]["moe"]["router"].shape == ROUTERS.shape
    y, _ = jax.jit(stack.apply)({"params": {"moe": {"router": ROUTERS}}}, X, jnp.arange(3))
    assert_close(y, expected_stack(X))


@pytest.mark.parametrize(
    ("options", "message"), [({"layer": 0}, "needs top_k"), ({"top_k": 2}, "layer"), ({"layer": 0, "top_k": 17}, "17")]
)
def test_linen_names_what_is_missing(options, message):
    with pool_of(LAYERS, slots=0) as pool, pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(jmo.linen.MoE(pool, **options).init, jax.random.key(0), X)


def test_orbax_saves_the_state_and_the_experts_travel_beside_it(device, tmp_path):
    with pool_of(LAYERS, resident=0.5, host="offloaded", policy=Churn()) as pool, ocp.StandardCheckpointer() as saver:
        moe = jmo.MoE(pool, 2, top_k=2, router=ROUTERS[2], choice_bias=np.zeros(16))
        before = jax.jit(moe.__call__)(X)
        pool.step()
        saver.save(tmp_path / "state", nnx.state(moe))
        experts = [[pool.expert_weights(layer, expert) for expert in range(16)] for layer in range(3)]
        saver.save(tmp_path / "experts", [[np.stack(part) for part in zip(*layer, strict=True)] for layer in experts])

    with jmo.ExpertPool(slots=3, threads=2) as pool, ocp.StandardCheckpointer() as loader:
        for matrices in loader.restore(tmp_path / "experts"):
            pool.add_layer(*matrices, layout="out_in")
        blank = jmo.MoE(pool, 0, top_k=2, rngs=nnx.Rngs(1), choice_bias=np.ones(16))
        nnx.update(blank, loader.restore(tmp_path / "state", nnx.state(blank)))
        assert_same_bits(jax.jit(blank.__call__)(X), before)
    assert_close(before, expected(X, 2))


@pytest.mark.parametrize("name", ["once", "twice", "around jit", "around vmap", "around scan", "with a policy"])
def test_checkpoint_runs_and_counts_the_experts_once(pool, moe, name):
    def loss(x):
        return (moe(x) ** 2).sum()

    checkpointed = {
        "once": jax.checkpoint(loss),
        "twice": jax.checkpoint(jax.checkpoint(loss)),
        "around jit": jax.checkpoint(jax.jit(loss)),
        "around vmap": jax.checkpoint(lambda x: jax.vmap(loss)(x).sum()),
        "around scan": jax.checkpoint(lambda x: jax.lax.map(loss, x).sum()),
        "with a policy": jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable),
    }[name]
    _, gradient = jax.block_until_ready(jax.jit(jax.value_and_grad(checkpointed))(X))
    pool.wait()
    assert chosen(pool) == pool.stats().usage.sum() == 6 * 2
    assert_close(gradient, np.asarray(jax.jit(jax.grad(loss))(X), np.float64))


INITS = {"eager": lambda init: init(), "abstract": nnx.eval_shape, "jit": lambda init: nnx.jit(init)()}


@pytest.mark.parametrize(
    ("first", "second"), [("abstract", "eager"), ("abstract", "jit"), ("eager", "abstract"), ("jit", "abstract")]
)
def test_an_abstract_init_and_a_real_one_never_both_add_layers(first, second):
    def init():
        return [
            jmo.MoE.from_arrays(router, layer.gate, layer.up, layer.down, layout="out_in", top_k=2, pool=pool)
            for router, layer in zip(ROUTERS, LAYERS[:2], strict=False)
        ]

    with jmo.ExpertPool(slots=0) as pool:
        model = INITS[first](init)
        with pytest.raises(ValueError, match=r"eval_shape.*MoE\(pool, layer"):
            INITS[second](init)
        assert pool.layers == 2
        moe = INITS[second](lambda: jmo.MoE(pool, 1, top_k=2, router=ROUTERS[1])) if first == "abstract" else model[1]
        assert_close(moe(X), expected(X, 1))
