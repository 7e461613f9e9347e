"""A model's compiled programs: a chunk of a prompt, a decode step, and the head alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.generation.sampling import greedy
from jax_moe_offload.models import Model
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree

HEAD_TOKENS = 64  # Logits for a whole chunk would take gigabytes, so `head` makes them this many tokens at a time.


class Sequences(NamedTuple):
    """What stays on the device from one step to the next. Every step is donated it, and updates it in place."""

    state: Tree
    lengths: jax.Array  # int32 [batch]: the tokens that the state has taken in
    logits: jax.Array  # float32 [batch, vocabulary]: for the token after those


class Steps:
    """Compiles each program on first request. None takes the placement as an input, so a swap never recompiles.

    `choices` is None, or int32 `[batch, max_context, layers, top_k]`: by position, ids that replace the routers' own.
    Programs are compiled for it if `replay` is true.
    """

    def __init__(self, model: Model, batch: int, max_context: int) -> None:
        self._model, self._batch = model, batch
        # Flat leaves are several times quicker to dispatch than a tree.
        self._leaves, self._structure = jax.tree.flatten(model.weights)
        self._sharding = jax.sharding.SingleDeviceSharding(model.pool.device)
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}

        decoder, mlps = model.decoder, model.decoder.sparse_mlps
        self.choices_shape = (batch, max_context, len(mlps), mlps[0].routing.top_k)
        logits = jax.ShapeDtypeStruct((batch, decoder.vocabulary), jnp.float32)
        self._shapes = Sequences._make([decoder.state(batch, max_context, model.dtype), _integers(batch), logits])
        self._head = jax.jit(functools.partial(decoder.logits, pool=model.pool))
        self._zeros = jax.jit(
            functools.partial(_zeros, self._shapes), donate_argnums=0, keep_unused=True, out_shardings=self._sharding
        )

    def empty(self, old: Sequences | None) -> Sequences:
        """Sequences of no tokens, in the memory of `old` so that there are never two caches."""
        # An interrupted step has taken its donation and returned nothing.
        return self._zeros(None if old is None or old.lengths.is_deleted() else old)

    def chunk(self, size: int, context: int, replay: bool) -> Callable[..., tuple[Sequences, jax.Array, jax.Array]]:
        """`(sequences, token_ids [batch, size], counts [batch], choices) -> sequences, greedy tokens, head's input`"""
        inputs = _integers(self._batch, size), _integers(self._batch), self._choices(replay)
        return self._compile(("chunk", size, context, replay), functools.partial(self._chunk, context), *inputs)

    def decode(self, context: int, replay: bool) -> Callable[..., tuple[Sequences, jax.Array]]:
        """`(sequences, tokens [batch], choices) -> sequences, greedy tokens`"""
        inputs = _integers(self._batch), self._choices(replay)
        return self._compile(("decode", context, replay), functools.partial(self._decode, context), *inputs)

    def head(self, x: np.ndarray) -> jax.Array:
        """From the head's input `[HEAD_TOKENS, hidden]` to logits."""
        return self._head(self._model.weights, x)

    def _chunk(
        self,
        context: int,
        weights: Tree,
        sequences: Sequences,
        token_ids: jax.Array,
        counts: jax.Array,
        choices: jax.Array | None,
    ) -> tuple[Sequences, jax.Array, jax.Array]:
        decoder, pool = self._model.decoder, self._model.pool
        offsets = jnp.arange(token_ids.shape[1], dtype=jnp.int32)[None]
        positions = sequences.lengths[:, None] + offsets
        current = Pass(pool, positions, context, offsets < counts[:, None], _choices_at(choices, positions))
        x, state = decoder(weights, token_ids, sequences.state, current)
        logits = decoder.logits(weights, x[jnp.arange(self._batch), counts - 1], pool)
        logits = jnp.where(counts[:, None] > 0, logits, sequences.logits)  # A shorter prompt may have ended already.
        return Sequences(state, sequences.lengths + counts, logits), greedy(logits), x

    def _decode(
        self, context: int, weights: Tree, sequences: Sequences, tokens: jax.Array, choices: jax.Array | None
    ) -> tuple[Sequences, jax.Array]:
        decoder, pool = self._model.decoder, self._model.pool
        positions = sequences.lengths[:, None]
        current = Pass(pool, positions, context, choices=_choices_at(choices, positions))
        x, state = decoder(weights, tokens[:, None], sequences.state, current)
        logits = decoder.logits(weights, x[:, 0], pool)
        return Sequences(state, sequences.lengths + 1, logits), greedy(logits)

    def _choices(self, replay: bool) -> jax.ShapeDtypeStruct | None:
        return _integers(*self.choices_shape) if replay else None

    def _compile(self, key: tuple[Any, ...], function: Callable[..., Any], *inputs: Any) -> Callable[..., Any]:
        if key not in self._programs:

            def program(leaves: list[jax.Array], *arguments: Any) -> Any:
                return function(jax.tree.unflatten(self._structure, leaves), *arguments)

            program.__name__ = key[0]
            jitted = jax.jit(program, in_shardings=self._sharding, donate_argnums=1, keep_unused=True)
            compiled = jitted.lower(self._leaves, self._shapes, *inputs).compile()
            self._programs[key] = functools.partial(compiled, self._leaves)
        return self._programs[key]


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _zeros(shapes: Sequences, _donated: Sequences | None) -> Sequences:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def _choices_at(choices: jax.Array | None, positions: jax.Array) -> jax.Array | None:
    return None if choices is None else jnp.take_along_axis(choices, positions[:, :, None, None], axis=1, mode="clip")
