"""The residual addition and its norms, against NumPy in float64."""

import numpy as np
import pytest
from support.operations import DTYPES, exact, normal, run
from support.reference import assert_close

from jax_moe_offload.ops.norm import Norm, Normed, Residual, add, add_norm


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "kinds"), [(48, ""), (2048, "wn"), (2880, "n"), (8192, "w"), (8200, "nw")])
def test_add_norm(runtime, rng, dtype, hidden, kinds):
    """`kinds` has a letter for each term: wide for float32, narrow for the model's dtype."""

    def call(runtime, x, scale, *terms):
        return add_norm(Residual(x, terms, 0.25), Norm(scale, 0.5, 1.0), dtype, runtime)

    x, scale = normal(rng, 3, 1, hidden), normal(rng, hidden, dtype=dtype)
    terms = [normal(rng, *x.shape, dtype={"w": "float32", "n": dtype}[kind]) for kind in kinds]
    total, normed = run(runtime, call, x, scale, *terms)
    expected = exact(x) + 0.25 * sum(map(exact, terms))
    assert (total.dtype, normed.dtype) == (np.float32, dtype)
    assert_close(total, expected)
    assert_close(normed, expected / np.sqrt((expected**2).mean(axis=-1, keepdims=True) + 0.5) * (exact(scale) + 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "each_normed"), [(2816, True), (52, False), (50, True)])
def test_add_norm_with_norms_of_the_terms(runtime, rng, dtype, hidden, each_normed):
    def call(runtime, x, scales, scalar, *terms):
        norms = [Norm(scale, 0.1 * (index + 1)) for index, scale in enumerate(scales)]
        terms = tuple(map(Normed, terms, norms)) if each_normed else terms
        stream = Residual(x, terms, norm=norms[2], scalar=scalar)
        return *add_norm(stream, norms[3]._replace(gain=0.3), dtype, runtime), add(stream, scales.dtype, runtime)

    def normalized(x, index):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 0.1 * (index + 1)) * exact(scales[index])

    x, scales = normal(rng, 3, 1, hidden), normal(rng, 4, hidden, dtype=dtype)
    terms = normal(rng, *x.shape), normal(rng, *x.shape, dtype=dtype)
    total, normed, alone = run(runtime, call, x, scales, np.float32([0.7]), *terms)
    output = sum(normalized(exact(term), index) if each_normed else exact(term) for index, term in enumerate(terms))
    expected = (x + normalized(output, 2)) * 0.7
    assert_close(total, expected), assert_close(alone, expected)
    assert_close(normed, 0.3 * normalized(expected, 3))
