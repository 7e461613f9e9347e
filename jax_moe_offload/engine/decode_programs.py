"""The programs of a decode step: one for the whole model, and then those that choose its tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.constraint import mask_bytes
from jax_moe_offload.engine.layout import GROWTH_TOKENS
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.state import Cursor, advance
from jax_moe_offload.layers.custom_call import layer_call_by_handle
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime


def _decode(served: Served, key: Key) -> Source:
    def decode(
        weights: Tree, handle: jax.Array, cache: Tree, _logits: jax.Array, batch: jax.Array, *by_row: Any
    ) -> tuple[Tree, ...]:
        rows = batch[: key.size]
        token, position, live, pages = (array[jnp.maximum(rows, 0)] for array in by_row[:4])
        live &= rows >= 0
        listed = dict(zip(map(id, jax.tree.leaves(weights)), served.listed, strict=True)) | served.tables
        current = Pass(
            Runtime(served.binding.gpu, handle, listed),
            layer_call_by_handle(served.binding, handle),
            decode=True,
            positions=position[:, None],
            mask=live[:, None],
            rows=jnp.where(live, rows, -1),
            pages=pages,
            choices=by_row[4][jnp.maximum(rows, 0), position % GROWTH_TOKENS][:, None],
            token_ids=token[:, None],
            routed_ids=[] if key.routing else None,
        )
        logits, cache = served.decoder(weights, token[:, None], cache, current)
        routed = [jnp.concatenate(current.routed_ids, axis=1)] if current.routed_ids else []
        return cache, logits[:, 0], *routed

    shapes = served.shapes
    arguments = (
        served.handle,
        shapes.cache,
        shapes.logits[key.size],
        shapes.batch,
        *shapes.cursors[:3],
        *shapes.tables,
    )
    # The ids come in a new buffer at each step, for which a graph would have to be updated.
    return Source(decode, arguments, donated=(1, 2), weights=served.model.weights, graph=not key.routing)


def _argmax(served: Served, key: Key) -> Source:
    def argmax(cursors: Cursor, result: jax.Array, batch: jax.Array, logits: jax.Array) -> tuple[Cursor, jax.Array]:
        return advance(cursors, result, batch[: key.size], jax.vmap(sampler.argmax)(logits))

    shapes = served.shapes
    return Source(argmax, (shapes.cursors, shapes.results[0], shapes.batch, shapes.logits[key.size]), (0, 1))


def _sample(served: Served, key: Key) -> Source:
    def sample(
        cursors: Cursor, result: jax.Array, batch: jax.Array, logits: jax.Array, settings: sampler.RowSampling
    ) -> tuple[Cursor, jax.Array]:
        rows = batch[: key.size]
        own = jax.tree.map(lambda array: array[jnp.maximum(rows, 0)], (settings, cursors.counts, cursors.position))
        return advance(cursors, result, rows, sampler.sample_rows(logits, *own))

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
    "argmax": _argmax,
    "sample": _sample,
    "mask": _mask,
    "report": _report,
}
