"""What stays on the device between steps.

If a buffer moves between steps, XLA must update the step's CUDA graph, which can take longer than the step. So these
arrays are donated and updated in place, and a sequence is found in them by its row.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_offload.engine.layout import GROWTH_TOKENS, Layout
from jax_moe_offload.engine.sampler import RESULT_COLUMNS, RowSampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.blocks.interface import LayerCache
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.drafts import MOST_DRAFTS

STEPS_AHEAD = 2  # dispatched beyond the one whose tokens the host waits for
# The host knows a row's position only to within the drafts in flight, so a table's choices begin that much earlier.
CHOICE_TOKENS = GROWTH_TOKENS + (STEPS_AHEAD + 1) * MOST_DRAFTS


class Cursor(NamedTuple):
    """Where each row has got to. Sampling moves it on, so the next step needs nothing from the host."""

    token: Any  # int32: what the next step is fed
    position: Any  # int32: that token's
    live: Any  # bool: False after a stop id, so that steps dispatched past it change nothing
    accepted: Any  # int32: how many drafts of its last step were accepted
    drafts: Any  # int32 [MOST_DRAFTS]: what may follow `token`, and then -1
    counts: Any  # int32 [vocabulary]: how often the answer has had each token
    is_stop: Any  # bool [vocabulary]

    @staticmethod
    def of(request: Request, vocabulary: int) -> "Cursor":
        is_stop = np.zeros(vocabulary, bool)
        is_stop[[token for token in request.stop_ids if 0 <= token < vocabulary]] = True
        last = np.int32(len(request.prompt) - 1)
        drafts, counts = np.full(MOST_DRAFTS, -1, np.int32), np.zeros(vocabulary, np.int32)
        return Cursor(request.prompt[last], last, np.True_, np.int32(0), drafts, counts, is_stop)

    def for_model(self) -> "Cursor":
        """Without what only sampling reads."""
        return self._replace(counts=None, is_stop=None)


class RowTable(NamedTuple):
    """What the host renews for a row every `GROWTH_TOKENS` positions."""

    pages: Any  # int32 [table_pages]
    choices: Any  # [CHOICE_TOKENS, layers, top_k], as a ring by position: see `Pass`
    rope_shift: Any = None  # int32: what RoPE adds to positions after the row's images, if the model shifts them


class State(NamedTuple):
    cache: list[LayerCache]
    cursors: Cursor
    settings: RowSampling
    tables: RowTable
    batch: Any  # int32 [DECODE_ROWS, 4]: see `Lineup.batch`
    logits: dict[int, Any]  # float32 [size, vocabulary], for each size of decode step
    results: list[Any]  # int32 [DECODE_ROWS, RESULT_COLUMNS]: the steps in flight take turns in these; see `report`


def choices_shape(decoder: Decoder, tokens: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((tokens, len(decoder.pool_layers), decoder.sparse_mlps[0].routing.top_k), np.int32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def state_shapes(decoder: Decoder, dtype: np.dtype, layout: Layout) -> State:
    request = Request(np.zeros(1, np.int32), 1)
    rope_shift = integers() if decoder.vision and decoder.vision.rope_axes else None
    table = RowTable(integers(layout.table_pages), choices_shape(decoder, CHOICE_TOKENS), rope_shift)
    one_row = Cursor.of(request, decoder.vocabulary), RowSampling.of(request, decoder.vocabulary), table
    cursors, settings, tables = jax.tree.map(lambda a: jax.ShapeDtypeStruct((layout.rows, *a.shape), a.dtype), one_row)
    logits = {size: jax.ShapeDtypeStruct((size, decoder.vocabulary), np.float32) for size in layout.decode_sizes}
    results = [integers(DECODE_ROWS, RESULT_COLUMNS)] * (STEPS_AHEAD + 1)
    return State(
        decoder.cache(layout.cache_size, dtype), cursors, settings, tables, integers(DECODE_ROWS, 4), logits, results
    )
