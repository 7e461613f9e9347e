"""A model's compiled programs: a chunk of a prompt, a decode step, and the head alone."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.generation.sampling import greedy
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native import is_gpu
from jax_moe_offload.native.machine import usable_cores

HEAD_TOKENS = 64  # Logits for a whole chunk would take gigabytes, so `head` makes them this many tokens at a time.
# Independent kernels of a CUDA graph then overlap, such as a shared expert and the routed ones.
_GPU_DECODE_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


class Sequences(NamedTuple):
    """What stays on the device from one step to the next. Every step is donated it, and updates it in place."""

    state: Tree
    lengths: jax.Array  # int32 [batch]: the tokens that the state has taken in
    logits: jax.Array  # float32 [batch, vocabulary]: for the token after those
    tokens: jax.Array  # int32 [batch]: that token, which is the greedy one until a sampler replaces it
    stopped: jax.Array  # bool [batch]: frozen by a stop token, until the next chunk


class Program(NamedTuple):
    """All that tells one compiled program from another. The placement is no part of it, so a swap never recompiles.

    A chunk maps `(sequences, token_ids [batch, tokens], counts [batch], choices)` to the sequences and the head's
    input. A decode step maps `(sequences, choices)` to the sequences.
    """

    batch: int
    capacity: int  # of the cache, in tokens a sequence
    tokens: int  # 1 for a decode step
    context: int
    replay: bool = False  # `choices` is not None but int32 [batch, capacity, layers, top_k], which replace the routers'
    stop_ids: tuple[int, ...] = ()  # A sequence that is fed one of these is frozen: it is padding from then on.


class Steps:
    """Compiles programs, and keeps them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # Flat leaves are several times quicker to dispatch than a tree.
        self._all_leaves = jax.tree.flatten(model.weights)
        self._few_leaves = jax.tree.flatten(model.addressed_weights())
        self._sharding = jax.sharding.SingleDeviceSharding(model.pool.device)
        self._compiled: dict[Program, Callable[..., Any]] = {}
        self._head = jax.jit(functools.partial(model.decoder.logits, pool=model.pool))
        self._zeros = jax.jit(
            self._empty, static_argnums=(0, 1), donate_argnums=2, keep_unused=True, out_shardings=self._sharding
        )

    def __getitem__(self, program: Program) -> Callable[..., Any]:
        return self._compiled[program]

    def compile(self, programs: Iterable[Program], progress: Progress) -> None:
        """Tracing holds the GIL and XLA does not, so this thread traces while others compile."""
        missing = [program for program in dict.fromkeys(programs) if program not in self._compiled]
        if not missing:
            return
        progress("Compiling", 0, len(missing))
        # On a GPU each compilation times kernels on operands of full size, and the budget has room for one.
        threads = ThreadPoolExecutor(1 if is_gpu(self._model.pool.device) else usable_cores())
        try:
            futures = {
                program: threads.submit(self._lower(program).compile, self._options(program)) for program in missing
            }
            for done, (program, future) in enumerate(futures.items(), start=1):
                self._compiled[program] = functools.partial(future.result(), self._weights(program)[0])
                progress("Compiling", done, len(missing))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def empty(self, batch: int, capacity: int, spent: Sequences | None = None) -> Sequences:
        """Sequences of no tokens. They take over the memory of `spent`, which has their sizes: new pages are slow."""
        # Fresh ones are cleared too, so that the second request has nothing left to compile.
        return self._zeros(batch, capacity, spent or self._zeros(batch, capacity, None))

    def head(self, x: np.ndarray) -> jax.Array:
        """From the head's input `[HEAD_TOKENS, hidden]` to logits."""
        return self._head(self._model.weights, x)

    def choices_shape(self, batch: int, capacity: int) -> tuple[int, ...]:
        mlps = self._model.decoder.sparse_mlps
        return batch, capacity, len(mlps), mlps[0].routing.top_k

    def _weights(self, program: Program) -> tuple[list[jax.Array], Any]:
        return self._few_leaves if program.batch == program.tokens == 1 else self._all_leaves

    def _options(self, program: Program) -> dict[str, Any] | None:
        return _GPU_DECODE_OPTIONS if program.tokens == 1 and is_gpu(self._model.pool.device) else None

    def _lower(self, program: Program) -> jax.stages.Lowered:
        batch, capacity, tokens = program[:3]
        step: Callable[..., Any] = self._decode if tokens == 1 else self._chunk
        inputs = [] if tokens == 1 else [_integers(batch, tokens), _integers(batch)]
        choices = _integers(*self.choices_shape(batch, capacity)) if program.replay else None
        arrays, structure = self._weights(program)

        def run(leaves: list[jax.Array], *arguments: Any) -> Any:
            return step(program, jax.tree.unflatten(structure, leaves), *arguments)

        run.__name__ = step.__name__.lstrip("_")
        jitted = jax.jit(run, in_shardings=self._sharding, donate_argnums=1, keep_unused=True)
        return jitted.lower(arrays, self._shapes(batch, capacity), *inputs, choices)

    def _chunk(
        self,
        program: Program,
        weights: Tree,
        sequences: Sequences,
        token_ids: jax.Array,
        counts: jax.Array,
        choices: jax.Array | None,
    ) -> tuple[Sequences, jax.Array]:
        decoder, pool = self._model.decoder, self._model.pool
        offsets = jnp.arange(program.tokens, dtype=jnp.int32)[None]
        positions = sequences.lengths[:, None] + offsets
        current = Pass(pool, positions, program.context, offsets < counts[:, None], _choices_at(choices, positions))
        x, state = decoder(weights, token_ids, sequences.state, current)
        logits = decoder.logits(weights, x[jnp.arange(program.batch), counts - 1], pool)
        logits = jnp.where(counts[:, None] > 0, logits, sequences.logits)  # A shorter prompt may have ended already.
        return Sequences(state, sequences.lengths + counts, logits, greedy(logits), jnp.zeros(program.batch, bool)), x

    def _decode(self, program: Program, weights: Tree, sequences: Sequences, choices: jax.Array | None) -> Sequences:
        decoder, pool, tokens = self._model.decoder, self._model.pool, sequences.tokens
        positions, stopped, mask = sequences.lengths[:, None], sequences.stopped, None
        if program.stop_ids:
            stopped |= jnp.isin(tokens, np.array(program.stop_ids, np.int32))
            mask = ~stopped[:, None]
        current = Pass(pool, positions, program.context, mask, _choices_at(choices, positions))
        x, state = decoder(weights, tokens[:, None], sequences.state, current)
        logits = decoder.logits(weights, x[:, 0], pool)
        if program.stop_ids:
            logits = jnp.where(stopped[:, None], 0, logits)  # Whatever padding gives, it is no error.
        return Sequences(state, sequences.lengths + (~stopped).astype(jnp.int32), logits, greedy(logits), stopped)

    def _shapes(self, batch: int, capacity: int) -> Sequences:
        decoder = self._model.decoder
        logits = jax.ShapeDtypeStruct((batch, decoder.vocabulary), jnp.float32)
        state = decoder.state(batch, capacity, self._model.dtype)
        stopped = jax.ShapeDtypeStruct((batch,), bool)
        return Sequences._make([state, _integers(batch), logits, _integers(batch), stopped])

    def _empty(self, batch: int, capacity: int, _spent: Sequences | None) -> Sequences:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self._shapes(batch, capacity))


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _choices_at(choices: jax.Array | None, positions: jax.Array) -> jax.Array | None:
    return None if choices is None else jnp.take_along_axis(choices, positions[:, :, None, None], axis=1, mode="clip")
