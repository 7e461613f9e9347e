"""The contract that every policy keeps, and what sets each apart."""

import numpy as np
import pytest

from jax_moe_offload.placement import (
    LRU,
    POLICIES,
    Adaptive,
    Policy,
    Static,
    Threshold,
    Trace,
    Usage,
    check_moves,
    initial_placement,
    make_policy,
    simulate,
    synthesize,
)

every_policy = pytest.mark.parametrize("name", POLICIES)


def usage_of(experts, calls, weight=0.5):
    """The usage of `calls`, each a layer and its ids [tokens, top_k]."""
    layers, ids = [layer for layer, _ in calls], [np.atleast_2d(ids) for _, ids in calls]
    rows = [
        (call, token, layers[call] * experts + expert)
        for call, chosen in enumerate(ids)
        for (token, _), expert in np.ndenumerate(chosen)
    ]
    call, token, expert = np.array(rows, np.int32).reshape(-1, 3).T
    tokens = np.array([len(chosen) for chosen in ids], np.int32)
    return Usage(np.array(layers, np.int32), tokens, call, token, expert, np.full(len(rows), weight, np.float32))


def started(policy, layers, experts, scores=None):
    policy = make_policy(policy)
    policy.reset(layers, experts, None if scores is None else np.array(scores, float))
    return policy


def marks(shape, flat_ids=()):
    return np.isin(np.arange(np.prod(shape)), flat_ids).reshape(shape)


def proposal(policy, resident, busy=(), limit=99):
    busy = marks(resident.shape, busy)
    return check_moves(policy.propose(resident, busy, limit), resident, busy, limit).tolist()


def step(policy, resident, usage):
    policy.observe(usage)
    for incoming, outgoing in proposal(policy, resident, limit=resident.size):
        resident.put([incoming, outgoing], [True, False])


def decode_trace(ids, experts):
    return Trace(ids, np.zeros(len(ids), int), np.ones(len(ids), bool), experts)


def test_the_first_placement_goes_round_the_layers():
    assert initial_placement(3, 3, 5).astype(int).tolist() == [[1, 1, 0], [1, 1, 0], [1, 0, 0]]


def test_the_first_placement_takes_the_highest_scores_and_goes_round_on_ties():
    scores = np.array([[0, 0, 0], [0, 2, 1]])
    assert initial_placement(2, 3, 4, scores).astype(int).tolist() == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: make_policy("LFU"), ValueError, "policy='LFU'.*'adaptive'"),
        (lambda: make_policy(Threshold), TypeError, r"instance, Threshold\(\)"),
        (lambda: make_policy(None), TypeError, "policy=None lacks the methods reset, observe, propose, scores"),
        (lambda: Threshold(alpha=1), ValueError, "alpha=1 .*below 1"),
        (lambda: Threshold(alpha="0.9"), ValueError, "alpha='0.9'.*from 0 to 1"),
        (lambda: Threshold(epsilon=-0.1), ValueError, "epsilon=-0.1.*at least 0"),
        (lambda: Threshold(max_in_flight=1.5), ValueError, "max_in_flight=1.5.*whole number"),
        (lambda: Threshold(probability_weight=2), ValueError, "probability_weight=2"),
        (lambda: Adaptive(margin=float("nan")), ValueError, "margin=nan"),
        (lambda: initial_placement(2, 3, 7), ValueError, "slots=7.*0 to 6"),
        (lambda: initial_placement(2, 3, 0.5 * 6), ValueError, "slots=3.0.*whole number from 0 to 6"),
        (lambda: initial_placement(2, 3, 1, np.zeros((3, 2))), ValueError, r"\(3, 2\).*\(2, 3\)"),
    ],
)
def test_a_wrong_option_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        (None, "NoneType"),
        ([3, 0], r"shape \(2,\)"),
        ([[3.0, 0.0]], "float64"),
        ([[3, 0], [4]], r"integers \[n, 2\]"),
        ([[3, 0], [4, 1], [5, 2]], "3 moves with limit=2"),
        ([[6, 0]], "expert 6, which does not exist"),
        ([[-1, 0]], "expert -1, which does not exist"),
        ([[3, 0], [4, 0]], "expert 0, which it names twice"),
        ([[5, 0]], "expert 5, which is in a swap"),
        ([[3, 2]], "expert 2, which is in a swap"),
        ([[0, 3]], "expert 0, which is resident"),
        ([[3, 4]], "expert 4, which has no slot"),
    ],
)
def test_a_move_against_the_rules_is_named(moves, message):
    with pytest.raises(ValueError, match=message):
        check_moves(moves, marks((2, 3), [0, 1, 2]), marks((2, 3), [2, 5]), 2)


