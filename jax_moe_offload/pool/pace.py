"""How many experts swaps may copy over PCIe, which calls also need for their uploads."""

import math
import sys

# Copies may queue for two steps, within these bounds. That keeps PCIe busy; a longer queue would only land them late.
HORIZON_SECONDS = 0.002, 1.0
FEWEST_SWAPS = 4
_MEMORY_SECONDS = 0.02  # over which the uploads' share of PCIe is averaged
_LEAST_IDLE = 0.2
_DEFERENCE = 4  # Copies get PCIe's idle share raised to this power.


class Pace:
    """Limits the swaps' copies: all of PCIe's bandwidth while it is idle, and a sixteenth when uploads use half.

    A copy that meets an upload delays the step by as much as a miss, and seldom saves a whole miss later.
    """

    def __init__(self, now: float) -> None:
        self._last_step, self._uploads, self._uploads_per_second, self._credit = now, 0, 0.0, 0.0

    def allowed(self, now: float, seconds_each: float, uploads: int, pending: int) -> int:
        """`seconds_each` is zero until a copy has been timed. `uploads` counts from the pool's start."""
        elapsed, new_uploads = max(now - self._last_step, 1e-9), uploads - self._uploads
        self._last_step, self._uploads = now, uploads
        weight = -math.expm1(-elapsed / _MEMORY_SECONDS)
        self._uploads_per_second += weight * (new_uploads / elapsed - self._uploads_per_second)
        if not seconds_each:
            return sys.maxsize
        shortest, longest = HORIZON_SECONDS
        queue = max(FEWEST_SWAPS, int(min(max(shortest, 2 * elapsed), longest) / seconds_each))
        idle = max(_LEAST_IDLE, 1 - self._uploads_per_second * seconds_each)
        self._credit = min(queue, self._credit + elapsed * idle**_DEFERENCE / seconds_each) if uploads else queue
        return max(0, min(queue - pending, int(self._credit)))

    def spend(self, copies: int) -> None:
        self._credit = max(0.0, self._credit - copies)
