"""What the engine runs of a draft layer.

Every token that the model reads also enters the layer's cache, which takes only the layer's first products. So drafting
can stop and start at any step. A draft is one whole pass of the layer, for one token of each sequence that drafts.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.chunk_programs import attend_segments, chunk_pass
from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.state import Cursor, integers
from jax_moe_offload.layers.custom_call import layer_call_by_handle
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.blocks.interface import LayerCache, Pass
from jax_moe_offload.models.draft_layer import DraftLayer, Hidden
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.pages import PAGE_TOKENS, read_rows, slots_at, write_rows
from jax_moe_offload.ops.route import OWN_CHOICE


def follow_step(decoder: Decoder, weights: Tree, hidden: jax.Array, cache: LayerCache, current: Pass) -> LayerCache:
    """Adds a decode step's entries to the draft layer's cache. `hidden` `[entries, 1, width]` is the model's."""
    assert current.drafts is not None
    kept, offsets, rows = cache.pending, current.drafts.offsets, current.rows
    before = kept.verified[rows, current.drafts.accepted][:, None]
    before = jnp.where(offsets[:, None, None] > 0, jnp.roll(hidden, 1, axis=0), before)
    kept = _after_model(kept, rows, offsets, hidden[:, 0])
    # Images do not shift the draft layer's RoPE positions, in a prompt or here.
    return _attend(
        decoder, weights, before, cache._replace(pending=kept), dataclasses.replace(current, rope_offsets=None)
    )[1]


def _draft(served: Served, key: Key) -> Source:
    decoder, layer = served.decoder, _layer(served.decoder)

    def draft(
        weights: Tree, handle: jax.Array, cache: LayerCache, drafts: jax.Array, batch: jax.Array, *by_row: Any
    ) -> tuple[LayerCache, jax.Array]:
        """Adds one draft to each row that still lacks one."""
        cursors, settings, pages = by_row
        kept, own = cache.pending, jnp.maximum(batch[: key.size, 2], 0)
        count = kept.count[own]
        live, position = cursors.live[own] & (count < batch[: key.size, 3]), cursors.position[own] + count
        token = jnp.where(count, drafts[own, count - 1], cursors.token[own])
        hidden = jnp.where(count[:, None], kept.drafted[own], kept.verified[own, cursors.accepted[own]])
        runtime = served.runtime(weights, handle)
        current = Pass(
            runtime,
            layer_call_by_handle(served.binding, handle),
            decode=True,
            positions=position[:, None],
            mask=live[:, None],
            rows=jnp.where(live, own, -1),
            pages=pages[own],
            choices=jnp.full((key.size, 1, len(decoder.pooled_mlps), layer.mlp.routing.top_k), OWN_CHOICE, jnp.int32),
            token_ids=token[:, None],
        )
        x, cache = _attend(decoder, weights, hidden[:, None], cache, current)
        x = layer.layer.feed_forward(weights["draft"]["layer"], x, current)
        normed = layer.norm(weights["draft"]["norm"], x, runtime)
        logits, settings = decoder.head(weights, normed, runtime)[:, 0], jax.tree.map(lambda a: a[own], settings)
        tokens, rows = jax.vmap(sampler.draft)(logits, settings, position), jnp.where(live, own, len(drafts))
        drafted = kept.drafted.at[rows].set(layer.hidden_state(x, normed)[:, 0], mode="drop")
        kept = Hidden(kept.verified, drafted, kept.count.at[rows].set(count + 1, mode="drop"))
        return cache._replace(pending=kept), drafts.at[rows, count].set(tokens, mode="drop")

    shapes = served.shapes
    by_row = without_drafts(shapes.cursors), shapes.settings, shapes.tables.pages
    arguments = served.handle, shapes.cache[-1], shapes.cursors.drafts, shapes.batch, *by_row
    return Source(draft, arguments, donated=(1, 2), weights=served.weights, graph=True)


def without_drafts(cursors: Cursor) -> Cursor:
    """The fields that the `draft` program only reads. It updates the drafts, so those are a separate argument."""
    return cursors.for_model()._replace(drafts=None)


def _follow_chunk(served: Served, key: Key) -> Source:
    decoder, layer = served.decoder, _layer(served.decoder)

    def follow_chunk(
        weights: Tree, handle: jax.Array, cache: LayerCache, x: jax.Array, segments: jax.Array, *inputs: jax.Array
    ) -> tuple[LayerCache, Any]:
        """Adds a chunk to the draft layer's cache, from the model's output x. Also returns each segment's state."""
        (rows, starts, counts), (token_ids, tables) = segments.T, inputs
        current = chunk_pass(Runtime(served.binding.gpu, handle), segments, token_ids, tables)
        runtime, stream = current.runtime, Residual(x)
        hidden = layer.hidden_state(stream, decoder.final_norm(weights, stream, runtime))
        last = hidden[jnp.arange(len(rows)), counts - 1]

        def page_at(positions: jax.Array) -> jax.Array:
            pages = jax.vmap(slots_at)(current.pages, positions) // PAGE_TOKENS
            return jnp.where((rows >= 0) & (positions >= 0), pages, -1)

        of_pages = write_rows(cache.paged[1], page_at(starts), last[:, None], runtime)
        before = jnp.concatenate([read_rows(of_pages, page_at(starts - 1), runtime), hidden[:, :-1]], axis=1)
        ends_here = ~jnp.pad(current.continues[1:], (0, 1))
        kept = _after_model(cache.pending, jnp.where(ends_here, rows, -1), jnp.zeros_like(rows), last)

        def attend(own: LayerCache) -> tuple[Residual, LayerCache]:
            return _attend(decoder, weights, before, own, current)

        cache = LayerCache((cache.paged[0], of_pages), cache.rows, kept)
        return attend_segments(attend, cache, segments, current)[1:]

    inputs = integers(served.segments, 3), integers(served.segments, PAGE_TOKENS), served.shapes.tables.pages
    return Source(
        follow_chunk, (served.outer_weights, served.handle, served.shapes.cache[-1], served.residual, *inputs), (2,)
    )


def _attend(
    decoder: Decoder, weights: Tree, hidden: jax.Array, cache: LayerCache, current: Pass
) -> tuple[Residual, LayerCache]:
    layer, own, (paged, of_pages) = _layer(decoder), weights["draft"], cache.paged
    x = layer.stream(own, decoder.embed(weights, current.token_ids, current.runtime), hidden, current.runtime)
    x, after = layer.layer.attend(own["layer"], x, LayerCache(paged, cache.rows), current)
    return x, cache._replace(paged=(after.paged, of_pages), rows=after.rows)


def _after_model(kept: Hidden, rows: jax.Array, offsets: jax.Array, hidden: jax.Array) -> Hidden:
    """Stores the model's hidden states, from which these rows' next drafts start."""
    rows = jnp.where(rows < 0, len(kept.count), rows)
    verified = kept.verified.at[rows, offsets].set(hidden, mode="drop")
    return Hidden(verified, kept.drafted, kept.count.at[rows].set(0, mode="drop"))


def _layer(decoder: Decoder) -> DraftLayer:
    assert decoder.draft is not None
    return decoder.draft


SOURCES = {"draft": _draft, "follow_chunk": _follow_chunk}
