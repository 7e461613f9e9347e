"""An answer: while it is being made, and when it is done."""

import abc
import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.engine.engine import Engine
from jax_moe_offload.engine.sequence import Finished, Logprobs, Sequence, Token
from jax_moe_offload.engine.text import AnswerText
from jax_moe_offload.loading.plan import Plan

FinishReason = Literal["stop", "max_new_tokens", "max_context", "cancelled"]


@dataclasses.dataclass(frozen=True)
class Generation:
    """A finished answer. Its timings leave out the model's compilation."""

    text: str  # without the prompt, special tokens, and the stop token or string; empty if there is no tokenizer
    token_ids: list[int]  # the new ones, with those that ended it
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # of the prompt, those that were found in the prefix cache
    prompt_seconds: float  # until the first new token, with any wait for a turn
    decode_seconds: float  # from the first new token to the last
    plan: Plan = dataclasses.field(repr=False)
    logprobs: list[Logprobs] | None = None  # one for each of `token_ids`, if they were asked for
    stop_string: str | None = None  # the one that ended it
    drafted_tokens: int = 0  # drafts that were verified
    accepted_tokens: int = 0  # drafts that were right, each of which saved a step
    # If asked for: the experts `[tokens, layers, top_k]` of the prompt and the answer, with -1 for the last token.
    routing: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding. It is 0 for an answer of one token, which takes no decode step."""
        return (len(self.token_ids) - 1) / self.decode_seconds if self.decode_seconds else 0.0


class Tally(NamedTuple):
    """How far an answer has come, in tokens."""

    prompt: int
    cached: int
    read: int  # of the prompt, with those that were cached
    written: int
    has_started: bool  # False while it waits for its turn
    prompt_seconds: float  # as in `Generation`
    tokens_per_second: float
    drafted: int = 0
    accepted: int = 0


class Submission(NamedTuple):
    """A request that is checked and compiled for, and not yet submitted."""

    engine: Engine
    sequence: Sequence
    limit: FinishReason  # why the answer ends if the model does not stop it
    plan: Plan

    def fork(self, index: int, text: AnswerText | None) -> Self:
        """The same request for one more answer, which draws differently for each `index`. Neither may have started."""
        cancellation_point()
        request = self.sequence.request
        request = dataclasses.replace(request, index=index, constraint=request.constraint and request.constraint.fork())
        return self._replace(sequence=Sequence(request, text))


_Item = TypeVar("_Item")
_Result = TypeVar("_Result", bound=Generation)


class BaseStream(abc.ABC, Generic[_Item, _Result]):
    """An iterator over the pieces of an answer.

    Nothing runs until the first is asked for. From then on the engine goes at its own pace, and pieces wait to be read.
    Closing the stream cancels it, and so does dropping it.
    """

    def __init__(self, submission: Submission) -> None:
        self._engine, self._sequence, self._limit, self._plan = submission
        self.prompt_tokens = len(self._sequence.request.prompt)
        # One for each token read so far, if they were asked for.
        self.logprobs: list[Logprobs] | None = None if self._sequence.request.sampling.logprobs is None else []
        self.finished: _Result | None = None
        self.observers: list[Callable[[_Item], None]] = []  # Each is handed every piece as it is read.
        self.on_finish: Callable[[_Result], None] = lambda answer: None
        self._tokens: list[Token] = []
        self._unread: collections.deque[_Item] = collections.deque()
        self._started = self._failed = False
        self._sequence.client = weakref.ref(self)

    @property
    def cached_tokens(self) -> int:
        """Known once the prompt has been read."""
        return self._sequence.cached_tokens

    def tally(self) -> Tally:
        """Any thread may ask, at any time. New tokens count once the stream's reader has had them."""
        sequence, written = self._sequence, len(self._tokens)
        first, last = (self._tokens[0].seconds, self._tokens[written - 1].seconds) if written else (0.0, 0.0)
        speed = (written - 1) / (last - first) if last > first else 0.0
        read, has_started = max(sequence.prefilled, sequence.partly_read), sequence.row >= 0
        drafts = sequence.drafted_tokens, sequence.accepted_tokens
        return Tally(self.prompt_tokens, self.cached_tokens, read, written, has_started, first, speed, *drafts)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Item:
        while not self._unread:
            if self.finished is not None or self._failed:
                raise StopIteration
            self._read()
        piece = self._unread.popleft()
        for observer in self.observers:
            observer(piece)
        return piece

    def start(self) -> None:
        """Submits the request without waiting for a piece."""
        if not self._started and self.finished is None:
            self._started = True
            try:
                self._engine.submit(self._sequence)
            except BaseException:  # Otherwise a later read would wait for events that never come.
                self._sequence.cancelled = self._failed = True
                raise

    def read_prompt(self) -> None:
        """Waits for the first new token, and leaves its text for the iterator."""
        if not (self._tokens or self.finished or self._failed):
            self._read()

    def result(self) -> _Result:
        """Runs to the end, if the stream is not there yet, and returns the whole answer."""
        for _ in self:
            pass
        if self.finished is None:
            raise RuntimeError("this stream was ended by an error, so it has no result; start a new one")
        return self.finished

    def close(self) -> None:
        """Cancels the request, from any thread. `result` then gives the answer as far as it was read."""
        self._sequence.cancelled = True
        if self.finished is None and not self._failed:
            self._finish("cancelled")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _items(self, text: str, stopped: bool | None) -> list[_Item]:
        """The pieces that this text makes. `stopped` is None except with the last, as in `Finished`."""

    @abc.abstractmethod
    def _result(self, answer: Generation) -> _Result: ...

    def _is_complete(self) -> bool:
        """Whether the answer is over though the model would go on."""
        return False

    def _read(self) -> None:
        try:
            self.start()
            # Another thread may close the stream at any point. If it did so before `start`, no event will come.
            event = self._engine.next_event(self._sequence.events) if self._started else None
            if event is None or self._sequence.cancelled:
                return self.close()
            if isinstance(event, Finished):
                self._unread += self._items(event.text, event.stopped)
                return self._finish("stop" if event.stopped else self._limit, event.text)
            self._tokens.append(event)
            if self.logprobs is not None and event.logprobs is not None:
                self.logprobs.append(event.logprobs)
            self._unread += self._items(event.text, None)
            if self._is_complete():
                self._sequence.cancelled = True
                self._finish("stop")
        except BaseException:
            self._sequence.cancelled = self._failed = True
            raise

    def _finish(self, reason: FinishReason, rest: str = "") -> None:
        tokens, text = list(self._tokens), self._sequence.text
        first, last = (tokens[0].seconds, tokens[-1].seconds) if tokens else (0.0, 0.0)
        answer = Generation(
            text="".join(token.text for token in tokens) + rest,
            token_ids=[token.id for token in tokens],
            finish_reason=reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            prompt_seconds=first,
            decode_seconds=last - first,
            plan=self._plan,
            logprobs=None if self.logprobs is None else [token.logprobs for token in tokens if token.logprobs],
            stop_string=text.stop_string if text and reason == "stop" else None,
            drafted_tokens=self._sequence.drafted_tokens,
            accepted_tokens=self._sequence.accepted_tokens,
            routing=self._sequence.routing_of(len(tokens)),
        )
        self.finished = self._result(answer)
        self.on_finish(self.finished)


class Stream(BaseStream[str, Generation]):
    """An iterator over the pieces of an answer's text."""

    def _items(self, text: str, stopped: bool | None) -> list[str]:
        return [text] if text else []

    def _result(self, answer: Generation) -> Generation:
        return answer
