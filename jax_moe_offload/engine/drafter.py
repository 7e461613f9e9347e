"""Chooses the drafts of each step: how many for each sequence, and from where. It changes the speed, and no token."""

import collections
import dataclasses
import itertools
import operator
import weakref
from typing import NamedTuple

import numpy as np

from jax_moe_offload.engine.decode_programs import GUESSED_TOKENS
from jax_moe_offload.engine.layout import decode_size
from jax_moe_offload.engine.lookup import LONGEST_MATCH, SHORTEST_MATCH, Lookup
from jax_moe_offload.engine.programs import Key, Programs, step_keys
from jax_moe_offload.engine.runner import Lineup, Outcome, Runner
from jax_moe_offload.engine.sequence import Sequence
from jax_moe_offload.engine.step_costs import StepCosts, StepShape
from jax_moe_offload.placement import TraceRecorder

# The acceptance rates that are assumed until measured: of a lookup's draft after a match of 2, 4, 8, 16 or 32 tokens,
# and of the draft layer's.
_MATCH_PRIORS = 0.35, 0.6, 0.8, 0.92, 0.97
_LAYER_PRIOR = 0.75
_PRIOR_TRIALS = 4  # A prior counts as so many trials.
# In one sequence's rate, the draft layer's overall rate counts as so many trials. With fewer, a few rejections would
# end that sequence's drafts.
_OTHERS_TRIALS = 12
_MATCH_MEMORY = 100  # A lookup's rate is averaged over about so many trials.
# The draft layer's rates are averaged over about so many steps, whether they draft or not. So a rate that stopped the
# drafts drifts back to its prior, and they are tried again.
_SEQUENCE_MEMORY, _LAYER_MEMORY = 100, 2000
_COMPARED_DRAFTS = 3  # The lookup and the draft layer are compared on their first few drafts.
_LEAST_CHANCE = 0.1  # of acceptance, for a draft to be considered
_LEAST_GAIN = 1.03  # the speed-up over a step without drafts that they must promise
_LEAST_COMPILE_SECONDS = 1.0
_RETIMING_SHARE = 0.01  # of the time, which may be lost to plain steps that run only to be timed
_EARLY_TOKENS = 32  # of an answer; see `StepCosts.add`


@dataclasses.dataclass
class _Rate:
    """A rate of success, in which older trials count less and less."""

    successes: float = 0.0
    trials: float = 0.0

    def add(self, successes: int, trials: int, kept: float) -> None:
        self.successes, self.trials = self.successes * kept + successes, self.trials * kept + trials

    def given(self, prior: float, weight: float = _PRIOR_TRIALS) -> float:
        return (self.successes + prior * weight) / (self.trials + weight)


class Offer(NamedTuple):
    """The drafts that one sequence could have."""

    chances: list[float]  # for each draft, the chance that it and all before it are accepted
    by_layer: bool = False  # They come from the draft layer, and not from a lookup.


