"""How long decode steps take, by their shape. Only recent steps count, since contexts and the placement change."""

import collections
import statistics
from typing import NamedTuple

_FEWEST, _MOST = 3, 7  # timings of a shape, whose median is its cost
# A shape's timings are dropped once it has not run for so many steps. A plain step's first ones go sooner: they are
# slow while the placement settles, and would make any drafts look cheap.
_FIRST_STALE_STEPS, _STALE_STEPS = 16, 512
# What one more draft is assumed to cost, as a share of a plain step. It is low, so that a wider step gets a try.
_DRAFT_SHARE = 0.12


class StepShape(NamedTuple):
    sequences: int
    drafts: int = 0  # of all its sequences together
    by_layer: bool = False  # The draft layer runs for it.


class StepCosts:
    def __init__(self) -> None:
        self._steps = 0
        self._timings: dict[StepShape, collections.deque[float]] = {}
        self._last_timed: dict[StepShape, int] = {}

    def add(self, shape: StepShape, seconds: float) -> None:
        self._steps += 1
        if not self._is_fresh(shape):
            self._timings[shape] = collections.deque(maxlen=_MOST)
        self._timings[shape].append(seconds)
        self._last_timed[shape] = self._steps

    def measured(self, shape: StepShape) -> float | None:
        timings = self._timings[shape] if self._is_fresh(shape) else ()
        return statistics.median(timings) if len(timings) >= _FEWEST else None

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

    def _is_fresh(self, shape: StepShape) -> bool:
        if (timed := self._last_timed.get(shape)) is None:
            return False
        life = _STALE_STEPS if shape.drafts else min(_FIRST_STALE_STEPS + 2 * timed, _STALE_STEPS)
        return self._steps - timed <= life