def test_a_users_policy_may_answer_with_lists():
    class Mine(Static):
        def propose(self, resident, busy, limit):
            return [] if resident[0, 1] else [(1, 0)]

    replay = simulate(decode_trace(np.ones((3, 1, 1), int), 2), Mine(), slots=1)
    assert (replay.misses.tolist(), replay.swaps.tolist()) == ([1, 0, 0], [1, 0, 0])


@every_policy
@pytest.mark.parametrize("slots", [0, 1, 2, 12, 23, 24])
@pytest.mark.parametrize(("lag", "limit"), [(0, None), (2, 2), (1, 0)])
def test_moves_keep_the_rules_at_any_budget(name, slots, lag, limit):
    assert isinstance(make_policy(name), Policy)
    replay = simulate(synthesize(3, 8, 3, requests=1, prompt=4, decode=60), name, slots, lag=lag, limit=limit)
    assert replay.swaps.any() == (name != "static" and 0 < slots < 24 and limit != 0)


@every_policy
def test_batching_of_calls_changes_nothing(name):
    rng = np.random.default_rng(0)
    layers = [*np.tile(np.arange(4), 70), *rng.integers(4, size=120)]
    calls = [(layer, rng.zipf(1.5, (rng.choice([1, 1, 8, 40]), 2)) % 16) for layer in layers]
    outcomes = []
    for size in (1, 3, 4, len(calls)):
        policy = started(name, 4, 16)
        for start in range(0, len(calls), size):
            policy.observe(usage_of(16, calls[start : start + size]))
            policy.observe(usage_of(16, []))
        outcomes.append((policy.scores(), proposal(policy, ~initial_placement(4, 16, 32))))
    for scores, moves in outcomes[1:]:
        np.testing.assert_allclose(scores, outcomes[0][0], rtol=1e-9)
        assert moves == outcomes[0][1]
    assert moves or name == "static"


@every_policy
def test_reset_forgets_everything(name):
    trace, policy = synthesize(2, 16, 2, requests=1), make_policy(name)
    np.testing.assert_array_equal(simulate(trace, policy, 8).misses, simulate(trace, policy, 8).misses)


@every_policy
@pytest.mark.parametrize("scores", [[0.1, 0.0, 0.9, 0.4], [-2e300, -1.7e308, 1.7e308, 5.0], [10, 0, 90, 40]])
def test_scores_on_any_scale_keep_their_order(name, scores):
    assert started(name, 1, 4, [scores]).scores()[0].argsort().tolist() == [1, 0, 3, 2]


@every_policy
def test_nothing_moves_while_nothing_misses(name):
    policy, resident = started(name, 2, 8), initial_placement(2, 8, 8)
    for token in range(40):
        policy.observe(usage_of(8, [(0, [token % 3]), (1, [0])]))
        assert proposal(policy, resident) == []


@pytest.mark.parametrize("alpha", [0, 1e-9, 0.5, 0.9])
def test_threshold_counters_follow_the_formula(alpha):
    rng = np.random.default_rng(0)
    policy, expected = started(Threshold(alpha=alpha, probability_weight=0.25), 2, 6), np.zeros((2, 6))
    for _ in range(3000):  # Long enough for the lazy decay to be settled.
        layer, ids, weight = rng.integers(2), rng.integers(6, size=(rng.integers(1, 4), 2)), rng.integers(9) / 8
        policy.observe(usage_of(6, [(layer, ids)], weight))
        expected[layer] = alpha * expected[layer] + (1 - alpha) * marks((6,), ids) * (0.75 + 0.25 * weight)
        assert np.allclose(policy.scores(), expected, rtol=1e-9, atol=1e-50)


def test_threshold_survives_a_nan_weight():
    policy = started(Threshold(probability_weight=0.5), 1, 2)
    policy.observe(usage_of(2, [(0, [1])], np.nan))
    np.testing.assert_allclose(policy.scores(), [[0, 0.05]])


@pytest.mark.parametrize(("hot", "moves"), [(0.625, []), (0.626, [[1, 0]])])
def test_threshold_needs_more_than_its_margin(hot, moves):
    assert proposal(started(Threshold(epsilon=0.25), 1, 2, [[0.5, hot]]), marks((1, 2), [0])) == moves


def test_threshold_takes_the_largest_gains_within_layers_and_the_lower_id_on_ties():
    scores = [[0.1, 0.1, 0.5, 0.5], [0.2, 0.1, 0.3, 0.9], [0.1, 0.1, 0.5, 0.5], [0.0, 0.0, 0.0, 0.0]]
    policy, resident = started(Threshold(max_in_flight=2), 4, 4, scores), initial_placement(4, 4, 8)
    assert proposal(policy, resident) == [[7, 5], [2, 0]]
    assert proposal(policy, resident, limit=1) == [[7, 5]]
    assert proposal(policy, resident, busy=[6, 4]) == [[2, 0]]  # Layer 1 has a swap pending, which also counts.
    assert proposal(policy, resident, busy=[6, 4, 14, 12]) == []


