"""A decoder's pass over whole sequences: with no cache, and in operations that JAX can differentiate."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_moe_offload.layers import apply_experts
from jax_moe_offload.layers.expert_parallel import mesh_in_use
from jax_moe_offload.models.blocks.interface import LayerCache, Pass
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.models.log_probs import log_probs
from jax_moe_offload.models.variables import Block, applying, to_weights
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.mesh import typed_on
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.route import OWN_CHOICE
from jax_moe_offload.pool import ExpertPool


class Outputs(NamedTuple):
    """Float32 arrays that start with `[batch, tokens]`. What padding gets has no meaning."""

    logits: jax.Array
    hidden_states: tuple[jax.Array, ...]  # each layer's input, and then the head's
    router_logits: tuple[jax.Array, ...]  # of each layer that has experts


class Tokens(NamedTuple):
    """A pass's inputs, which start with `[batch, tokens]`."""

    ids: Any
    mask: Any
    segment_ids: Any
    routing: Any


class Forward:
    """Holds the jitted pass. The pass must not refer back to this, or JAX's caches would keep the pool alive."""

    def __init__(self, decoder: Decoder, pool: ExpertPool, remat: bool) -> None:
        self.decoder, self.pool, self.remat = decoder, pool, remat
        self._run = jax.jit(functools.partial(_on_any_mesh, decoder, pool, remat), static_argnums=(0, 1))

    def __call__(self, variables: Block, tokens: Tokens, scores: bool = False) -> Any:
        """`Outputs`, or with `scores` each token's log-probability, which is 0 if nothing comes before it."""
        outputs, counts = self._run(scores, *nnx.split(variables), tokens)
        nnx.update(variables, counts)
        return outputs

    def __deepcopy__(self, _: object) -> "Forward":
        return self


def _on_any_mesh(
    decoder: Decoder, pool: ExpertPool, remat: bool, scores: bool, graph: Any, state: Any, tokens: Tokens
) -> Any:
    """The blocks' reshapes and gathers name no shardings, so a mesh's Explicit axes are treated as Auto inside."""

    def run(state: Any, tokens: Tokens) -> tuple[Any, Any]:
        variables = nnx.merge(graph, state, copy=True)
        return _run(decoder, pool, remat, scores, variables, tokens), nnx.state(variables, nnx.RngCount)

    group = pool.binding().group
    mesh = jax.sharding.get_abstract_mesh() if group is None else mesh_in_use(group, tokens.ids)
    if not mesh.explicit_axes:
        return run(state, tokens)
    with jax.sharding.use_abstract_mesh(mesh):
        state, tokens = jax.tree.map(functools.partial(typed_on, mesh), (state, tokens))
        shardings = jax.P(*jax.typeof(tokens.ids).sharding.spec), jax.P()
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(state, tokens)


def _run(decoder: Decoder, pool: ExpertPool, remat: bool, scores: bool, variables: Any, tokens: Tokens) -> Any:
    ids, mask, segment_ids, routing = tokens
    is_mask, mask = ((mask == 0) | (mask == 1)).all(axis=1, keepdims=True), mask != 0
    # Blocks expect padding after a sequence's real tokens.
    order = jnp.argsort(~mask, axis=1, stable=True)
    ids, mask = (jnp.take_along_axis(array, order, axis=1) for array in (jnp.where(mask, ids, 0), mask))
    restore = functools.partial(jnp.take_along_axis, indices=jnp.argsort(order, axis=1)[..., None], axis=1)
    packed, positions = segment_ids is not None, jnp.broadcast_to(jnp.arange(ids.shape[1], dtype=jnp.int32), ids.shape)
    if routing is not None:
        routing = jnp.take_along_axis(routing.astype(jnp.int32), order[..., None, None], axis=1)
    if packed:
        segment_ids = jnp.take_along_axis(segment_ids, order, axis=1)
        positions -= jax.lax.cummax(jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=1), positions, 0), axis=1)

    described, runtime = decoder.weights(), Runtime.differentiable()
    ends = to_weights({name: part for name, part in described.items() if name != "layers"}, variables, applying)
    known = is_mask & (ids >= 0) & (ids < decoder.vocabulary)
    x = jnp.where(known[..., None], decoder.embed(ends, ids, runtime), jnp.nan)

    # Layers of one kind are traced, and differentiated, once.
    kinds: dict[tuple[Layer, Any], Callable[..., Any]] = {}
    inputs, router_logits = [], []
    for index, (layer, block) in enumerate(zip(decoder.layers, variables.layers, strict=True)):
        own = decoder.layer_weights(described["layers"], index)
        if borrowed := dict(layer.borrowed):
            block = Block({part: getattr(variables.layers[borrowed.get(part, index)], part) for part in own})
        graph, state = nnx.split(block)
        if (layer, graph) not in kinds:
            run = functools.partial(_run_layer, pool, decoder.pool_layers, layer, packed, own, graph)
            kinds[layer, graph] = jax.jit(_isolated(jax.checkpoint(run)) if remat else run)
        inputs.append(x)
        x, found, counts = kinds[layer, graph](state, np.int32(layer.pool_layer), x, ids, mask, positions, routing)
        router_logits += found
        nnx.update(block, counts)
    if scores:
        before = jnp.roll(decoder.final_norm(ends, Residual(x), runtime), 1, axis=1)
        own = jnp.where(known, log_probs(decoder, ends, before, ids, runtime), jnp.nan)
        return restore(jnp.where(mask & (positions > 0), own, 0)[..., None])[..., 0]
    normed = decoder.final_norm(ends, Residual(restore(x)), runtime)
    hidden_states = *map(restore, inputs), normed.astype(jnp.float32)
    return Outputs(decoder.head(ends, normed, runtime), hidden_states, tuple(map(restore, router_logits)))


def _isolated(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer in a branch that is always taken, so that XLA fuses none of its operations with another's.

    On a GPU, one kernel would otherwise clear the buffers of every layer's loops, which then all take memory at once.
    The price is that `grad` keeps a copy of the branch's weights.
    """

    def call(*arguments: Any) -> Any:
        results = jax.eval_shape(function, *arguments)
        taken = jax.lax.optimization_barrier(True)
        return jax.lax.cond(taken, function, lambda *_: jax.tree.map(jnp.zeros_like, results), *arguments)

    return call


def _run_layer(
    pool: ExpertPool,
    pool_layers: tuple[int, ...],
    layer: Layer,
    packed: bool,
    described: Any,
    graph: Any,
    state: Any,
    pool_layer: Any,
    *by_token: jax.Array,
) -> tuple[jax.Array, list[jax.Array], Any]:
    x, ids, mask, positions, routing = by_token
    block, router_logits = nnx.merge(graph, state, copy=True), list[jax.Array]()
    current = Pass(
        Runtime.differentiable(),
        lambda index, *operands: apply_experts(pool, jnp.array(pool_layers, jnp.int32)[index], *operands),
        decode=False,
        positions=positions,
        mask=mask,
        rows=None,
        pages=None,
        choices=jnp.full((*mask.shape, len(pool_layers), 1), OWN_CHOICE, jnp.int32),
        token_ids=ids,
        router_logits=router_logits,
        replayed=routing,
        packed=packed,
    )
    weights, layer = to_weights(described, block, applying), layer.at(pool_layer)
    stream, _ = layer.attend(weights, Residual(x), LayerCache(), current)
    return layer.feed_forward(weights, stream, current).total(), router_logits, nnx.state(block, nnx.RngCount)
