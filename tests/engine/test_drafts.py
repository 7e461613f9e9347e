"""Where drafts come from, and how many are taken. test_histories.py holds their bits, for every kind of layer."""

import itertools
import statistics
import types

import numpy as np
import pytest
from support.drafting import assert_drafts_change_nothing, side_by_side
from support.histories import WIDE

from jax_moe_offload import load
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.engine.layout import parse_drafts
from jax_moe_offload.engine.lookup import Lookup
from jax_moe_offload.engine.runner import Outcome
from jax_moe_offload.engine.sequence import Request, Sequence
from jax_moe_offload.server import log
from jax_moe_offload.server.metrics import Metrics
from jax_moe_offload.streams import Tally


def test_a_lookup_follows_the_longest_match_and_finds_another_when_that_ends():
    lookup, seen = Lookup(np.array([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2], np.int32), 9), []

    def guess(answer):
        lookup.follow(answer, lambda *observed: seen.append(observed))
        first, tokens = lookup.guess(16)
        return lookup.length and tokens[11 + len(answer) - first :][:4].tolist()

    assert guess([3]) == [4, 5, 9, 2] and guess([3, 4]) == [5, 9, 2, 3]
    assert not guess([3, 4, 8]) and seen == [(3, True), (4, False)]
    assert guess([3, 4, 8, 4, 8]) == [4, 8, 4, 8]


def test_a_lookup_has_a_guess_whenever_the_latest_pair_has_occurred_before():
    text = (248000 - np.random.default_rng(0).integers(20, size=600)).tolist()
    lookup, pairs = Lookup(np.array(text[:100], np.int32), 500), list(itertools.pairwise(text))
    for end in range(101, len(text), 2):
        lookup.follow(text[100:end], lambda *_: None)
        assert bool(lookup.length) == (pairs[end - 2] in pairs[: end - 2])


class Machine:
    """Stands for the programs and the device. A step takes 1 ms, and `slope` ms more for each draft."""

    def __init__(self, has_layer, slope, compiled=True):
        self.layout = types.SimpleNamespace(drafts=7, weighs_drafts=True, step_entries=16)
        self.decoder = types.SimpleNamespace(draft=has_layer or None)
        self.model = types.SimpleNamespace(pool=types.SimpleNamespace(observers=[]))
        self.slope, self.compiled, self.seconds_for_a_step, self.drafter = slope, compiled, 0, Drafter(self)
        self.rng = np.random.default_rng(0)
        self.plain = 1  # ms for a step without drafts

    def draft_keys(self, sequences):
        return []

    def missing(self, keys):
        return [] if self.compiled else keys

    def compile(self, keys, progress):
        self.compiled = True

    def speed(self, acceptance, tokens=1500, text=None, cold=0):
        """Over that of plain steps. With a `text`, the answer copies it. The first `cold` tokens take twice as long."""
        rng, seconds = self.rng, 0
        text = rng.integers(2**30, size=2 * tokens + 16) if text is None else np.tile(text, 3)
        sequence = Sequence(Request(text[:tokens].astype(np.int32), tokens + 9), table_end=2**30)
        while len(sequence.token_ids) < tokens:
            lineup = self.drafter.lineup([sequence])
            (drafts,) = lineup.drafts
            accepted = int(np.cumprod(rng.random(drafts) < acceptance).sum())
            sequence.token_ids += text[tokens + sequence.dispatched :][: 1 + accepted].tolist()
            sequence.dispatched = len(sequence.token_ids)
            step = (1 + self.slope * drafts if drafts else self.plain) / 1000
            step *= 1 + (len(sequence.token_ids) <= cold)
            self.drafter.observe(lineup, [Outcome(sequence, [(0, None)] * (1 + accepted), drafts, None)], step)
            seconds += step
        return len(sequence.token_ids) / seconds / 1000


