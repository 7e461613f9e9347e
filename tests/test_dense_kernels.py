"""The native kernels around the experts, against plain JAX or NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, assert_same_bits, pool_of, random_layer

from jax_moe_offload.layers.addressed import Addressed
from jax_moe_offload.layers.linear import linear
from jax_moe_offload.models.blocks import delta_step
from jax_moe_offload.models.blocks.delta_heads import DeltaHeads, DeltaState
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.residual import Residual


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def pool(device, rng):
    with pool_of([random_layer(rng)]) as pool:
        pool.start()
        yield pool


def normal(rng, *shape, dtype="float32"):
    return jnp.asarray(rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 131, 64), (1, 70, 2368), (53, 9, 128), (2, 5, 50)])
def test_linear(pool, rng, dtype, tokens, rows, columns):
    x, matrix = normal(rng, 1, tokens, columns, dtype=dtype), normal(rng, rows, columns, dtype=dtype)
    expected = np.asarray(x).astype(np.float64) @ np.asarray(matrix).astype(np.float64).T
    assert_close(linear(x, matrix, pool, dtype=jnp.float32), expected)
    assert_close(linear(x, matrix, pool), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("hidden", "kinds"), [(48, ""), (2048, "wn"), (2880, "n"), (8192, "w"), (8200, "nw")])
def test_add_norm(pool, rng, dtype, hidden, kinds):
    """`kinds` has a letter for each term: wide for float32, narrow for the model's dtype."""
    x, scale = normal(rng, 3, 1, hidden), normal(rng, hidden, dtype=dtype)
    terms = tuple(normal(rng, *x.shape, dtype={"w": "float32", "n": dtype}[kind]) for kind in kinds)
    total, normed = Residual(x, terms, 0.25).normalize(RmsNorm("norm", hidden, 0.5, 1.0), scale, pool)
    x, scale, *terms = (np.asarray(array).astype(np.float64) for array in (x, scale, *terms))
    expected = x + 0.25 * sum(terms)
    assert (total.dtype, normed.dtype) == (np.float32, dtype)
    assert_close(total, expected)
    assert_close(normed, expected / np.sqrt((expected**2).mean(axis=-1, keepdims=True) + 0.5) * (scale[None, None] + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_an_address_that_the_pool_does_not_list_is_refused(pool, rng):
    x = normal(rng, 1, 64, dtype="bfloat16")
    with pytest.raises(jax.errors.JaxRuntimeError, match="lists no dense weight 7"):
        linear(x, Addressed(7, (8, 64), x.dtype), pool).block_until_ready()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_delta_step(pool, rng, dtype):
    heads = DeltaHeads("net", 3, 6, 128, 128, 4, 1e-6)
    weights = {"convolution": normal(rng, heads.channels, 1, 4, dtype=dtype), "norm": normal(rng, 128, dtype=dtype)}
    weights |= {"log_rate": normal(rng, 6) - 1, "step_bias": normal(rng, 6)}
    state = DeltaState(normal(rng, 3, 3, heads.channels), normal(rng, 3, 6, 128, 128))
    projected, mask = normal(rng, 3, 1, sum(heads.widths)), np.array([[True], [False], [True]])
    current = Pass(pool, jnp.zeros((3, 1), jnp.int32), 1, jnp.asarray(mask))
    found, expected = (
        jax.jit(lambda state, step=step: step(heads, weights, projected, state, current))(state)
        for step in (delta_step.in_one_kernel, delta_step.in_xla)
    )
    assert_close(found[0][mask], np.asarray(expected[0][mask], np.float64))
    assert_same_bits(found[1].window, expected[1].window)
    assert_close(found[1].memory, np.asarray(expected[1].memory, np.float64))
    assert_same_bits(found[1].memory[1], state.memory[1])
