"""Which layers share a program while a GPU reads a single chunk.

The host takes longer to dispatch a program than the GPU takes to run a layer on a few tokens. So a *stretch* of
layers, with their experts, is one program. Only stretches that repeat are worth compiling.
"""

import collections
from collections.abc import Sequence

MOST_LAYERS = 6
MOST_STATE_BYTES = 128 << 20  # A stretch returns each segment's state in all its layers.


def find_stretches(kinds: Sequence[int], state_bytes: int) -> dict[int, range]:
    """Maps each stretch's first layer to the layers of the earliest stretch with the same `kinds`, and so program.

    `state_bytes` is the state of a chunk's segments in one layer.
    """
    most = min(MOST_LAYERS, MOST_STATE_BYTES // max(state_bytes, 1))
    return max((_of_length(kinds, length) for length in range(2, most + 1)), key=_gain, default={})


def _of_length(kinds: Sequence[int], length: int) -> dict[int, range]:
    """The stretches of this length that repeat. They start at layer 1, since layer 0 has no experts before it."""
    alike = collections.defaultdict(list)
    for first in range(1, len(kinds) - length + 1, length):
        alike[tuple(kinds[first : first + length])].append(first)
    return {first: range(own[0], own[0] + length) for own in alike.values() if len(own) > 1 for first in own}


def _gain(stretches: dict[int, range]) -> int:
    """The dispatches that these stretches save a prompt, less the layers that must be compiled for them."""
    return sum(2 * len(own) - 1 for own in stretches.values()) - sum(map(len, set(stretches.values())))
