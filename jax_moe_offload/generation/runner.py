"""The host's side of generation: it keeps the device fed and the pool stepping, and waits only for results."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jax_moe_offload.generation.buckets import cache_capacity, decode_context, prompt_chunks
from jax_moe_offload.generation.sampling import NO_TOKEN, Sampler, Sampling
from jax_moe_offload.generation.snapshots import STEPS_AHEAD, Snapshots
from jax_moe_offload.generation.steps import HEAD_TOKENS, Program, Sequences, Steps
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.pool.stepper import Stepper


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """`count` new tokens for each of some prompts, side by side. Whoever makes one checks its lengths and ids."""

    prompts: Sequence[np.ndarray]
    count: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    choices: np.ndarray | None = None  # [batch, positions, layers, top_k]: ids that replace the routers' own
    stop_ids: frozenset[int] = frozenset()  # They freeze a sequence on the device; its later tokens mean nothing.
    cached: int = 0  # how many tokens of the one prompt the cache holds already

    @property
    def longest(self) -> int:
        return max(map(len, self.prompts))

    @property
    def positions(self) -> int:
        return self.longest + self.count - 1  # The last token never enters the cache.


class Runner:
    """Runs one request at a time, in one cache."""

    def __init__(self, model: Model, max_context: int, progress: Progress) -> None:
        self._model, self._pool, self._max_context, self._progress = model, model.pool, max_context, progress
        self._steps = Steps(model)
        self._sequences: Sequences | None = None
        self._held_layout = 0, 0  # their batch and capacity

    def compile(self, requests: Iterable[Request]) -> None:
        """Compiles all that these requests can reach."""
        programs = [
            program for request in requests for program in (*self._chunks(request).values(), *self._decodes(request))
        ]
        self._steps.compile(programs, self._progress)

    def generate(self, request: Request) -> Iterator[np.ndarray]:
        """Compiles now, and returns a generator of each step's tokens `[batch]`."""
        choices = self._put_choices(request)
        if not request.cached:
            self._release(request)
        self.compile([request])
        return self._tokens(request, request.sampling.sampler(self._pool.device), choices)

    def logits(self, token_ids: np.ndarray) -> np.ndarray:
        """Float32 `[tokens, vocabulary]`."""
        request = Request([token_ids], 1)
        self._release(request)
        self.compile([request])
        logits = np.empty((len(token_ids), self._model.decoder.vocabulary), np.float32)
        for start, program in self._chunks(request).items():
            x = np.asarray(self._take_in(request, start, program, None))[0]
            x = np.pad(x, ((0, -len(x) % HEAD_TOKENS), (0, 0)))
            for row in range(0, min(program.tokens, len(logits) - start), HEAD_TOKENS):
                block = logits[start + row :][:HEAD_TOKENS]
                block[:] = np.asarray(self._steps.head(x[row : row + HEAD_TOKENS]))[: len(block)]
        self.finish()
        return logits

    def finish(self) -> None:
        """Lets the steps already dispatched end, and the pool count them."""
        self._drain()
        self._pool.wait()

    def _drain(self) -> None:
        # An interrupted step has taken its donation and returned nothing.
        if self._sequences is not None and not self._sequences.lengths.is_deleted():
            self._pool.step_until(self._sequences.lengths)

    def _release(self, request: Request) -> None:
        """Frees the cache unless the request can reuse its memory, so that there are never two."""
        self._drain()
        layout = self._layout(request)
        if self._sequences is None or self._sequences.tokens.is_deleted() or self._held_layout != layout:
            self._sequences, self._held_layout = None, layout

    def _tokens(self, request: Request, sampler: Sampler | None, choices: jax.Array | None) -> Iterator[np.ndarray]:
        steps = [self._steps[program] for program in self._decodes(request)]
        for start, program in self._chunks(request).items():
            self._take_in(request, start, program, choices)
        in_flight = Snapshots(tokens := self._choose(sampler))
        in_flight.take(tokens)
        yield self._collect(in_flight.oldest())

        with Stepper(self._pool) as stepper:
            for step in steps:
                with stepper.token():
                    self._sequences = step(self._sequences, choices)
                    in_flight.take(self._choose(sampler))
                    if len(in_flight) <= STEPS_AHEAD:
                        continue
                    oldest = in_flight.oldest().block_until_ready()
                yield self._read(oldest)
        while in_flight:
            yield self._collect(in_flight.oldest())

    def _take_in(self, request: Request, start: int, program: Program, choices: jax.Array | None) -> jax.Array:
        """Runs one chunk to its end, so that only one holds scratch. Returns the head's input."""
        parts = [prompt[start : start + program.tokens] for prompt in request.prompts]
        token_ids = np.stack([np.pad(part, (0, program.tokens - len(part))) for part in parts])
        counts = np.array([len(part) for part in parts], np.int32)
        if start == 0:
            self._sequences = self._steps.empty(program.batch, program.capacity, self._sequences)
        self._sequences, x = self._steps[program](self._sequences, token_ids, counts, choices)
        self._pool.step_until(x)
        return x

    def _choose(self, sampler: Sampler | None) -> jax.Array:
        held = self._sequences
        assert held is not None
        if sampler is not None:
            self._sequences = held = held._replace(tokens=sampler(held.logits, held.lengths, held.tokens))
        return held.tokens

    def _collect(self, tokens: jax.Array) -> np.ndarray:
        self._pool.step_until(tokens)
        return self._read(tokens)

    def _read(self, tokens: jax.Array) -> np.ndarray:
        on_host = np.array(tokens)  # A view would keep the buffer from being donated.
        if NO_TOKEN in on_host:
            fix = "load it with dtype='bfloat16'" if self._model.dtype == np.float16 else "check its weights"
            raise FloatingPointError(f"the model's logits hold NaN or infinity in {self._model.dtype}; {fix}")
        return on_host

    def _layout(self, request: Request) -> tuple[int, int]:
        batch = len(request.prompts)
        return batch, cache_capacity(batch, request.positions, self._max_context)

    def _chunks(self, request: Request) -> dict[int, Program]:
        """The prompts' programs, by the position of their first token."""
        (batch, capacity), replay = self._layout(request), request.choices is not None
        chunks = prompt_chunks(request.longest, capacity, batch, request.cached)
        return {start: Program(batch, capacity, size, context, replay) for start, size, context in chunks}

    def _decodes(self, request: Request) -> list[Program]:
        (batch, capacity), replay = self._layout(request), request.choices is not None
        contexts = [decode_context(position, capacity) for position in range(request.longest, request.positions)]
        stop_ids = tuple(sorted(request.stop_ids))
        return [Program(batch, capacity, 1, context, replay, stop_ids) for context in contexts]

    def _put_choices(self, request: Request) -> jax.Array | None:
        """Pads to the cache's capacity, so that a trace's length does not recompile."""
        if (choices := request.choices) is None:
            return None
        padded = np.zeros(self._steps.choices_shape(*self._layout(request)), np.int32)
        needed = padded[:, : request.positions]
        if choices.ndim != needed.ndim or choices[:, : request.positions].shape != needed.shape:
            raise ValueError(
                f"choices has shape {list(choices.shape[1:])}; [positions, layers, top_k] is {list(needed.shape[1:])}"
            )
        needed[...] = choices[:, : request.positions]
        return jax.block_until_ready(jax.device_put(padded, self._pool.device))
