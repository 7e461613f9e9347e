"""Turns a ranking of experts into moves, for the policies that treat all layers' slots as one pool."""

from collections.abc import Callable

import numpy as np

from jax_moe_offload.placement.policy import NO_MOVES


class Candidates:
    """The experts that a router chose since the last proposal. Only they may come in, so no miss means no work."""

    def __init__(self, layers: int, experts: int) -> None:
        self._waiting = np.zeros(layers * experts, bool)
        self.uploaded = np.empty(0, np.int32)  # See `KeepsUploads`.
        self._experts = experts
        self.note_sizes(np.zeros(layers, int))

    def note_sizes(self, size_classes: np.ndarray) -> None:
        self._class_of = size_classes.repeat(self._experts)
        self._members = {own: np.flatnonzero(self._class_of == own) for own in np.unique(size_classes)}

    def add(self, expert: np.ndarray) -> None:
        self._waiting.put(expert, True)

    def admit(
        self,
        scores: Callable[[], np.ndarray],
        resident: np.ndarray,
        busy: np.ndarray,
        limit: int,
        bar: Callable[[np.ndarray], np.ndarray] = lambda cold: cold,
    ) -> np.ndarray:
        """Pairs the best candidates with the worst resident experts of their size, while they score above `bar(cold)`.

        Those that are refused have to be chosen again. Those that only `limit` holds back keep waiting.
        """
        resident, busy = resident.reshape(-1), busy.reshape(-1)
        self._waiting &= ~(resident | busy)
        incoming = self._waiting.nonzero()[0]
        if limit <= 0 or not incoming.size:
            return NO_MOVES
        score = scores().reshape(-1)
        incoming = incoming[(-score[incoming]).argsort(kind="stable")]
        self._waiting[incoming] = False
        movable, classes, ranks, victims = resident & ~busy, self._class_of[incoming], [], []
        for size_class, members in self._members.items():
            if (own := (classes == size_class).nonzero()[0]).size:
                outgoing = _lowest(score, members.compress(movable.take(members)), len(own))
                worthwhile = int(np.count_nonzero(score[incoming[own[: len(outgoing)]]] > bar(score[outgoing])))
                ranks.append(own[:worthwhile])
                victims.append(outgoing[:worthwhile])
        ranked = np.concatenate(ranks)
        is_copied = np.zeros(len(incoming), bool)
        is_copied[ranked] = ~np.isin(incoming[ranked], self.uploaded, kind="table")
        held_back = is_copied & (is_copied.cumsum() > limit - len(self.uploaded))
        self._waiting[incoming[held_back]] = True
        ranks = [own[~held_back[own]] for own in ranks]
        outgoing = np.concatenate([coldest[: len(own)] for own, coldest in zip(ranks, victims, strict=True)])
        ranked = np.concatenate(ranks)
        return np.array([incoming[ranked], outgoing]).T[ranked.argsort()]


def _lowest(score: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """The `count` of `ids` with the lowest scores, lowest first. Ties go to the lower id on every machine."""
    values = score.take(ids)
    if count < len(ids):
        keep = (values <= np.partition(values, count - 1)[count - 1]).nonzero()[0]
        ids, values = ids[keep], values[keep]
    return ids[values.argsort(kind="stable")[:count]]
