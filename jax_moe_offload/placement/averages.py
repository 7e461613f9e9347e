"""Moving averages of every expert's use, at a cost that follows the experts used and not the size of the model."""

from collections.abc import Sequence

import numpy as np

from jax_moe_offload.placement.usage import Usage

_MAX_GROWTH = 1e100  # How far the stored values may run ahead of the true ones.
_NEGLIGIBLE = 1e-100  # Smaller averages become zero: left alone they end as denormals, which are slow.


def as_rates(scores: np.ndarray) -> np.ndarray:
    """Brings any policy's scores into 0 to 1, in the same order. Scores that lie there already are kept."""
    halves = np.asarray(scores, np.float64) / 2  # So that the widest span of floats does not overflow.
    halves -= min(halves.min(), 0.0)
    return halves / max(halves.max(), 0.5)


class MovingAverages:
    """For each of `decays`, one average per expert: a call of a layer makes each of its `decay*c + (1-decay)*use`.

    Decay is lazy. A stored value is `decay**-age` times the true one, where a layer's age counts its calls since
    the values were last settled, so a call touches only the experts that it chose.
    """

    def __init__(self, decays: Sequence[float], layers: int, experts: int, scores: np.ndarray | None) -> None:
        self._decays = np.array(decays, np.float64)[:, None]
        self._stored = np.zeros((len(decays), layers, experts))
        if scores is not None:
            self._stored[:] = as_rates(scores)
        self._ages = [0] * layers
        self._max_age = np.log(_MAX_GROWTH) / -np.log(min(decays)) if min(decays) > 0 else 0.0

    def add(self, call_layer: np.ndarray, call: np.ndarray, expert: np.ndarray, use: np.ndarray) -> None:
        """Counts calls of the layers `call_layer`, in which `expert[i]` had `use[i]` in call number `call[i]`."""
        ages, call_ages = self._ages, []
        for layer in call_layer.tolist():
            ages[layer] += 1
            call_ages.append(ages[layer])
        exponents = -np.array(call_ages, np.float64)
        if max(ages) > self._max_age:
            exponents += np.take(ages, call_layer)
            self._settle()
        gains = ((1 - self._decays) * self._decays**exponents).take(call, axis=1) * use
        for stored, gain in zip(self._stored, gains, strict=True):
            np.add.at(stored.reshape(-1), expert, gain)

    def add_shares(self, usage: Usage) -> None:
        """Counts each call as one step, whatever its size: an expert's use is the share of the tokens that chose it."""
        self.add(usage.call_layer, usage.call, usage.expert, (1 / usage.call_tokens).take(usage.call))

    def mix(self, weights: Sequence[float] = (1.0,)) -> np.ndarray:
        """Returns the weighted sum of each expert's averages, [layers, experts]."""
        factors = self._factors().T * weights
        return np.matmul(factors[:, None, :], self._stored.transpose(1, 0, 2))[:, 0]

    def _factors(self) -> np.ndarray:
        return self._decays ** np.array(self._ages, np.float64)

    def _settle(self) -> None:
        self._stored *= self._factors()[:, :, None]
        self._stored[self._stored < _NEGLIGIBLE] = 0
        self._ages = [0] * len(self._ages)