class Drafter:
    """The host checks a lookup's guess at every token, even one that it did not draft.

    So it knows the lookup's acceptance rate before the device spends any time on it.
    """

    def __init__(self, programs: Programs, most: int | None = None, weighs: bool | None = None) -> None:
        """`most` and `weighs` default to the layout's. Unless it `weighs` their cost, it takes all possible drafts."""
        self._programs, layout = programs, programs.layout
        self._most = layout.drafts if most is None else most
        self._weighs = layout.weighs_drafts if weighs is None else weighs
        self._costs = StepCosts()
        self._lookups: weakref.WeakKeyDictionary[Sequence, Lookup] = weakref.WeakKeyDictionary()
        self._match_rates = [_Rate() for _ in _MATCH_PRIORS]
        self._layer_rate = _Rate()
        self._own_rates: weakref.WeakKeyDictionary[Sequence, _Rate] = weakref.WeakKeyDictionary()
        # Seconds lost so far for want of each size of step that is not compiled.
        self._forgone: dict[int, float] = collections.defaultdict(float)
        self._retiming_credit = 0.0  # seconds

    def lineup(self, sequences: list[Sequence]) -> Lineup:
        """Chooses the likeliest drafts of all sequences. While a trace is recorded it chooses none."""
        is_traced = any(isinstance(own, TraceRecorder) for own in self._programs.model.pool.observers)
        room = self._programs.layout.step_entries - len(sequences) if self._most and not is_traced else 0
        offers = [self.offer(own, min(self._most, room, own.room_for_drafts)) for own in sequences] if room else []
        ranked = [(chance, at) for at, offer in enumerate(offers) for chance in offer.chances]
        ranked = sorted(ranked, key=operator.itemgetter(0), reverse=True)[:room]

        def taking(count: int) -> Lineup:
            counts = collections.Counter(at for _, at in ranked[:count])
            by_layer = [at in counts and offers[at].by_layer for at in range(len(sequences))]
            return Lineup(sequences, [counts[at] for at in range(len(sequences))], by_layer)

        if not (self._weighs and ranked):
            return taking(len(ranked))
        if self._costs.measured(StepShape(len(sequences))) is None:
            return taking(0)
        costs = self._costs.estimates(len(sequences), any(offer.by_layer for offer in offers), len(ranked))
        tokens = itertools.accumulate((chance for chance, _ in ranked), initial=float(len(sequences)))
        speeds = [own / cost for own, cost in zip(tokens, costs, strict=True)]
        speeds[0] *= _LEAST_GAIN
        best_first = sorted(range(len(speeds)), key=speeds.__getitem__, reverse=True)
        ready = next(count for count in best_first if not count or not self._missing(taking(count)))
        if (best := best_first[0]) != ready:
            size = decode_size(len(sequences) + best)
            self._forgone[size] += costs[ready] * (1 - speeds[ready] / speeds[best])
            # Compiling holds every request up, so it waits until as much time has been lost without it.
            if self._forgone[size] > max(_LEAST_COMPILE_SECONDS, self._programs.seconds_for_a_step):
                self._programs.compile(self._missing(taking(best)), lambda *_: None)
                self._forgone[size], ready = 0, best
        loss = costs[0] - len(sequences) / speeds[ready]
        return taking(0 if ready and self._retimes(costs[ready], loss) else ready)

    def offer(self, sequence: Sequence, most: int) -> Offer:
        chances, of_layer = self._lookup_chances(sequence, most), self._layer_chances(sequence, most)
        if by_layer := sum(of_layer[:_COMPARED_DRAFTS]) > sum(chances[:_COMPARED_DRAFTS]):
            chances = of_layer
        return Offer([chance for chance in chances if chance >= _LEAST_CHANCE or not self._weighs], by_layer)

    def draft(self, runner: Runner, lineup: Lineup) -> None:
        """Dispatches the programs that write each row's drafts."""
        runner.draft(lineup)
        if guessed := [own for own, count, by_layer in zip(*lineup, strict=True) if count and not by_layer]:
            runner.guess([np.hstack([own.row, *self._lookups[own].guess(GUESSED_TOKENS)]) for own in guessed])

    def observe(self, lineup: Lineup, outcomes: list[Outcome], seconds: float) -> None:
        """Learns from a step's acceptance, and from its time if it ran all the drafts that were planned."""
        if all(own.tokens and own.drafted == count for own, count in zip(outcomes, lineup.drafts, strict=True)):
            is_early = all(len(sequence.token_ids) < _EARLY_TOKENS for sequence in lineup.sequences)
            self._costs.add(StepShape(len(outcomes), sum(lineup.drafts), any(lineup.by_layer)), seconds, is_early)
        for outcome, by_layer in zip(outcomes, lineup.by_layer, strict=True):
            if outcome.tokens and (own := self._own_rates.get(outcome.sequence)) is not None:
                # The drafts after a wrong one were never tried.
                tried = (len(outcome.tokens) - 1, min(len(outcome.tokens), outcome.drafted)) if by_layer else (0, 0)
                own.add(*tried, 1 - 1 / _SEQUENCE_MEMORY)
                self._layer_rate.add(*tried, 1 - 1 / _LAYER_MEMORY)

    def _retimes(self, cost: float, loss: float) -> bool:
        """Whether to run a plain step, which loses `loss` seconds, in the place of one with drafts that takes `cost`.

        The less drafts seem to gain, the likelier it is that they lose, and the cheaper it is to find out.
        """
        self._retiming_credit += _RETIMING_SHARE * cost
        if is_due := self._retiming_credit >= loss:
            self._retiming_credit = 0.0
        return is_due

    def _layer_chances(self, sequence: Sequence, most: int) -> list[float]:
        if self._programs.decoder.draft is None:
            return []
        rate = self._own_rates.setdefault(sequence, _Rate()).given(self._layer_rate.given(_LAYER_PRIOR), _OTHERS_TRIALS)
        return [rate ** (1 + ahead) for ahead in range(most)]

    def _lookup_chances(self, sequence: Sequence, most: int) -> list[float]:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(sequence.request.prompt, sequence.request.max_new_tokens)
        lookup.follow(sequence.token_ids, self._observe_match)
        if not lookup.length:
            return []
        unknown = sequence.dispatched - len(sequence.token_ids)  # The guess must be right about these too.
        rates = [rate.given(prior) for rate, prior in zip(self._match_rates, _MATCH_PRIORS, strict=True)]
        steps = (rates[_class_of(lookup.length + ahead)] for ahead in range(unknown + most))
        return list(itertools.accumulate(steps, operator.mul))[unknown:]

    def _missing(self, lineup: Lineup) -> list[Key]:
        keys = step_keys([sequence.request for sequence in lineup.sequences], lineup.size)
        return self._programs.missing(keys + self._programs.draft_keys(max(sum(lineup.by_layer), 1)))

    def _observe_match(self, length: int, is_right: bool) -> None:
        self._match_rates[_class_of(length)].add(is_right, 1, 1 - 1 / _MATCH_MEMORY)


def _class_of(length: int) -> int:
    return (min(length, LONGEST_MATCH) // SHORTEST_MATCH).bit_length() - 1
