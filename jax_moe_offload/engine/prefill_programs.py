"""The programs that read a prompt. `x` is the residual stream of a chunk.

There is one for each kind of layer, which takes that layer's weights as arguments. So their number and their compile
time do not grow with the depth.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.chunk_programs import Exchange, chunk_step, empty_exchange
from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.state import choices_shape, integers
from jax_moe_offload.layers.custom_call import layer_call_by_handle
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.pages import PAGE_TOKENS


def _embed(served: Served, key: Key) -> Source:
    def embed(weights: Tree, handle: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, Exchange]:
        x = served.decoder.embed(weights, token_ids, Runtime(served.binding.gpu, handle))
        return x, empty_exchange(served.exchange)

    return Source(embed, (served.ends, served.handle, integers(served.segments, PAGE_TOKENS)))


def _chunk(served: Served, key: Key) -> Source:
    def chunk(weights: Tree, handle: jax.Array, *arguments: Any) -> Any:
        runtime = Runtime(served.binding.gpu, handle)
        return chunk_step(served.decoder, key.layer, key.routing, runtime, weights, *arguments)

    cache, segments = [*served.shapes.cache, None][key.layer], served.segments
    choices = integers(segments, *choices_shape(served.decoder, PAGE_TOKENS).shape)
    inputs = integers(segments, 3), integers(segments, PAGE_TOKENS), choices, served.shapes.tables.pages
    state = served.stream, served.exchange, cache
    arguments = served.chunk_weights[key.layer], served.handle, *state, *inputs, (integers(), integers())
    return Source(chunk, arguments, donated=(2, 3, 4))


def _experts(served: Served, key: Key) -> Source:
    def experts(handle: jax.Array, chunks: list[Exchange], pool_layer: jax.Array) -> list[Exchange]:
        y = layer_call_by_handle(served.binding, handle)(pool_layer, *map(jnp.concatenate, zip(*chunks, strict=True)))
        return [chunk._replace(values=own) for chunk, own in zip(chunks, jnp.split(y, len(chunks)), strict=True)]

    chunks = [served.exchange] * (key.size // served.layout.chunk)
    return Source(experts, (served.handle, chunks, integers()), donated=(1,))


def _head(served: Served, key: Key) -> Source:
    def head(weights: Tree, handle: jax.Array, x: jax.Array, offset: jax.Array, _logits: Any) -> jax.Array:
        rows = Residual(jax.lax.dynamic_slice_in_dim(x.reshape(served.layout.chunk, -1), offset, key.size))
        return served.decoder.logits(weights, rows, Runtime(served.binding.gpu, handle))

    logits = served.shapes.logits[1] if key.size == 1 else None
    return Source(head, (served.ends, served.handle, served.stream, integers(), logits), donated=(4,))


def _score(served: Served, key: Key) -> Source:
    def score(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.vmap(sampler.report)(logits, targets)

    logits = jax.ShapeDtypeStruct((PAGE_TOKENS, served.decoder.vocabulary), np.float32)
    return Source(score, (logits, integers(PAGE_TOKENS)))


SOURCES = {
    "embed": _embed,
    "chunk": _chunk,
    "experts": _experts,
    "head": _head,
    "score": _score,
}
