"""Repeats a run on one pool, each time from the same start. Loading the pool again would take longer than the run."""

import numpy as np

import jax_moe_offload as jmo
from jax_moe_offload.bench.stack import Replayed, Stack
from jax_moe_offload.placement import Trace, Usage, make_policy


class Rewindable:
    """Follows another policy, and can bring a pool back to an earlier placement."""

    def __init__(self, policy: str | jmo.Policy) -> None:
        self._policy = make_policy(policy)
        self._target: np.ndarray | None = None

    def rewind(self, pool: jmo.ExpertPool, placement: np.ndarray) -> None:
        """The policy also forgets the last run, in which it saw the very requests that are scored."""
        self._target = placement
        pool.wait()
        while (pool.placement() != placement).any():
            pool.step()
            pool.wait()
            if pool.stats().failed_swaps:
                raise SystemExit("A swap failed, so the runs would not be alike.")
        self._target = None
        self.reset(pool.layers, pool.shape.experts, None)

    def reset(self, layers: int, experts: int, scores: np.ndarray | None) -> None:
        self._policy.reset(layers, experts, scores)

    def observe(self, usage: Usage) -> None:
        self._policy.observe(usage)

    def propose(self, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
        if self._target is None:
            return self._policy.propose(resident, busy, limit)
        incoming, outgoing = np.flatnonzero(self._target & ~resident), np.flatnonzero(resident & ~self._target)
        return np.stack([incoming, outgoing], axis=1)[:limit]

    def scores(self) -> np.ndarray:
        return self._policy.scores()


def median_run(pool: jmo.ExpertPool, trace: Trace, repeats: int) -> tuple[Replayed, list[float]]:
    """Returns the run of median time, and every run's milliseconds a token. The pool's policy is a `Rewindable`.

    Of an even number of runs it takes the slower of the middle two, so that all of a row's figures come from one run.
    """
    assert isinstance(pool.policy, Rewindable)
    stack, first, runs = Stack(pool), pool.placement(), []
    for _ in range(repeats):
        pool.policy.rewind(pool, first)
        runs.append(stack.replay(trace))
    if len({run.sha256 for run in runs}) > 1:
        raise SystemExit("The hashes of repeated runs differ, which is a bug in jax_moe_offload.")
    return sorted(runs, key=lambda run: run.seconds)[repeats // 2], [run.ms_per_token for run in runs]
