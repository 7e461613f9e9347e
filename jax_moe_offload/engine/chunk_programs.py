"""What the programs of prefill compute; see `span.py`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models import Decoder
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.interface import LayerCache, Pass
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.image_attention import Ahead
from jax_moe_offload.ops.norm import Residual, add
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageArray


class ExpertIO(NamedTuple):
    """A chunk's input to the experts, with its routing. The experts overwrite `values` with their output."""

    values: Any  # [segments, PAGE_TOKENS, hidden]
    ids: Any  # int32 [segments, PAGE_TOKENS, top_k]; -1 for none
    weights: Any  # float32, like the ids


def expert_io_shapes(decoder: Decoder, dtype: np.dtype, segments: int) -> ExpertIO:
    choices = segments, PAGE_TOKENS, decoder.sparse_mlps[0].routing.top_k
    values = jax.ShapeDtypeStruct((segments, PAGE_TOKENS, decoder.sparse_mlps[0].hidden), dtype)
    return ExpertIO(values, jax.ShapeDtypeStruct(choices, np.int32), jax.ShapeDtypeStruct(choices, np.float32))


def empty_expert_io(shapes: ExpertIO) -> ExpertIO:
    return ExpertIO._make(jnp.full(own.shape, value, own.dtype) for own, value in zip(shapes, (0, -1, 0), strict=True))


def empty_segments(count: int) -> np.ndarray:
    """int32 [count, 3]: each segment's row of the state, first position and count of tokens. Here all are unused."""
    return np.tile(np.array([-1, 0, 0], np.int32), (count, 1))


def chunk_weights(decoder: Decoder, weights: Tree, index: int) -> tuple[Tree, Tree]:
    """The weights that `chunk_step` takes: the previous layer's MLP half if that has experts, and this layer's."""
    layers = weights["layers"]
    has_experts = index > 0 and isinstance(decoder.layers[index - 1].mlp, SparseMlp)
    parts = decoder.layers[index - 1].parts("mlp") if has_experts else {}
    last = {part: decoder.layer_weights(layers, index - 1)[part] for part in parts}
    return last, decoder.layer_weights(layers, index) if index < len(layers) else {}


def _gather(states: Any, rows: jax.Array, gpu: bool) -> Any:
    """The state in each of `rows`, and zeros for a negative row.

    XLA must not fuse this with what follows, or it copies the whole state to keep the old values for that read.
    """

    def state_of(array: jax.Array, row: jax.Array) -> jax.Array:
        return jnp.where(row < 0, jnp.zeros((), array.dtype), array[jnp.maximum(row, 0)])

    if gpu:
        each = jax.vmap(state_of, (None, 0))
        return jax.lax.optimization_barrier(jax.tree.map(lambda array: each(array, rows), states))

    # On the CPU, XLA drops barriers before it fuses, so a loop of unknown length serves as the barrier.
    def copy(place: jax.Array, taken: Any) -> Any:
        return jax.tree.map(lambda own, array: own.at[place].set(state_of(array, rows[place])), taken, states)

    zeros = jax.tree.map(lambda array: jnp.zeros((len(rows), *array.shape[1:]), array.dtype), states)
    return jax.lax.fori_loop(0, jnp.where(rows.max() < 0, 0, len(rows)), copy, zeros)


def chunk_pass(
    runtime: Runtime,
    segments: jax.Array,
    token_ids: jax.Array,
    tables: jax.Array,
    choices: Any = None,
    expert_io: Any = None,
) -> Pass:
    """The `Pass` of a chunk. Only a layer with experts needs `choices` and `expert_io`."""
    rows, starts, counts = segments.T
    offsets, real = jnp.arange(PAGE_TOKENS, dtype=jnp.int32)[None], rows >= 0
    return Pass(
        dataclasses.replace(runtime, segment_tokens=counts),
        lambda *_: expert_io.values,
        decode=False,
        positions=starts[:, None] + offsets,
        mask=offsets < counts[:, None],
        rows=jnp.where(real, jnp.arange(len(rows), dtype=jnp.int32), -1),
        pages=tables[jnp.maximum(rows, 0)],
        choices=choices,
        token_ids=token_ids,
        continues=jnp.pad(real[1:] & (rows[1:] == rows[:-1]), (1, 0)),
    )


