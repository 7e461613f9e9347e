"""How long decode steps take, by their shape. Only recent steps count, since contexts and the placement change."""

import collections
import statistics
from typing import NamedTuple

_FEWEST, _MOST = 3, 7  # timings of a shape, whose median is its cost
# A timing counts for so many steps. An early one's life grows as the engine runs, or short answers would keep trying
# every shape again.
_LIFE, _LEAST_EARLY_LIFE = 512, 16
# What one more draft is assumed to cost, as a share of a plain step. It is low, so that a wider step gets a try.
_DRAFT_SHARE = 0.12


class StepShape(NamedTuple):
    sequences: int
    drafts: int = 0  # of all its sequences together
    by_layer: bool = False  # The draft layer runs for it.


class _Timing(NamedTuple):
    seconds: float
    last_step: int  # for which it counts


class StepCosts:
    def __init__(self) -> None:
        self._steps = 0
        self._timings: dict[StepShape, collections.deque[_Timing]] = {}

    def add(self, shape: StepShape, seconds: float, is_early: bool) -> None:
        """Early in an answer the placement has yet to follow, so those slow steps count only for want of others."""
        self._steps += 1
        if not is_early or self.measured(shape) is None:
            life = min(_LEAST_EARLY_LIFE + self._steps // 2, _LIFE) if is_early else _LIFE
            timing = _Timing(seconds, self._steps + life)
            self._timings.setdefault(shape, collections.deque(maxlen=_MOST)).append(timing)

    def measured(self, shape: StepShape) -> float | None:
        recent = [own.seconds for own in self._timings.get(shape, ()) if own.last_step >= self._steps]
        return statistics.median(recent) if len(recent) >= _FEWEST else None

    def estimates(self, sequences: int, by_layer: bool, most: int) -> list[float]:
        """The seconds of a step with 0 to `most` drafts. Unmeasured ones are interpolated; that with 0 is required."""
        plain = self.measured(StepShape(sequences))
        assert plain is not None
        costs = [plain]
        for drafts in range(1, most + 1):
            if (seconds := self.measured(StepShape(sequences, drafts, by_layer))) is not None:
                last, gap = costs[-1], drafts + 1 - len(costs)
                costs += [last + (seconds - last) * step / gap for step in range(1, gap + 1)]
        step = plain * _DRAFT_SHARE * (1 + by_layer) / sequences**0.5
        if len(costs) > 1:
            step = min(step, max(costs[-1] - plain, 0) / (len(costs) - 1))
        return costs + [costs[-1] + step * further for further in range(1, most + 2 - len(costs))]
