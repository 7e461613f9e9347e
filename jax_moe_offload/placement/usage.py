"""What the routers chose: the input of every policy."""

from typing import NamedTuple

import numpy as np


class Usage(NamedTuple):
    """A run of whole layer calls, oldest first. Padding tokens and ids out of range are left out.

    The first two fields have one entry per call. The others have one per choice, ordered by call, token and rank.
    """

    call_layer: np.ndarray  # int32: the layer that was called
    call_tokens: np.ndarray  # int32: its tokens that chose an expert, at least one
    call: np.ndarray  # int32: an index into the two fields above
    token: np.ndarray  # int32: the token's row in its call
    expert: np.ndarray  # int32: layer * experts + the expert's id in its layer
    weight: np.ndarray  # float32: the routing weight
