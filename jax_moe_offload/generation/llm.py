"""A loaded model, as its user sees it."""

import dataclasses
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checks import check_count
from jax_moe_offload.errors import CheckpointError, PoolError
from jax_moe_offload.generation.chat import Chat
from jax_moe_offload.generation.plan import Plan, check_batch
from jax_moe_offload.generation.prompts import Prompt, TokenIds, is_batch, prompt_ids
from jax_moe_offload.generation.runner import Request, Runner
from jax_moe_offload.generation.sampling import Sampling
from jax_moe_offload.generation.stream import Generation, Stream
from jax_moe_offload.generation.text import Detokenizer
from jax_moe_offload.models import Model, Progress

Step = tuple[dict[int, int], float]  # the token of each sequence that had not stopped, and the seconds so far


class LLM:
    """What `load` returns. It has one cache: calls from several threads take turns, and a new call ends a stream."""

    def __init__(self, model: Model, checkpoint: Checkpoint, plan: Plan, progress: Progress) -> None:
        self.plan = plan
        self.pool = model.pool
        self.tokenizer = checkpoint.tokenizer
        self.stop_ids = checkpoint.stop_ids
        self._decoder = model.decoder
        self._runner: Runner | None = Runner(model, plan.max_context, progress)
        self._lock = threading.RLock()
        self._requests = 0  # The latest one owns the cache.
        self._cached: list[int] = []  # the tokens in the cache, where they are known

    def logits(self, token_ids: TokenIds) -> np.ndarray:
        """Float32 `[tokens, vocabulary]`: row `i` scores the token that follows `token_ids[i]`."""
        ids = self._prompt_ids(token_ids, max_new_tokens=0)
        with self._lock:
            return self._take_cache().logits(ids)

    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int = ..., temperature: float = ..., **options: Any
    ) -> Generation: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int = ..., temperature: float = ..., **options: Any
    ) -> list[Generation]: ...

    def generate(
        self, prompt: Any, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any
    ) -> Generation | list[Generation]:
        """Continues a text or token ids, with no chat template. It takes the arguments of `stream`.

        A list of prompts, of any lengths, runs as one batch and gives a list of answers.
        """
        with self._lock:
            if not is_batch(prompt):
                return self.stream(prompt, max_new_tokens, temperature, **options).result()
            choices = options.pop("choices", None)
            request = self._request(prompt, max_new_tokens, Sampling(temperature, **options), choices, self.stop_ids)
            check_batch(self.plan, self._decoder, len(request.prompts), request.positions)
            steps = list(self._start(request))
        return [self._stream(request, row, steps, max_new_tokens).result() for row in range(len(request.prompts))]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        choices: np.ndarray | None = None,
    ) -> Stream:
        """Checks the request and compiles for it, then returns the answer as an iterator over pieces of text.

        Args:
            prompt: a text, or token ids, which are used as given.
            max_new_tokens: the answer also ends at a stop token, or when `max_context` is full.
            temperature: 0 is greedy.
            top_k: sample among this many of the likeliest tokens.
            top_p: sample among the fewest tokens whose probabilities add up to this.
            seed: makes sampling repeatable.
            choices: for benchmarks, ids `[positions, layers, top_k]` that replace the routers' own.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        # Nothing will read this cache again, so the steps past a stop need no mask, and a step without one is quicker.
        request = self._request([prompt], max_new_tokens, sampling, None if choices is None else [choices], frozenset())
        return self._stream(request, 0, self._start(request), max_new_tokens)

    def chat(
        self,
        system: str | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Chat:
        """Starts a conversation in the checkpoint's chat template. Sampling takes its defaults from the checkpoint.

        `template_variables` are handed to the template, such as `{"enable_thinking": False}`.
        """
        if self.tokenizer is None:
            raise CheckpointError("the checkpoint has no tokenizer.json, so it cannot chat; generate from token ids")
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        given = {name: value for name, value in sampling.items() if value is not None}
        return Chat(self._answer, self.tokenizer, system, given, dict(template_variables or {}))

    def close(self) -> None:
        """Frees the pool, the weights and the cache."""
        with self._lock:
            self._runner = None
            self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._runner = None
            self.pool.__exit__(kind)  # A failed pool does not hide the exception that is under way.

    def _answer(self, ids: list[int], max_new_tokens: int, sampling: Sampling) -> Stream:
        """A chat's turn. Not every state can be rewound, so the cache serves only a prompt that continues all of it."""
        request = self._request([ids], max_new_tokens, sampling, None, self.stop_ids)
        with self._lock:
            if ids[:-1][: len(self._cached)] == self._cached:
                request = dataclasses.replace(request, cached=len(self._cached))
            return self._stream(request, 0, self._start(request), max_new_tokens)

    def _request(
        self, prompts: Sequence[Prompt], max_new_tokens: int, sampling: Sampling, choices: Any, stop_ids: frozenset[int]
    ) -> Request:
        max_new_tokens = check_count("max_new_tokens", max_new_tokens, 1)
        ids = [self._prompt_ids(prompt, max_new_tokens) for prompt in prompts]
        room = self.plan.max_context - max(map(len, ids)) + 1  # The last token never enters the cache.
        return Request(
            ids, min(max_new_tokens, room), sampling, None if choices is None else np.asarray(choices), stop_ids
        )

    def _prompt_ids(self, prompt: Prompt, max_new_tokens: int) -> np.ndarray:
        return prompt_ids(prompt, self.tokenizer, self._decoder.vocabulary, self.plan.max_context, max_new_tokens)

    def _stream(self, request: Request, row: int, steps: Iterable[Step], max_new_tokens: int) -> Stream:
        return Stream(
            ((tokens[row], seconds) for tokens, seconds in steps if row in tokens),
            None if self.tokenizer is None else Detokenizer(self.tokenizer, request.prompts[row].tolist()),
            stop_ids=self.stop_ids,
            limit="max_new_tokens" if request.count == max_new_tokens else "max_context",
            prompt_tokens=len(request.prompts[row]),
            cached_tokens=request.cached,
            plan=self.plan,
        )

    def _take_cache(self) -> Runner:
        runner = self._open_runner()
        self._requests += 1
        self._cached = []
        return runner

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise PoolError("this model is closed; load it again")
        self.pool.check()
        return self._runner

    def _start(self, request: Request) -> Iterator[Step]:
        with self._lock:
            return self._until_stop(request, self._take_cache().generate(request), self._requests)

    def _until_stop(self, request: Request, steps: Iterator[np.ndarray], number: int) -> Iterator[Step]:
        started, live, first = time.perf_counter(), list(range(len(request.prompts))), request.prompts[0].tolist()
        while True:
            # Never held across a yield, since a stream may be dropped half read.
            with self._lock:
                runner = self._open_runner()
                if number != self._requests:
                    raise RuntimeError(
                        "a later call has taken this stream's cache; finish a stream before the next call"
                    )
                if not live or (tokens := next(steps, None)) is None:
                    runner.finish()
                    if len(request.prompts) == 1 and request.stop_ids == self.stop_ids:  # No step ran past a stop.
                        self._cached = first[:-1]
                    return
            shown = {row: int(tokens[row]) for row in live}
            live = [row for row in live if shown[row] not in self.stop_ids]
            first.append(int(tokens[0]))
            yield shown, time.perf_counter() - started
