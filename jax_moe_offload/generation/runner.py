"""The host's side of generation: it keeps the device fed and the pool stepping, and waits only for results."""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_moe_offload.generation.buckets import Chunk, decode_context, prompt_chunks
from jax_moe_offload.generation.sampling import NO_TOKEN, Sampler, Sampling
from jax_moe_offload.generation.steps import HEAD_TOKENS, Steps
from jax_moe_offload.models import Model, Progress

STEPS_AHEAD = 2
_POLL_SECONDS = 0.0005


class Runner:
    """Runs a fixed number of sequences side by side, one request at a time. Its callers check lengths and ids."""

    def __init__(self, model: Model, max_context: int, progress: Progress, batch: int = 1) -> None:
        self._model, self._pool, self._max_context, self._progress = model, model.pool, max_context, progress
        self._steps = Steps(model, batch, max_context)
        self._sequences = self._steps.empty(None)

    def generate(
        self, prompts: Sequence[np.ndarray], count: int, sampling: Sampling, choices: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """Compiles all that it will need now, and returns a generator of `count` steps' tokens `[batch]`.

        `choices` `[batch, positions, layers, top_k]` replaces the routers' ids, to replay a trace.
        """
        longest = max(map(len, prompts))
        contexts = [decode_context(position, self._max_context) for position in range(longest, longest + count - 1)]
        replayed = None if choices is None else self._put_choices(choices, longest + count - 1)
        self._compile(prompt_chunks(longest, self._max_context), contexts, replay=replayed is not None)
        return self._tokens(prompts, contexts, sampling.sampler(self._pool.device), replayed)

    def logits(self, token_ids: np.ndarray) -> np.ndarray:
        """Float32 `[tokens, vocabulary]` for a batch of one."""
        chunks = prompt_chunks(len(token_ids), self._max_context)
        self._compile(chunks, [], replay=False)
        self._sequences = self._steps.empty(self._sequences)
        logits = np.empty((len(token_ids), self._model.decoder.vocabulary), np.float32)
        for chunk in chunks:
            x = np.asarray(self._take_in([token_ids], chunk, None)[1])[0]
            x = np.pad(x, ((0, -len(x) % HEAD_TOKENS), (0, 0)))
            for row in range(0, min(chunk.size, len(logits) - chunk.start), HEAD_TOKENS):
                block = logits[chunk.start + row :][:HEAD_TOKENS]
                block[:] = np.asarray(self._steps.head(x[row : row + HEAD_TOKENS]))[: len(block)]
        self.finish()
        return logits

    def finish(self) -> None:
        """Lets the steps already dispatched end, and the pool count them."""
        if not self._sequences.lengths.is_deleted():
            self._await(self._sequences.lengths)
        self._pool.wait()

    def _tokens(
        self, prompts: Sequence[np.ndarray], contexts: list[int], sampler: Sampler | None, choices: jax.Array | None
    ) -> Iterator[np.ndarray]:
        self._sequences = self._steps.empty(self._sequences)
        for chunk in prompt_chunks(max(map(len, prompts)), self._max_context):
            tokens, _ = self._take_in(prompts, chunk, choices)
        tokens = self._choose(tokens, sampler)
        yield self._collect(tokens)

        steps = {context: self._steps.decode(context, choices is not None) for context in set(contexts)}
        in_flight: collections.deque[jax.Array] = collections.deque()
        for context in contexts:
            self._sequences, tokens = steps[context](self._sequences, tokens, choices)
            tokens = self._choose(tokens, sampler)
            in_flight.append(tokens)
            if len(in_flight) > STEPS_AHEAD:
                yield self._collect(in_flight.popleft())
        yield from map(self._collect, in_flight)

    def _take_in(
        self, prompts: Sequence[np.ndarray], chunk: Chunk, choices: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Runs one chunk to its end, so that only one holds scratch. Returns the greedy tokens and the head's input."""
        parts = [prompt[chunk.start : chunk.start + chunk.size] for prompt in prompts]
        token_ids = np.stack([np.pad(part, (0, chunk.size - len(part))) for part in parts])
        counts = np.array([len(part) for part in parts], np.int32)
        program = self._steps.chunk(chunk.size, chunk.context, choices is not None)
        self._sequences, tokens, x = program(self._sequences, token_ids, counts, choices)
        self._await(tokens)
        return tokens, x

    def _choose(self, greedy: jax.Array, sampler: Sampler | None) -> jax.Array:
        tokens = greedy if sampler is None else sampler(self._sequences.logits, self._sequences.lengths)
        tokens.copy_to_host_async()
        return tokens

    def _collect(self, tokens: jax.Array) -> np.ndarray:
        self._await(tokens)
        on_host = np.asarray(tokens)
        if NO_TOKEN in on_host:
            fix = "load it with dtype='bfloat16'" if self._model.dtype == np.float16 else "check its weights"
            raise FloatingPointError(f"the model's logits hold NaN or infinity in {self._model.dtype}; {fix}")
        return on_host

    def _await(self, result: Any) -> None:
        # Moves that land early miss less, so the pool steps while a GPU works. A CPU's cores are better left to XLA.
        while self._pool.device.platform != "cpu" and not result.is_ready():
            self._pool.step()
            time.sleep(_POLL_SECONDS)
        try:
            result.block_until_ready()
        finally:
            self._pool.check()  # If XLA reports a failed call too, the pool's own error says more.
        self._pool.step()

    def _compile(self, chunks: list[Chunk], contexts: list[int], replay: bool) -> None:
        shapes = sorted({(chunk.size, chunk.context) for chunk in chunks})
        programs: list[Callable[[], object]] = [
            *(functools.partial(self._steps.chunk, size, context, replay) for size, context in shapes),
            *(functools.partial(self._steps.decode, context, replay) for context in sorted(set(contexts))),
        ]
        for done, compile_program in enumerate(programs):
            self._progress("Compiling", done, len(programs))
            compile_program()
        self._progress("Compiling", len(programs), len(programs))

    def _put_choices(self, choices: np.ndarray, positions: int) -> jax.Array:
        """Pads to `max_context`, so that a trace's length does not recompile."""
        padded = np.zeros(self._steps.choices_shape, np.int32)
        needed = padded[:, :positions]
        if choices.ndim != needed.ndim or choices[:, :positions].shape != needed.shape:
            raise ValueError(
                f"choices has shape {list(choices.shape[1:])}; [positions, layers, top_k] is {list(needed.shape[1:])}"
            )
        needed[...] = choices[:, :positions]
        return jax.device_put(padded, self._pool.device)
