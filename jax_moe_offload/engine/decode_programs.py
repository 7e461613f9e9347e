"""The programs of a decode step: one for the whole model, and then those that choose its tokens."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.constraint import mask_bytes
from jax_moe_offload.engine.draft_programs import follow_step
from jax_moe_offload.engine.entries import Entries
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.state import CHOICE_TOKENS, Cursor, RowTable, integers
from jax_moe_offload.layers.custom_call import layer_call_by_handle
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.arrays import DECODE_ROWS
from jax_moe_offload.ops.drafts import MOST_DRAFTS

# The length of a lookup's guess. It starts up to half as many tokens before the last one that the host knows, and must
# reach past the drafts in flight.
GUESSED_TOKENS = 64


def _decode(served: Served, key: Key) -> Source:
    def decode(
        weights: Tree,
        handle: jax.Array,
        cache: Tree,
        _logits: jax.Array,
        batch: jax.Array,
        cursors: Cursor,
        tables: RowTable,
    ) -> tuple[Tree, ...]:
        entries, decoder = Entries.of(cursors, batch, key.size), served.decoder
        current = Pass(
            served.runtime(weights, handle),
            layer_call_by_handle(served.binding, handle),
            decode=True,
            positions=entries.positions[:, None],
            mask=entries.rows[:, None] >= 0,
            rows=entries.rows,
            pages=tables.pages[entries.own],
            choices=tables.choices[entries.own, entries.positions % CHOICE_TOKENS][:, None],
            token_ids=entries.tokens[:, None],
            routed_ids=[] if key.routing else None,
            drafts=entries.drafts(cursors),
            rope_offsets=None if tables.rope_shift is None else tables.rope_shift[entries.own][:, None, None],
        )
        x, after = decoder.through_layers(weights, current.token_ids, cache, current)
        normed = decoder.final_norm(weights, x, current.runtime)
        logits = decoder.head(weights, normed, current.runtime)
        if decoder.draft is not None:
            after.append(follow_step(decoder, weights, decoder.draft.hidden_state(x, normed), cache[-1], current))
        routed = [jnp.concatenate(current.routed_ids, axis=1)] if current.routed_ids else []
        return after, logits[:, 0], *routed

    shapes = served.shapes
    by_row = shapes.cursors.for_model(), shapes.tables
    arguments = served.handle, shapes.cache, shapes.logits[key.size], shapes.batch, *by_row
    # Routed ids come in a new buffer at each step, for which XLA would have to update a CUDA graph.
    return Source(decode, arguments, donated=(1, 2), weights=served.weights, graph=not key.routing)


def _guess(served: Served, key: Key) -> Source:
    def guess(drafts: jax.Array, token: jax.Array, position: jax.Array, guesses: jax.Array) -> jax.Array:
        """Takes each row's drafts from its guess, which holds the row, a position, and the tokens from there.

        A guess that disagrees with the row's latest token gives no draft.
        """
        rows, tokens = guesses[:, 0], guesses[:, 2:]
        places = (position[rows] - guesses[:, 1])[:, None] + jnp.arange(1 + MOST_DRAFTS)[None]
        found = jnp.take_along_axis(tokens, places, axis=1, mode="fill", fill_value=-1)
        found = jnp.where(found[:, :1] == token[rows, None], found[:, 1:], -1)
        return drafts.at[jnp.where(rows < 0, len(drafts), rows)].set(found, mode="drop")

    cursors, guesses = served.shapes.cursors, integers(DECODE_ROWS, 2 + GUESSED_TOKENS)
    return Source(guess, (cursors.drafts, cursors.token, cursors.position, guesses), donated=(0,))


def _argmax(served: Served, key: Key) -> Source:
    def argmax(cursors: Cursor, result: jax.Array, batch: jax.Array, logits: jax.Array) -> tuple[Cursor, jax.Array]:
        return Entries.of(cursors, batch, key.size).advance(cursors, result, jax.vmap(sampler.argmax)(logits))

    shapes = served.shapes
    return Source(argmax, (shapes.cursors, shapes.results[0], shapes.batch, shapes.logits[key.size]), (0, 1))


def _sample(served: Served, key: Key) -> Source:
    def sample(
        cursors: Cursor, result: jax.Array, batch: jax.Array, logits: jax.Array, settings: sampler.RowSampling
    ) -> tuple[Cursor, jax.Array]:
        entries = Entries.of(cursors, batch, key.size)
        own = jax.tree.map(lambda array: array[entries.own], settings), entries.counts(cursors), entries.positions
        return entries.advance(cursors, result, sampler.sample_rows(logits, *own))

    return Source(sample, (*_argmax(served, key).arguments, served.shapes.settings), (0, 1))


def _mask(served: Served, key: Key) -> Source:
    bits = jax.ShapeDtypeStruct((key.size, mask_bytes(served.decoder.vocabulary)), np.uint8)
    return Source(jax.vmap(sampler.mask), (served.shapes.logits[key.size], bits))


def _report(served: Served, key: Key) -> Source:
    def report(result: jax.Array, logits: jax.Array) -> jax.Array:
        return result.at[: key.size].set(jax.vmap(sampler.report)(logits, result[: key.size, 0]))

    return Source(report, (served.shapes.results[0], served.shapes.logits[key.size]), donated=(0,))


SOURCES = {
    "decode": _decode,
    "guess": _guess,
    "argmax": _argmax,
    "sample": _sample,
    "mask": _mask,
    "report": _report,
}
