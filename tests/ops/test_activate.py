"""A dense MLP's activation, against NumPy in float64."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.operations import DTYPES, exact, normal, run
from support.reference import assert_close

from jax_moe_offload.ops.activate import activate


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "relu2"])
def test_activate(runtime, rng, dtype, scaled, activation):
    projected = 3 * normal(rng, 3, 1, 620)
    inner = run(
        runtime, lambda runtime, x: activate(x, activation, 7, 300, scaled, jnp.dtype(dtype), runtime), projected
    )
    _, gate, up, logit, _ = np.split(exact(projected), [7, 307, 607, 608], axis=-1)
    expected, logit = {
        "silu": (gate / (1 + np.exp(-gate)) * up, logit),
        "gelu": (gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up, logit),
        "relu2": (np.maximum(gate, 0) ** 2, up[..., :1]),
    }[activation]
    assert inner.dtype == dtype
    assert_close(inner, expected / (1 + scaled * np.exp(-logit)))
