"""The programs that read a prompt. `x` is the residual stream of a chunk.

There is one for each kind of layer, which takes that layer's weights as arguments. So their number and their compile
time do not grow with the depth.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.chunk_programs import ExpertIO, chunk_keys, chunk_step, empty_expert_io
from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.state import choices_shape, integers
from jax_moe_offload.layers.custom_call import layer_call_by_handle
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.image_attention import Ahead
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageArray


def _embed(served: Served, key: Key) -> Source:
    def embed(weights: Tree, handle: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, ExpertIO]:
        x = served.decoder.embed(weights, token_ids, Runtime(served.binding.gpu, handle))
        return x, empty_expert_io(served.expert_io)

    return Source(embed, (served.outer_weights, served.handle, integers(served.segments, PAGE_TOKENS)))


def _chunk(served: Served, key: Key) -> Source:
    def chunk(weights: Tree, handle: jax.Array, *arguments: Any) -> Any:
        runtime = Runtime(served.binding.gpu, handle)
        return chunk_step(served.decoder, key.layer, key.routing, runtime, weights, *arguments)

    state = served.residual, served.expert_io, [*served.shapes.cache, None][key.layer]
    arguments = served.chunk_weights[key.layer], served.handle, *state, *_inputs(served), served.rope_offsets
    return Source(chunk, arguments, donated=(2, 3, 4))


def _inputs(served: Served) -> tuple[Any, ...]:
    segments = served.segments
    choices = integers(segments, *choices_shape(served.decoder, PAGE_TOKENS).shape)
    by_segment = integers(segments, 3), integers(segments, PAGE_TOKENS), choices
    return *by_segment, served.shapes.tables.pages, (integers(), integers())


def _stretch(served: Served, key: Key) -> Source:
    """What `_chunk` and `_experts` do for several layers of a span of one chunk; see `stretches.py`."""

    def stretch(handle: jax.Array, x: jax.Array, expert_io: ExpertIO, caches: Any, by_layer: Any, inputs: Any) -> Any:
        states = []
        for index, (layer, (weights, pool_layers, number)) in enumerate(zip(layers, by_layer, strict=True)):
            # XLA must neither fuse across layers nor share work between them, or it could round in other ways.
            x, expert_io, (*usual, rope_offsets) = jax.lax.optimization_barrier((x, expert_io, inputs))
            state = x, expert_io, caches[index]
            found = _chunk(served, Key("chunk", layer=layer)).function(
                weights, handle, *state, *usual, pool_layers, rope_offsets
            )
            x, expert_io, caches[index], after, _ = jax.lax.optimization_barrier(found)
            states.append(after)
            if number is not None:
                (expert_io,) = experts(handle, [expert_io], number)
        return x, expert_io, caches, states

    layers = range(key.layer, key.layer + key.size)
    experts = _experts(served, Key("experts", served.layout.chunk)).function
    *usual, pool_layers = _inputs(served)
    is_sparse = [isinstance(layer.mlp, SparseMlp) for layer in served.decoder.layers]
    by_layer = [(served.chunk_weights[at], pool_layers, integers() if is_sparse[at] else None) for at in layers]
    state = served.residual, served.expert_io, [served.shapes.cache[at] for at in layers]
    return Source(stretch, (served.handle, *state, by_layer, (*usual, served.rope_offsets)), donated=(1, 2, 3))


def _chunk_ahead(served: Served, key: Key) -> Source:
    def chunk_ahead(*arguments: Any) -> Any:
        *usual, keys, lasts = arguments
        pages = jax.tree.map(lambda *words: jnp.concatenate(words)[: served.pages_seen], *keys)
        return chunk.function(*usual, Ahead(pages, lasts))

    chunk, keys = _chunk(served, key), [_pages_of_chunk(served, key)] * served.chunks_seen
    return Source(chunk_ahead, (*chunk.arguments, keys, integers(served.segments, PAGE_TOKENS)), chunk.donated)


def _chunk_keys(served: Served, key: Key) -> Source:
    def keys(weights: Tree, handle: jax.Array, x: jax.Array, expert_io: ExpertIO, *inputs: Any) -> PageArray:
        pages = jax.tree.map(lambda words: jnp.zeros(words.shape, words.dtype), _pages_of_chunk(served, key))
        return chunk_keys(
            served.decoder, key.layer, Runtime(served.binding.gpu, handle), weights, x, expert_io, pages, *inputs
        )

    return Source(
        keys, (served.chunk_weights[key.layer], served.handle, served.residual, served.expert_io, *_inputs(served))
    )


def _pages_of_chunk(served: Served, key: Key) -> PageArray:
    cache = served.shapes.cache[key.layer]
    return PageArray.shape(served.segments, format=(cache.rows or cache.paged).format)


def _experts(served: Served, key: Key) -> Source:
    def experts(handle: jax.Array, chunks: list[ExpertIO], pool_layer: jax.Array) -> list[ExpertIO]:
        y = layer_call_by_handle(served.binding, handle)(pool_layer, *map(jnp.concatenate, zip(*chunks, strict=True)))
        return [chunk._replace(values=own) for chunk, own in zip(chunks, jnp.split(y, len(chunks)), strict=True)]

    chunks = [served.expert_io] * (key.size // served.layout.chunk)
    return Source(experts, (served.handle, chunks, integers()), donated=(1,))


def _head(served: Served, key: Key) -> Source:
    def head(weights: Tree, handle: jax.Array, x: jax.Array, offset: jax.Array, _logits: Any) -> jax.Array:
        rows = Residual(jax.lax.dynamic_slice_in_dim(x.reshape(served.layout.chunk, -1), offset, key.size))
        return served.decoder.logits(weights, rows, Runtime(served.binding.gpu, handle))

    logits = served.shapes.logits[1] if key.size == 1 else None
    return Source(head, (served.outer_weights, served.handle, served.residual, integers(), logits), donated=(4,))


def _score(served: Served, key: Key) -> Source:
    def score(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.vmap(sampler.report)(logits, targets)

    logits = jax.ShapeDtypeStruct((PAGE_TOKENS, served.decoder.vocabulary), np.float32)
    return Source(score, (logits, integers(PAGE_TOKENS)))


SOURCES = {
    "embed": _embed,
    "chunk": _chunk,
    "stretch": _stretch,
    "chunk_ahead": _chunk_ahead,
    "chunk_keys": _chunk_keys,
    "experts": _experts,
    "head": _head,
    "score": _score,
}
