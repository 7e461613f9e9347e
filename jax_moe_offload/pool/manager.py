"""Between steps: from the routing log, through the policy, to published swaps."""

import math
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from jax_moe_offload import native
from jax_moe_offload.native import core
from jax_moe_offload.placement import Policy, Usage, check_moves
from jax_moe_offload.placement.policy import KeepsUploads
from jax_moe_offload.pool.pace import Pace

# A token that reads the disk takes longer than this, so fresher scores would change nothing.
RANK_SECONDS = 0.005


class Manager:
    """Starts and publishes a shard's swaps. Nothing else evicts an expert. It is not thread-safe."""

    def __init__(
        self,
        pool: core.Pool,
        policy: Policy,
        resident: np.ndarray,
        size_classes: np.ndarray,
        observer: Callable[[Usage], None],
        caches_disk: bool,
    ) -> None:
        """`size_classes` has each expert's size class, and -1 where a layer has fewer experts than the most."""
        self.resident = resident
        self.usage = np.zeros(resident.shape, np.int64)
        self.swaps = 0
        self.failed_swaps = 0
        self.refills = 0  # experts that took a slot which the arena had lent
        self.has_spares: list[bool] = []  # Without any, a size class cannot swap.
        self._pool = pool
        self._policy = policy
        self._size_classes = size_classes.reshape(-1)
        self._experts = np.count_nonzero(size_classes >= 0)
        self._slots: Sequence[int] = ()  # how many each size class has, once the arena has changed that
        self._has_empty_slots = False
        self._made_room = np.zeros(resident.size, bool)  # Experts that a loan evicted, which get slots back first.
        self._observer = observer
        self._busy = np.zeros_like(resident)
        self._pending = 0
        self._interrupted = False
        self._caches_disk = caches_disk
        self._scores_are_new, self._ranked_at = True, -math.inf
        self._pace = Pace(time.monotonic())
        self._note_uploads = policy.note_uploads if isinstance(policy, KeepsUploads) else None
        self._uploaded = np.empty(0, np.int32)
        # The policy sees the live arrays, but cannot write to them.
        self._views = resident.view(), self._busy.view()
        for view in self._views:
            view.flags.writeable = False
        self._rank()

    @property
    def holds_all(self) -> bool:
        """Whether every expert has a slot, so that a step has nothing to move."""
        return np.count_nonzero(self.resident) == self._experts

    def step(self) -> None:
        self._begin()
        self._record(self._pool.advance())
        self._observe()
        if time.monotonic() - self._ranked_at > RANK_SECONDS:
            self._rank()
        self._refill()
        limit = self._swap_limit()
        if limit > 0 and any(self.has_spares):
            moves = check_moves(self._policy.propose(*self._views, limit), *self._views, limit)
            moves = self._fitting(moves[np.take([*self.has_spares, False], self._size_classes[moves[:, 0]])])
            if len(moves):
                self._pace.spend(int(np.isin(moves[:, 0], self._uploaded, invert=True, kind="table").sum()))
                self._start(moves)
        self._interrupted = False

    def wait(self) -> None:
        self._begin()
        self._observe()
        self._rank()
        self._record(self._pool.finish())
        self._interrupted = False

    def evict_to(self, slots: Sequence[int]) -> None:
        """Leaves each size class at most so many experts, the hottest, and waits until no swap is under way."""
        self.wait()
        resident, ranking = self.resident.reshape(-1), self._ranking()
        ranking = ranking[resident[ranking]]
        coldest = np.concatenate([ranking[self._size_classes[ranking] == own][most:] for own, most in enumerate(slots)])
        self._slots, self._made_room[coldest] = slots, True
        self._begin()
        self._start(np.stack([np.full_like(coldest, -1), coldest], axis=1))
        self._interrupted = False
        self.wait()

    def fill_to(self, slots: Sequence[int]) -> None:
        """Starts to bring each size class up to so many experts."""
        self._slots, self._has_empty_slots = slots, True
        self._begin()
        self._refill()
        self._interrupted = False

    def _refill(self) -> None:
        if not self._has_empty_slots or self._pending or not self._slots:
            return
        self._has_empty_slots = False
        resident, ranking = self.resident.reshape(-1), self._ranking()
        self._made_room &= ~resident
        ranking = ranking[np.argsort(~self._made_room[ranking], kind="stable")]
        chosen = np.zeros(len(ranking), bool)
        for own, slots in enumerate(self._slots):
            members = self._size_classes[ranking] == own
            empty = slots - np.count_nonzero(members & resident[ranking])
            chosen[np.flatnonzero(members & ~resident[ranking])[: max(empty, 0)]] = True
        self._start(np.stack([ranking[chosen], np.full(chosen.sum(), -1)], axis=1))

    def _ranking(self) -> np.ndarray:
        """All flat ids, the hottest first. Equals come in the order of the first placement."""
        ids = np.arange(self.resident.size).reshape(self.resident.shape)
        return ids.T.ravel()[np.argsort(-self._policy.scores().T, axis=None, kind="stable")]

    def _fitting(self, moves: np.ndarray) -> np.ndarray:
        """Where a victim's slot is of another size, the coldest expert whose slot fits takes its place."""
        sizes = self._size_classes[moves]
        if (fits := sizes[:, 0] == sizes[:, 1]).all():
            return moves
        movable = (self.resident & ~self._busy).reshape(-1)
        movable[moves[fits, 1]] = False
        coldest, kept = self._ranking()[::-1], [moves[fits]]
        for own in np.unique(sizes[~fits, 0]):
            incoming = moves[~fits & (sizes[:, 0] == own), 0]
            outgoing = coldest[movable[coldest] & (self._size_classes[coldest] == own)][: len(incoming)]
            kept.append(np.stack([incoming[: len(outgoing)], outgoing], axis=1))
        return np.concatenate(kept)

    def _begin(self) -> None:
        """Opens a change. If Ctrl-C cut the last one short, it first reads the true placement from the native pool."""
        if self._interrupted:
            self.resident.flat[:] = native.resident(self._pool)
            self._busy[:] = False
            self._busy.flat[self._pool.moving()] = True
            self._pending = int(max((self._busy & self.resident).sum(), (self._busy & ~self.resident).sum()))
        self._interrupted = True

    def _observe(self) -> None:
        if (arrays := self._pool.take_usage()) is not None:
            usage = Usage(*arrays)
            np.add.at(self.usage.reshape(-1), usage.expert, 1)
            self._policy.observe(usage)
            self._scores_are_new = True
            self._observer(usage)

    def _rank(self) -> None:
        """Hands the policy's scores to a store on disk, which keeps the hottest experts without a slot in RAM."""
        if self._caches_disk and self._scores_are_new:
            self._pool.rank(np.asarray(self._policy.scores(), np.float32, order="C"))
            self._scores_are_new, self._ranked_at = False, time.monotonic()

    def _swap_limit(self) -> int:
        """How many more swaps the policy may propose."""
        count, uploaded = self._pool.uploads()
        if self._note_uploads is None:
            count = 0  # This policy cannot keep uploads, so pacing its copies by them would starve its swaps.
        else:
            self._uploaded = uploaded
            self._note_uploads(uploaded)
        copies = self._pace.allowed(time.monotonic(), self._pool.swap_seconds(), count, self._pending)
        return min(copies, self.resident.size) + len(self._uploaded)

    def _start(self, moves: np.ndarray) -> None:
        self._pool.queue(moves.tolist())
        self._busy.flat[moves[moves >= 0]] = True
        self._pending += len(moves)
        self._record(self._pool.advance())

    def _record(self, outcomes: list[tuple[int, int, str]]) -> None:
        resident, busy = self.resident.reshape(-1), self._busy.reshape(-1)
        failures = []
        for incoming, outgoing, failure in outcomes:
            if outgoing >= 0:
                busy[outgoing], resident[outgoing] = False, bool(failure)
            if incoming >= 0:
                busy[incoming], resident[incoming] = False, not failure
                self.swaps += not failure and outgoing >= 0
                self.refills += not failure and outgoing < 0
            if failure:
                failures.append(failure)
        self._pending = max(0, self._pending - len(outcomes))
        self._has_empty_slots |= bool(failures)
        self.failed_swaps += len(failures)
        if failures:
            warnings.warn(f"a swap was cancelled, and the old placement stands: {failures[0]}", RuntimeWarning, 4)
