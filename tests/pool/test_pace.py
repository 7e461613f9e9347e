"""Swaps keep what calls have uploaded, and copy other experts only while PCIe is idle."""

import numpy as np
import pytest

from jax_moe_offload import LRU, Adaptive
from jax_moe_offload.placement import Trace, check_moves
from jax_moe_offload.pool.pace import Pace

STEP, EACH = 1e-3, 50e-6  # in seconds, so that PCIe carries 20 experts in a step


@pytest.mark.parametrize(("uploads_a_step", "copies_a_step"), [(0, 20), (2, 13.1), (10, 1.25), (30, 0.032)])
def test_copies_give_way_to_uploads(uploads_a_step, copies_a_step):
    pace, copies = Pace(0.0), []
    for step in range(1, 1201):
        copies.append(pace.allowed(step * STEP, EACH, 1 + step * uploads_a_step, pending=0))
        pace.spend(copies[-1])
    assert np.mean(copies[200:]) == pytest.approx(copies_a_step, rel=0.05)


def test_no_more_copies_wait_than_two_steps_carry():
    assert [Pace(0.0).allowed(0.01, 1 / 1024, 0, pending) for pending in (0, 15, 30)] == [20, 5, 0]


@pytest.mark.parametrize("policy", [Adaptive, LRU])
def test_an_uploaded_expert_is_kept_beyond_the_limit_on_copies(policy):
    policy, resident, busy = policy(), np.arange(16)[None] >= 8, np.zeros((1, 16), bool)
    policy.reset(1, 16, None)
    policy.observe(
        Trace(np.array([[[0, 1, 2, 3, 4]]], np.uint16), np.zeros(1, np.uint16), np.ones(1, bool), 16).usage(0, 1)
    )

    def incoming(uploaded, copies):
        policy.note_uploads(np.array(uploaded, np.int32))
        limit = copies + len(uploaded)
        return sorted(check_moves(policy.propose(resident, busy, limit), resident, busy, limit)[:, 0])

    assert incoming([4, 3, 7], copies=1) == [0, 3, 4]  # No router chose 7, and its move goes to no other.
    assert incoming([], copies=5) == [1, 2]
