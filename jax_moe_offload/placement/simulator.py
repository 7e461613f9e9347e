"""Counts a policy's misses and swaps on a trace, with no weights and no clock."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.placement.policy import Policy, check_moves, initial_placement
from jax_moe_offload.placement.ranking import Candidates
from jax_moe_offload.placement.registry import make_policy
from jax_moe_offload.placement.trace import Trace

PREFILL_SPAN = 16384  # The most tokens of a prompt that generation on a GPU gives a layer's experts in one call.


@dataclasses.dataclass(frozen=True, eq=False)
class Replay:
    """What happened at each token of a trace.

    Attributes:
        misses: int [tokens], the token's choices that had no slot.
        swaps: int [tokens], the swaps started after it. In a prompt, they follow the last token of a span.
        decode: bool [tokens], as in the trace. The means below are over these tokens.
    """

    misses: np.ndarray
    swaps: np.ndarray
    decode: np.ndarray

    @property
    def misses_per_token(self) -> float:
        return float(self.misses[self.decode].mean())

    @property
    def swaps_per_token(self) -> float:
        return float(self.swaps[self.decode].mean())


def simulate(
    trace: Trace,
    policy: str | Policy,
    slots: int,
    *,
    lag: int = 0,
    limit: int | None = None,
    scores: np.ndarray | None = None,
    span: int = PREFILL_SPAN,
) -> Replay:
    """Replays `trace` in the steps that generation takes, and asks the policy for moves after each, as a pool does.

    A step is one decode token, or one span of a prompt.

    Args:
        slots: how many experts are resident, over all layers.
        lag: the steps that still see the old placement after a swap starts. With 0 the next step sees the new one.
        limit: the most swaps started after one step; by default there is no limit.
        scores: a profile's scores, for a warm start.
        span: the most tokens of a prompt in one step. With 1, a prompt is replayed like decode.
    """
    if not isinstance(trace, Trace):
        raise TypeError(f"trace={trace!r} is not a Trace; for a file, pass Trace.load(path)")
    policy, lag = make_policy(policy), check_count("lag", lag, 0)
    limit = slots if limit is None else check_count("limit", limit, 0)
    resident = initial_placement(trace.layers, trace.num_experts, slots, scores)
    busy = np.zeros_like(resident)
    policy.reset(trace.layers, trace.num_experts, scores)
    misses, swaps = np.zeros((2, trace.tokens), np.int64)
    in_flight: collections.deque[np.ndarray] = collections.deque()
    for start, stop in _steps(trace, check_count("span", span, 1)):
        usage = trace.usage(start, stop)
        misses[start:stop] = np.bincount(usage.token[~resident.take(usage.expert)], minlength=stop - start)
        policy.observe(usage)
        moves = check_moves(policy.propose(resident, busy, limit), resident, busy, limit)
        swaps[stop - 1] = len(moves)
        busy.put(moves, True)
        in_flight.append(moves.copy())  # A policy may reuse its array.
        if len(in_flight) > lag:
            landed = in_flight.popleft()
            resident.put(landed[:, 0], True)
            resident.put(landed[:, 1], False)
            busy.put(landed, False)
    return Replay(misses, swaps, trace.decode)


def _steps(trace: Trace, span: int) -> Iterator[tuple[int, int]]:
    """The first token of each step, and the one after its last."""
    in_one_prompt = ~trace.decode[1:] & ~trace.decode[:-1] & (trace.request[1:] == trace.request[:-1])
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(~in_one_prompt) + 1).tolist(), trace.tokens]):
        yield from itertools.pairwise([*range(start, stop, span), stop])


def simulate_belady(trace: Trace, slots: int, *, scores: np.ndarray | None = None) -> Replay:
    """Belady's optimum: after each token, of the experts resident or just used, keeps those needed soonest.

    It knows the future, its swaps land at once, and it takes prompts token by token too. On those terms, no policy that
    brings in only the experts just missed has fewer misses over the whole trace.
    """
    resident = initial_placement(trace.layers, trace.num_experts, slots, scores).reshape(-1)
    offsets = np.arange(trace.layers, dtype=np.int32)[:, None] * trace.num_experts
    chosen = (trace.experts + offsets).reshape(trace.tokens, -1)
    next_use, following = np.full(resident.size, trace.tokens), np.empty_like(chosen)
    for token in reversed(range(trace.tokens)):
        following[token] = next_use[chosen[token]]
        next_use[chosen[token]] = token

    candidates, idle = Candidates(trace.layers, trace.num_experts), np.zeros_like(resident)
    misses, swaps = np.zeros((2, trace.tokens), np.int64)
    for token, used in enumerate(chosen):
        misses[token] = np.count_nonzero(~resident[used])
        next_use[used] = following[token]
        candidates.add(used)
        incoming, outgoing = candidates.admit(lambda: -next_use, resident, idle, slots).T
        resident[incoming], resident[outgoing] = True, False
        swaps[token] = len(incoming)
    return Replay(misses, swaps, trace.decode)
