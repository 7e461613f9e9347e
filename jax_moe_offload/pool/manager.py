"""Between steps: from the routing log, through the policy, to published swaps."""

import time
import warnings
from collections.abc import Callable

import numpy as np

from jax_moe_offload import native
from jax_moe_offload.native import core
from jax_moe_offload.placement import Policy, Usage, check_moves
from jax_moe_offload.placement.policy import KeepsUploads
from jax_moe_offload.pool.pace import Pace


class Manager:
    """The only one who evicts. It is not thread-safe."""

    def __init__(
        self,
        pool: core.Pool,
        policy: Policy,
        resident: np.ndarray,
        present: np.ndarray,
        observer: Callable[[Usage], None],
    ) -> None:
        self.resident = resident
        self.usage = np.zeros(resident.shape, np.int64)
        self.swaps = 0
        self.failed_swaps = 0
        self.can_swap = False
        self._pool = pool
        self._policy = policy
        self._present = present
        self._observer = observer
        self._busy = np.zeros_like(resident)
        self._pending = 0
        self._interrupted = False
        self._pace = Pace(time.monotonic())
        self._note_uploads = policy.note_uploads if isinstance(policy, KeepsUploads) else None
        self._uploaded = np.empty(0, np.int32)
        # The policy sees the live arrays, but cannot write to them.
        self._views = resident.view(), self._busy.view()
        for view in self._views:
            view.flags.writeable = False

    def step(self) -> None:
        self._begin()
        self._record(self._pool.advance())
        self._observe()
        limit = self._swap_limit()
        if limit > 0 and self.can_swap:
            moves = check_moves(self._policy.propose(*self._views, limit), *self._views, limit)
            moves = moves[self._present.take(moves[:, 0])]
            if len(moves):
                self._pace.spend(int(np.isin(moves[:, 0], self._uploaded, invert=True, kind="table").sum()))
                self._start(moves)
        self._interrupted = False

    def wait(self) -> None:
        self._begin()
        self._observe()
        self._record(self._pool.finish())
        self._interrupted = False

    def evict(self, experts: np.ndarray) -> None:
        """Takes these experts' slots away, and waits until those are free."""
        self._start(np.stack([np.full_like(experts, -1), experts], axis=1))
        self.wait()

    def _begin(self) -> None:
        """Ctrl-C can come between a native call and the note of what it did. Then this asks where things stand."""
        if self._interrupted:
            self.resident.flat[:] = native.resident(self._pool)
            self._busy[:] = False
            self._busy.flat[self._pool.moving()] = True
            self._pending = int((self._busy & self.resident).sum())
        self._interrupted = True

    def _observe(self) -> None:
        if (arrays := self._pool.take_usage()) is not None:
            usage = Usage(*arrays)
            np.add.at(self.usage.reshape(-1), usage.expert, 1)
            self._policy.observe(usage)
            self._observer(usage)

    def _swap_limit(self) -> int:
        """How many more swaps the policy may propose."""
        count, uploaded = self._pool.uploads()
        if self._note_uploads is None:
            count = 0  # Its swaps are all copies, so they must not give way to uploads.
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
            busy[outgoing], resident[outgoing] = False, bool(failure)
            if incoming >= 0:
                busy[incoming], resident[incoming] = False, not failure
                self.swaps += not failure
            if failure:
                failures.append(failure)
        self._pending = max(0, self._pending - len(outcomes))
        self.failed_swaps += len(failures)
        if failures:
            warnings.warn(f"a swap was cancelled, and the old placement stands: {failures[0]}", RuntimeWarning, 4)
