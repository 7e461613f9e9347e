"""The default policy: one pool of slots for all layers, ranked by recency and frequency together."""

import dataclasses

import numpy as np

from jax_moe_offload.placement.averages import MovingAverages
from jax_moe_offload.placement.options import check_number
from jax_moe_offload.placement.ranking import Applicants
from jax_moe_offload.placement.usage import Usage


@dataclasses.dataclass(eq=False)
class Adaptive:
    """Estimates each expert's uses per token, and lets a missed expert replace the coldest if it leads by `margin`."""

    half_lives: tuple[float, ...] = (4, 32, 512)
    margin: float = 0.0

    def __post_init__(self) -> None:
        check_number("margin", self.margin, 0, 1)

    def reset(self, layers: int, experts: int, scores: np.ndarray | None) -> None:
        self._applicants = Applicants(layers, experts)
        self._averages = MovingAverages([0.5 ** (1 / life) for life in self.half_lives], layers, experts, scores)

    def observe(self, usage: Usage) -> None:
        self._averages.add_shares(usage)
        self._applicants.add(usage.expert)

    def propose(self, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
        return self._applicants.admit(self.scores, self.margin, resident, busy, limit)

    def scores(self) -> np.ndarray:
        return self._averages.mix([1 / len(self.half_lives)] * len(self.half_lives))
