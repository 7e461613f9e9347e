"""The routing kernel, against its reference."""

import numpy as np
import pytest
from support.operations import exact, normal, on_gpu, run
from support.reference import assert_close

from jax_moe_offload.ops import route
from jax_moe_offload.ops.router import Routing


@on_gpu
@pytest.mark.parametrize(
    ("experts", "routing", "biased", "traced"),
    [
        (260, Routing(4), False, False),
        (260, Routing(4, scale=2.0), False, True),
        (60, Routing(4, renormalize=False), False, False),
        (160, Routing(4, renormalize=False, scale=16.0, groups=8, top_groups=3), False, False),
        (160, Routing(4, renormalize=False, groups=8, top_groups=3, group_best=1), False, False),
        (600, Routing(4), False, False),
        (128, Routing(4, "sigmoid"), True, False),
        (256, Routing(4, "sigmoid", scale=2.5, groups=8, top_groups=2), True, False),
        (8, Routing(4, "sigmoid", groups=8, top_groups=5), True, False),
    ],
)
def test_route(runtime, rng, experts, routing, biased, traced):
    projected = normal(rng, 16, 700) + 9 * (np.arange(700) >= experts).astype(np.float32)
    choices, bias = np.full((16, 3, 4), route.OWN_CHOICE, np.int32), normal(rng, experts) / 4 if biased else None
    choices[1], choices[3, 2], choices[4, 1] = -1, [7, 0, 3, 2], 5
    assert route.supports(runtime, routing, experts)

    def call(runtime, projected, bias, choices, layer, scales):
        return route.route(routing, experts, projected, bias, choices, layer if traced else 2, runtime, scales)

    ids, weights = run(runtime, call, projected, bias, choices, 2, None)
    expected = route.reference(routing, projected[:, :experts], bias, choices[:, 2])
    np.testing.assert_array_equal(ids, expected[0])
    assert_close(weights, exact(expected[1]))
    scales, real = normal(rng, experts), np.asarray(ids) >= 0
    scaled = run(runtime, call, projected, bias, choices, 2, scales)[1]
    assert_close(np.asarray(scaled)[real], (exact(weights) * scales[ids])[real])
