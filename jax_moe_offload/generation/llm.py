"""A loaded model, as its user sees it."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.errors import PoolError
from jax_moe_offload.generation.plan import Plan
from jax_moe_offload.generation.runner import Request, Runner
from jax_moe_offload.generation.sampling import Sampling
from jax_moe_offload.generation.stream import Generation, Stream
from jax_moe_offload.generation.text import Detokenizer
from jax_moe_offload.models import Model, Progress
from jax_moe_offload.placement.options import check_count

TokenIds = Sequence[int] | np.ndarray | jax.Array


class LLM:
    """What `load` returns. It has one cache: calls from several threads take turns, and a new call ends a stream."""

    def __init__(self, model: Model, checkpoint: Checkpoint, plan: Plan, progress: Progress) -> None:
        self.plan = plan
        self.pool = model.pool
        self.tokenizer = checkpoint.tokenizer
        self.stop_ids = checkpoint.stop_ids
        self._vocabulary = model.decoder.vocabulary
        self._runner: Runner | None = Runner(model, plan.max_context, progress)
        self._lock = threading.RLock()
        self._requests = 0  # The latest one owns the cache.

    def logits(self, token_ids: TokenIds) -> np.ndarray:
        """Float32 `[tokens, vocabulary]`: row `i` scores the token that follows `token_ids[i]`."""
        ids = self._prompt_ids(token_ids, max_new_tokens=0)
        with self._lock:
            return self._new_request().logits(ids)

    def generate(
        self, prompt: str | TokenIds, max_new_tokens: int = 64, temperature: float = 0.0, **options: Any
    ) -> Generation:
        """Continues a text or token ids, with no chat template. It takes the arguments of `stream`."""
        with self._lock:
            return self.stream(prompt, max_new_tokens, temperature, **options).result()

    def stream(
        self,
        prompt: str | TokenIds,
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
        max_new_tokens = check_count("max_new_tokens", max_new_tokens, 1)
        ids = self._prompt_ids(self._encode(prompt) if isinstance(prompt, str) else prompt, max_new_tokens)
        count = min(max_new_tokens, self.plan.max_context - len(ids) + 1)  # The last token never enters the cache.
        with self._lock:
            runner = self._new_request()
            steps = runner.generate(
                Request([ids], count, sampling, None if choices is None else np.asarray(choices)[None])
            )
            tokens = self._until_stop(runner, steps, self._requests)
        return Stream(
            tokens,
            None if self.tokenizer is None else Detokenizer(self.tokenizer, ids.tolist()),
            stop_ids=self.stop_ids,
            limit="max_new_tokens" if count == max_new_tokens else "max_context",
            prompt_tokens=len(ids),
            plan=self.plan,
        )

    def close(self) -> None:
        """Frees the pool, the weights and the cache."""
        with self._lock:
            self._runner = None
            self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise ValueError("the checkpoint has no tokenizer.json, so it cannot take text; give token ids")
        return self.tokenizer.encode(text)

    def _prompt_ids(self, token_ids: TokenIds, max_new_tokens: int) -> np.ndarray:
        ids = np.asarray(token_ids)
        if ids.size == 0:
            raise ValueError("the prompt is empty; give at least one token")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(
                f"the token ids are {ids.dtype} of shape {list(ids.shape)}; give one flat list of integers"
            )
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise ValueError(f"token id {outside[0]} is not in the vocabulary; use 0 to {self._vocabulary - 1}")
        if len(ids) > self.plan.max_context:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, and max_context is {self.plan.max_context};"
                f" shorten it, or load with max_context={len(ids) + max_new_tokens}"
            )
        return ids.astype(np.int32)

    def _new_request(self) -> Runner:
        runner = self._open_runner()
        self._requests += 1
        return runner

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise PoolError("this model is closed; load it again")
        self.pool.check()
        return self._runner

    def _until_stop(self, runner: Runner, steps: Iterator[np.ndarray], request: int) -> Iterator[int]:
        stopped = False
        while True:
            # Never held across a yield, since a stream may be dropped half read.
            with self._lock:
                self._open_runner()
                if request != self._requests:
                    raise RuntimeError(
                        "a later call has taken this stream's cache; finish a stream before the next call"
                    )
                tokens = None if stopped else next(steps, None)
                if tokens is None:
                    runner.finish()
                    return
            stopped = int(tokens[0]) in self.stop_ids
            yield int(tokens[0])