@pytest.mark.parametrize(
    ("acceptance", "slope"), [(0.8, 0.25), (0.8, 0.5), (0.95, 0.1), (0.6, 0.3), (0, 0.25), (0.8, 1.0)]
)
def test_auto_comes_near_the_best_fixed_number_of_drafts_which_may_be_none(acceptance, slope):
    best = max(sum(acceptance**ahead for ahead in range(1 + most)) / (1 + slope * most) for most in range(8))
    assert Machine(True, slope).speed(acceptance) > best * (0.93 if best > 1 else 0.98)


def test_slow_first_steps_do_not_keep_drafts_that_lose():
    assert Machine(True, 1.1).speed(0.8, 500, cold=4) > 0.95


@pytest.mark.parametrize(("slope", "least"), [(0.25, 1.5), (0.9, 0.97)])
def test_the_slow_start_of_each_answer_does_not_mislead_auto(slope, least):
    machine, plain = Machine(True, slope), 250 / (250 + 20)
    assert np.mean([machine.speed(0.8, 250, cold=20) for _ in range(4)]) > least * plain


@pytest.mark.parametrize(("slope", "least"), [(0.25, 1.6), (1.0, 0.97)])
def test_short_answers_do_not_keep_auto_trying(slope, least):
    machine = Machine(True, slope)
    assert statistics.harmonic_mean(machine.speed(0.8, 24) for _ in range(200)) > least


def test_drafts_stop_once_they_have_come_to_lose():
    machine = Machine(True, 0.5)
    assert machine.speed(0.8, 300) > 1.1
    machine.plain = 0.5
    machine.speed(0.8, 150)
    assert machine.speed(0.8, 100) == pytest.approx(2)


def test_a_lookup_costs_nothing_until_text_repeats_and_compiles_once_that_has_cost_a_second():
    machine, text = Machine(False, 0.1, compiled=False), np.arange(900)
    assert machine.speed(0) == pytest.approx(1) and not machine.compiled
    assert machine.speed(1, 900, text) == pytest.approx(1) and not machine.compiled
    assert machine.speed(1, 900, text) > 1.5 and machine.speed(1, 900, text) > 4


@pytest.mark.parametrize("wrong", ["all", "8", 8, -1, True, 1.0, None])
def test_a_wrong_number_of_drafts_is_refused(wrong):
    with pytest.raises((ValueError, TypeError), match="drafts"):
        parse_drafts(wrong)


def test_the_servers_log_and_metrics_count_drafts():
    tally, metrics = Tally(9, 0, 9, 50, True, 0.1, 20.0, drafted=40, accepted=30), Metrics()
    metrics.observe([tally, tally], 0)
    assert b'{kind="drafted"} 80.0' in metrics.text() and b'{kind="accepted"} 60.0' in metrics.text()
    entry = log.Entry(1, choices=[types.SimpleNamespace(tally=lambda: tally)] * 2)
    assert log._tokens(entry)[-1] == "drafts 80, accepted 75.0%"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_exp", "glm4_moe_lite", "deepseek_v4", "glm5_next"])
def test_a_draft_layer_changes_no_bit_of_a_model_that_is_loaded_without_drafts(family):
    config = {"model_type": family, "vocab_size": 8192, "num_mtp_layers": 1, **WIDE[family]}
    options = {"resident": 0.5, "max_context": 4096, "quantize": "int4", "quantize_dense": "int8"}
    request = dict(prompt=np.arange(700), max_new_tokens=40, temperature=1.0, seed=0, logprobs=2)
    with load(random_checkpoint(config, "int4"), drafts=0, **options) as llm:
        expected = llm.generate(**request)
    with load(random_checkpoint(config, "int4"), drafts=3, **options) as llm:
        assert llm.generate(**request).logprobs == expected.logprobs
        (found,) = side_by_side(llm, [request], [expected], 0.7)
        assert found.logprobs == expected.logprobs and found.accepted_tokens > 10
        assert_drafts_change_nothing(llm, len(family), (2530, 100), 100)