def test_lru_keeps_what_an_ordered_list_keeps():
    rng = np.random.default_rng(0)
    policy, resident, order = started(LRU(), 3, 6), initial_placement(3, 6, 7), []
    for _ in range(200):
        calls = [(layer, [rng.integers(6)]) for layer in range(3)]
        step(policy, resident, usage_of(6, calls))
        order = list(dict.fromkeys([layer * 6 + ids[0] for layer, ids in reversed(calls)] + order))
        assert resident.take(order[:7]).all()


@pytest.mark.parametrize("name", ["lru", "adaptive"])
def test_what_the_bus_cannot_take_now_is_proposed_later_best_first(name):
    policy, resident = started(name, 1, 6), marks((1, 6), [0, 1, 2])
    policy.observe(usage_of(6, [(0, [4]), (0, [5]), (0, [5])]))
    assert proposal(policy, resident, limit=0) == []
    assert proposal(policy, resident, limit=1) == [[5, 0]]
    assert proposal(policy, resident, busy=[5, 0]) == [[4, 1]]


def test_adaptive_moves_slots_to_the_layer_that_needs_them():
    policy, resident = started(Adaptive(), 2, 8), initial_placement(2, 8, 8)
    for token in range(50):
        step(policy, resident, usage_of(8, [(0, [0]), (1, [token % 7])]))
    assert resident.sum(axis=1).tolist() == [1, 7]


@pytest.mark.parametrize("chunk", [64, 2048])
@pytest.mark.parametrize(("hot", "prompt_ids"), [(2, (8, 32)), (8, (0, 32)), (8, (8, 32)), (8, (8, 16))])
def test_a_long_prompt_flushes_lru_but_not_adaptive(chunk, hot, prompt_ids):
    survivors = {}
    for name in ("lru", "adaptive"):
        rng = np.random.default_rng(0)
        policy, resident = started(name, 4, 32), initial_placement(4, 32, 4 * hot)[:, ::-1].copy()
        for _ in range(128):
            step(policy, resident, usage_of(32, [(layer, rng.permutation(hot)[:2]) for layer in range(4)]))
        for _ in range(2048 // chunk):
            step(policy, resident, usage_of(32, [(layer, rng.integers(*prompt_ids, (chunk, 2))) for layer in range(4)]))
        survivors[name] = resident[:, :hot].mean()
    assert survivors["adaptive"] == 1
    assert survivors["lru"] < 0.5


@pytest.mark.parametrize(("decode", "large_calls"), [(0, 1), (100, 150)])
def test_adaptive_follows_large_calls_into_unused_slots_at_once_and_into_hot_ones_in_time(decode, large_calls):
    policy, resident = started(Adaptive(), 1, 8), initial_placement(1, 8, 2)
    for ids in [[[0, 1]]] * decode + [[[6, 7]] * 32] * large_calls:
        step(policy, resident, usage_of(8, [(0, ids)]))
    assert resident.nonzero()[1].tolist() == [6, 7]


def zipf_routing(exponent, repeat, new_topic_every):
    """Top 4 of 64 in 8 layers. `repeat` is the chance that an expert's luck lasts another token."""
    rng, ids = np.random.default_rng(0), []
    luck = rng.gumbel(size=(8, 64))
    for token in range(768):
        if token % new_topic_every == 0:
            popularity = -exponent * np.log1p(rng.random((8, 64)).argsort())
        luck = np.where(rng.random((8, 64)) < repeat, luck, rng.gumbel(size=(8, 64)))
        ids.append((-popularity - luck).argsort()[:, :4])
    return decode_trace(np.array(ids), 64)


ROUTINGS = {
    "generated": lambda: synthesize(8, 64, 4, requests=3, prompt=0),
    "steady favourites": lambda: zipf_routing(1.0, 0.0, 768),
    "changing topics": lambda: zipf_routing(1.2, 0.0, 128),
    "repeats": lambda: zipf_routing(0.5, 0.7, 768),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("slots", [128, 256])
@pytest.mark.parametrize("lag", [0, 2])
def test_adaptive_keeps_up_with_the_better_of_lru_and_threshold(routing, slots, lag):
    trace = ROUTINGS[routing]()
    adaptive, lru, threshold = (simulate(trace, name, slots, lag=lag) for name in ("adaptive", "lru", "threshold"))
    assert adaptive.misses_per_token <= 1.03 * min(lru.misses_per_token, threshold.misses_per_token)


def test_adaptive_hardly_swaps_when_favourites_are_steady():
    trace = ROUTINGS["steady favourites"]()
    adaptive, eager, lru = (simulate(trace, policy, 128) for policy in (Adaptive(), Adaptive(margin=0), LRU()))
    assert adaptive.swaps_per_token < min(0.5 * eager.swaps_per_token, 0.1 * lru.swaps_per_token)
    assert adaptive.misses_per_token < 0.85 * lru.misses_per_token