def attend_segments(
    attend: Callable[[LayerCache], tuple[Residual, LayerCache]], cache: LayerCache, segments: jax.Array, current: Pass
) -> tuple[Residual, LayerCache, Any]:
    """Runs `attend` with a row of state for each segment, and stores each sequence's last back in the cache.

    It also returns the state after every segment, from which snapshots are taken.
    """
    rows, starts, _ = segments.T
    # A new sequence's row still holds the state of an earlier one, so it starts from zeros.
    begins_here = ((rows[:, None] == rows[None]) & (starts[None] == 0)).any(axis=1)
    before = _gather(cache.rows, jnp.where(begins_here, -1, rows), current.runtime.gpu)
    stream, (paged, after, _) = attend(LayerCache(cache.paged, before))
    is_last = (rows >= 0) & ~jnp.pad(current.continues[1:], (0, 1))

    def update(array: jax.Array, own: jax.Array) -> jax.Array:
        places = jnp.where(is_last, rows, len(array) + jnp.arange(len(rows)))
        return array.at[places].set(own, mode="drop", unique_indices=True)

    return stream, cache._replace(paged=paged, rows=jax.tree.map(update, cache.rows, after)), after


def chunk_keys(
    decoder: Decoder,
    index: int,
    runtime: Runtime,
    weights: tuple[Tree, Tree],
    x: jax.Array,
    expert_io: ExpertIO,
    pages: PageArray,
    segments: jax.Array,
    token_ids: jax.Array,
    choices: jax.Array,
    tables: jax.Array,
    pool_layers: tuple[jax.Array, jax.Array],
) -> PageArray:
    """`chunk_step` as far as that layer's keys and values. Each segment's go to its own page of `pages`."""
    current = chunk_pass(runtime, segments, token_ids, tables, choices, expert_io)
    stream, layer = Residual(x), decoder.layers[index]
    if weights[0]:
        stream = decoder.layers[index - 1].at(pool_layers[0]).feed_forward(weights[0], stream, current)
    assert isinstance(layer.mixer, Attention) and layer.mixer_connection is not None
    inputs, _ = layer.mixer_connection.open(weights[1]["mixer_connection"], stream, current.runtime)
    rings = LayerCache(rows=PageArray(pages.words[:, None], pages.format))
    return layer.mixer.project(weights[1]["mixer"], inputs, rings, current)[0]


def chunk_step(
    decoder: Decoder,
    index: int,
    routing: bool,
    runtime: Runtime,
    weights: tuple[Tree, Tree],
    x: jax.Array,
    expert_io: ExpertIO,
    cache: Any,
    segments: jax.Array,
    token_ids: jax.Array,
    choices: jax.Array,
    tables: jax.Array,
    pool_layers: tuple[jax.Array, jax.Array],
    rope_offsets: jax.Array | None = None,
    ahead: Ahead | None = None,
) -> tuple[jax.Array, ExpertIO, Any, Any, list[jax.Array]]:
    """From one call of the experts to the next: the rest of the layer before `index`, and then the start of that one.

    It returns the residual stream, the next `ExpertIO`, the cache, each segment's state after it, and any routed ids.
    After the last layer, whether each segment is finite takes the place of its state.
    """
    dtype = expert_io.values.dtype
    current = chunk_pass(runtime, segments, token_ids, tables, choices, expert_io)
    current = dataclasses.replace(current, rope_offsets=rope_offsets, ahead=ahead)
    # A sparse MLP is traced whole on both sides of its experts, and XLA drops what each side does not use.
    stream = Residual(x)
    if weights[0]:
        stream = decoder.layers[index - 1].at(pool_layers[0]).feed_forward(weights[0], stream, current)
    if index == len(decoder.layers):
        x = add(stream, dtype, runtime)
        return x, expert_io, cache, (jnp.isfinite(x).all(axis=2) | ~current.mask).all(axis=1), []

    layer = decoder.layers[index].at(pool_layers[1])
    attend = functools.partial(layer.attend, weights[1], stream, current=current)
    stream, cache, after = attend_segments(attend, cache, segments, current)

    def record(_layer: Any, *operands: jax.Array) -> jax.Array:
        expert_ios.append(ExpertIO(*operands))
        return operands[0]

    expert_ios, routed_ids = [expert_io], list[jax.Array]()
    if isinstance(layer.mlp, SparseMlp):
        stream = Residual(add(stream, dtype, runtime))
        layer.feed_forward(weights[1], stream, dataclasses.replace(current, experts=record, routed_ids=routed_ids))
    else:
        stream = layer.feed_forward(weights[1], stream, current)
    return add(stream, dtype, runtime), expert_ios[-1], cache, after, routed_ids * routing
