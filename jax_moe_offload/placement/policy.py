"""What a placement policy is, and the rules that its moves must keep.

An expert's flat id is `layer * experts + id in its layer`. A move is a row (incoming, outgoing) of flat ids.
Where layers differ, `experts` is the most in any. The ids that a smaller layer lacks are never used and never resident.
"""

import numbers
from typing import Protocol, runtime_checkable

import numpy as np

from jax_moe_offload.placement.usage import Usage

NO_MOVES = np.empty((0, 2), np.int64)


@runtime_checkable
class Policy(Protocol):
    """Decides which experts hold the slots. One object serves one pool at a time, and is never called concurrently."""

    def reset(self, layers: int, experts: int, scores: np.ndarray | None) -> None:
        """Forgets all usage. `scores` [layers, experts] come from a profile, which any policy may have saved."""

    def observe(self, usage: Usage) -> None:
        """Counts layer calls. The outcome must not depend on how the calls are split between `Usage` objects."""

    def propose(self, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
        """Returns at most `limit` moves as integers [n, 2], best first.

        Args:
            resident: bool [layers, experts], the published placement.
            busy: bool [layers, experts], both experts of every swap not yet published. They must not move.
            limit: how many more swaps PCIe can take now.
        """

    def scores(self) -> np.ndarray:
        """Returns what a profile saves: float [layers, experts], higher for hotter, best given as uses per token."""


@runtime_checkable
class KeepsUploads(Protocol):
    """An optional method of a `Policy`, for one that gives slots to experts which a call has already uploaded."""

    def note_uploads(self, experts: np.ndarray) -> None:
        """Comes before `propose`, with the flat ids of missed experts that calls have uploaded to spare slots.

        To keep one of those copies nothing. `limit` then includes one move for each, which no other expert may use.
        """


@runtime_checkable
class KnowsSizes(Protocol):
    """An optional method of a `Policy`, for a pool whose layers need slots of different sizes."""

    def note_sizes(self, size_classes: np.ndarray) -> None:
        """Comes after `reset`, with a number for each layer. Only experts with equal numbers fit each other's slots.

        In a move between two that do not, the pool evicts the coldest expert whose slot fits instead.
        """


def initial_placement(layers: int, experts: int, slots: int, scores: np.ndarray | None = None) -> np.ndarray:
    """Returns bool [layers, experts]: the highest `scores`, and among equals expert 0 of every layer, then 1, ..."""
    if not (isinstance(slots, numbers.Integral) and 0 <= slots <= layers * experts):
        raise ValueError(
            f"slots={slots!r} does not fit {layers} layers of {experts} experts; "
            f"give a whole number from 0 to {layers * experts}"
        )
    scores = np.zeros((layers, experts)) if scores is None else np.asarray(scores, np.float64)
    if scores.shape != (layers, experts):
        raise ValueError(f"scores have shape {scores.shape}; give one per expert, {(layers, experts)}")
    if np.isnan(scores).any():
        raise ValueError("scores hold NaN, which has no rank; give a number for each expert")
    chosen = np.zeros(experts * layers, bool)
    chosen[np.argsort(-scores.T, axis=None, kind="stable")[:slots]] = True
    return np.ascontiguousarray(chosen.reshape(experts, layers).T)


def check_moves(moves: object, resident: np.ndarray, busy: np.ndarray, limit: int) -> np.ndarray:
    """Returns the answer of `Policy.propose` as int64 [n, 2], or raises a ValueError that names the broken rule."""
    try:
        pairs = np.asarray(moves)
    except ValueError:  # Rows of unequal length.
        pairs = np.asarray(moves, object)
    if pairs.shape in ((0,), (0, 2)):
        return NO_MOVES
    if pairs.dtype.kind not in "iu" or pairs.shape[1:] != (2,):
        raise ValueError(
            f"the policy proposed a {type(moves).__name__} ({pairs.dtype}, shape {pairs.shape}); "
            "return integers [n, 2] of (incoming, outgoing), or [] for no move"
        )
    if len(pairs) > limit:
        raise ValueError(f"the policy proposed {len(pairs)} moves with limit={limit}; return only the best {limit}")
    pairs = pairs.astype(np.int64, copy=False)
    ids = np.sort(pairs, axis=None)
    if ids[0] < 0 or ids[-1] >= resident.size:
        _refuse(ids[(ids < 0) | (ids >= resident.size)], f"does not exist; flat ids are 0 to {resident.size - 1}")
    _refuse(ids[1:][ids[1:] == ids[:-1]], "it names twice; an expert takes part in one move at most")
    _refuse(ids[busy.take(ids)], "is in a swap already; leave out the experts marked busy")
    incoming, outgoing = pairs.T
    _refuse(incoming[resident.take(incoming)], "is resident and cannot come in; a move is (incoming, outgoing)")
    _refuse(outgoing[~resident.take(outgoing)], "has no slot to give up; a move is (incoming, outgoing)")
    return pairs


def _refuse(offenders: np.ndarray, reason: str) -> None:
    if offenders.size:
        raise ValueError(f"the policy proposed moving expert {offenders[0]}, which {reason}")
