"""An answer: while it is being made, and when it is done."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal, Self

from jax_moe_offload.generation.plan import Plan
from jax_moe_offload.generation.text import Detokenizer

FinishReason = Literal["stop", "max_new_tokens", "max_context"]


@dataclasses.dataclass(frozen=True)
class Generation:
    """A finished answer. Its timings leave out the model's compilation."""

    text: str  # without the prompt, the stop token and special tokens; empty if there is no tokenizer
    token_ids: list[int]  # the new ones, with the stop token if one came
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # of the prompt, those that a chat's last turn had left in the cache
    prompt_seconds: float  # until the first new token
    decode_seconds: float  # from the first new token to the last
    plan: Plan = dataclasses.field(repr=False)

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding. It is 0 for an answer of one token, which takes no decode step."""
        return (len(self.token_ids) - 1) / self.decode_seconds if self.decode_seconds else 0.0


class Stream:
    """An iterator over the pieces of an answer's text. Nothing runs until the first is asked for."""

    def __init__(
        self,
        tokens: Iterator[tuple[int, float]],
        detokenizer: Detokenizer | None,
        *,
        stop_ids: frozenset[int],
        limit: FinishReason,
        prompt_tokens: int,
        cached_tokens: int,
        plan: Plan,
    ) -> None:
        """Each of `tokens` comes with the seconds since the request began."""
        self.prompt_tokens, self.cached_tokens = prompt_tokens, cached_tokens
        self.finished: Generation | None = None
        self.observers: list[Callable[[str], None]] = []  # Each is handed every piece as it is read.
        self._pieces = filter(None, self._run(tokens, detokenizer, stop_ids, limit, plan))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = next(self._pieces)
        for observer in self.observers:
            observer(piece)
        return piece

    def result(self) -> Generation:
        """Runs to the end, if the stream is not there yet, and returns the whole answer."""
        for _ in self:
            pass
        if self.finished is None:
            raise RuntimeError("this stream was ended by an error, so it has no result; start a new one")
        return self.finished

    def _run(
        self,
        tokens: Iterator[tuple[int, float]],
        detokenizer: Detokenizer | None,
        stop_ids: frozenset[int],
        limit: FinishReason,
        plan: Plan,
    ) -> Iterator[str]:
        token_ids, times, pieces = [], [], []
        for token, seconds in tokens:
            times.append(seconds)
            token_ids.append(token)
            if detokenizer is not None and token not in stop_ids:
                pieces.append(detokenizer.add(token))
                yield pieces[-1]
        if detokenizer is not None:
            pieces.append(detokenizer.held_text())
            yield pieces[-1]
        self.finished = Generation(
            text="".join(pieces),
            token_ids=token_ids,
            finish_reason="stop" if token_ids[-1] in stop_ids else limit,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            prompt_seconds=times[0],
            decode_seconds=times[-1] - times[0],
            plan=plan,
        )
