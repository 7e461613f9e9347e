"""The policy that swaps within a layer when one counter passes another by a margin."""

import dataclasses

import numpy as np

from jax_moe_offload.checks import check_count, check_number
from jax_moe_offload.placement.averages import MovingAverages, sweeps
from jax_moe_offload.placement.policy import NO_MOVES
from jax_moe_offload.placement.usage import Usage


@dataclasses.dataclass(eq=False)
class Threshold:
    """Swaps a layer's hottest expert without a slot for its coldest with one. Every layer keeps its number of slots.

    A layer has one swap pending at most. The largest gains go first, and ties go to the lower id.

    Attributes:
        alpha: each call of a layer makes its counters `alpha*c + (1-alpha)*selected`.
        epsilon: a swap needs `hot > (1+epsilon)*cold`.
        max_in_flight: the most swaps pending at once.
        probability_weight: with this as `w`, an expert that the call chose has `selected = (1-w) + w*p`, where `p`
            is its mean routing weight over the tokens that chose it.
    """

    alpha: float = 0.9
    epsilon: float = 0.1
    max_in_flight: int = 4
    probability_weight: float = 0.0

    def __post_init__(self) -> None:
        if check_number("alpha", self.alpha, 0, 1) == 1:
            raise ValueError(f'alpha={self.alpha!r} freezes the counters; give a number below 1, or policy="static"')
        check_number("epsilon", self.epsilon, 0)
        check_count("max_in_flight", self.max_in_flight, 1)
        check_number("probability_weight", self.probability_weight, 0, 1)

    def reset(self, layers: int, experts: int, scores: np.ndarray | None) -> None:
        self._experts = experts
        self._counters = MovingAverages(1, layers, experts, scores)

    def observe(self, usage: Usage) -> None:
        for sweep in sweeps(usage):
            choices = np.bincount(sweep.expert)
            chosen = (choices > 0).nonzero()[0]
            selected = np.full(len(chosen), 1.0 - self.probability_weight)
            if self.probability_weight:
                weights = np.where(np.isfinite(sweep.weight), np.abs(sweep.weight), 0)  # A NaN would never decay.
                selected += self.probability_weight * np.bincount(sweep.expert, weights)[chosen] / choices[chosen]
            self._counters.add(sweep.call_layer, self.alpha, chosen, selected)

    def propose(self, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
        room = min(limit, self.max_in_flight - int(np.count_nonzero(busy & ~resident)))
        if room <= 0:
            return NO_MOVES
        counters, layers = self._counters.mix(), np.arange(len(resident))
        outside, inside = counters * ~resident, np.where(resident, counters, np.finfo(np.float32).max)
        hottest, coldest = outside.argmax(axis=1), inside.argmin(axis=1)
        hot, cold = outside[layers, hottest], inside[layers, coldest]
        due = np.flatnonzero((hot > (1 + self.epsilon) * cold) & ~busy.any(axis=1))
        best = due[np.argsort((cold - hot)[due], kind="stable")[:room]]
        return np.array([hottest[best], coldest[best]]).T + best[:, None] * self._experts

    def scores(self) -> np.ndarray:
        return self._counters.mix()
