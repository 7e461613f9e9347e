"""The routing that `bench` generates."""

import numpy as np
import pytest
from support.checkpoints import SMALL_CONFIGS

from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.bench.workload import SHORT_PROMPT, Workload
from jax_moe_offload.placement import synthesize


@pytest.mark.parametrize(("family", "flat"), [("qwen4_exp", True), ("qwen3_5_moe", False)])
def test_only_flash_nexts_family_gets_flat_routing_and_in_every_kind_of_request(family, flat):
    work = Workload.of(random_checkpoint({"model_type": family, **SMALL_CONFIGS[family]}, None), None, 1, 8)
    expected = synthesize(*work.routing_shape, 1, SHORT_PROMPT, 8, flat=flat).experts
    for request in (*work.decode(), *work.prompts(20, 1), *work.batch(1)):
        np.testing.assert_array_equal(request.choices, expected[: len(request.choices)])
