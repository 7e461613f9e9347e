"""The requests that a benchmark runs, and their routing."""

import dataclasses
from typing import Self

import numpy as np

from jax_moe_offload.checkpoint import Checkpoint, Tokenizer
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.models import Decoder, checkpoint_decoder
from jax_moe_offload.placement import Trace, synthesize

SHORT_PROMPT = 64
BATCH_PROMPT, BATCH_TOKENS = 16, 128
_TURN_TOKENS = 32
FIRST_TURN, LATER_TURN, QUESTION, QUESTIONS = 1000, 200, 40, 64  # of the `agent` rows
_GENERATED_TOKENS = 2048  # A longer request repeats this much routing, which takes a second to generate.
_FLAT_FAMILIES = ("qwen4_",)  # how the `model_type` starts, for those whose routers are known to spread their choices

_TEXTS = (
    "The harbour town had grown rich on herring, and when the shoals moved north it had to find another trade. ",
    "To merge two sorted lists in Python, keep an index into each and always take the smaller of the two items. ",
    "A patient who reports chest pain on climbing stairs should be asked how long it lasts and what relieves it. ",
    "Die Bahn fuhr an diesem Morgen nicht, also gingen wir zu Fuss durch den Wald bis zum alten Forsthaus. ",
    "Let n be an odd integer. Then n squared leaves a remainder of one on division by eight, as we now show. ",
)


@dataclasses.dataclass(frozen=True)
class Workload:
    """With a trace, its choices replace the routers'. Without one the routers choose, on text."""

    decoder: Decoder
    tokenizer: Tokenizer | None
    trace: Trace | None
    requests: int
    tokens: int
    flat: bool  # Generated routing is that of `synthesize` with this flag.

    @classmethod
    def of(cls, checkpoint: Checkpoint, trace: Trace | None, requests: int, tokens: int, text: bool = True) -> Self:
        """Without a trace, a checkpoint routes for itself if it has a tokenizer and `text` allows it."""
        flat = (checkpoint.config.text("model_type") or "").startswith(_FLAT_FAMILIES)
        work = cls(
            checkpoint_decoder(checkpoint), checkpoint.tokenizer if text else None, trace, requests, tokens, flat
        )
        shape = work.routing_shape
        if trace is None:
            if work.tokenizer:
                return work
            return dataclasses.replace(work, trace=work._generate(requests, SHORT_PROMPT, tokens))
        if (found := (trace.layers, trace.num_experts, trace.top_k)) != shape:
            raise ValueError(f"the trace has (layers, experts, top_k) = {found}; give one for this model, with {shape}")
        if not work.decode():
            raise ValueError("the trace has no decode tokens; record one with generate --record_trace")
        return work

    @property
    def routing_shape(self) -> tuple[int, int, int]:
        """Layers, experts and top-k."""
        mlps = self.decoder.sparse_mlps
        return len(self.decoder.pool_layers), mlps[0].experts, mlps[0].routing.top_k

    def decode(self) -> list[Request]:
        if self.trace is None:
            return [self._request(index, SHORT_PROMPT, self.tokens) for index in range(self.requests)]
        requests = []
        for index in np.unique(self.trace.request)[: self.requests]:
            own = self.trace.request == index
            prompt = max(1, int((own & ~self.trace.decode).sum()))
            if steps := min(self.tokens, int(own.sum()) - prompt):
                requests.append(self._request(int(index), prompt, steps, self.trace.experts[own]))
        return requests

    def prompts(self, length: int, count: int, steps: int = 0) -> list[Request]:
        """A trace is too short for long prompts, so its place is taken by generated routing."""
        if self.trace is None:
            return [self._request(index, length, steps) for index in range(count)]
        generated = self._generate(count, min(length + steps, _GENERATED_TOKENS), 0).experts
        repeated = (own.take(np.arange(length + steps), axis=0, mode="wrap") for own in np.split(generated, count))
        return [self._request(index, length, steps, choices) for index, choices in enumerate(repeated)]

    def turns(self, length: int) -> list[Request]:
        """A conversation of `length` tokens, and its next turns, each after another prompt. The routers choose."""
        whole, others = (
            self._prompt(0, length + 3 * _TURN_TOKENS),
            [self._prompt(text, SHORT_PROMPT) for text in (1, 2, 3)],
        )
        turns = (own for turn, other in enumerate(others, 1) for own in (other, whole[: length + turn * _TURN_TOKENS]))
        return [Request(prompt, 1) for prompt in (whole[:length], *turns)]

    def agent(self, length: int) -> list[Request]:
        """Four long turns of a conversation, then all of it up to `length` tokens, and three short turns."""
        turn, whole = min(FIRST_TURN, length // 5 + 1), self._prompt(0, length + 3 * LATER_TURN)
        ends = [*range(turn, 5 * turn, turn), *range(length, len(whole) + 1, LATER_TURN)]
        return [Request(whole[:end], 1) for end in ends]

    def questions(self) -> list[Request]:
        return [self._request(text, QUESTION, 0) for text in range(QUESTIONS)]

    def batch(self, sequences: int) -> list[Request]:
        """Each sequence follows its own stretch of the trace."""
        steps = min(self.tokens, BATCH_TOKENS)
        if self.trace is None:
            return [self._request(index, BATCH_PROMPT, steps) for index in range(sequences)]
        starts = np.arange(sequences)[:, None] * self.trace.tokens // sequences
        choices = self.trace.experts.take(starts + np.arange(BATCH_PROMPT + steps), axis=0, mode="wrap")
        return [self._request(index, BATCH_PROMPT, steps, own) for index, own in enumerate(choices)]

    def _generate(self, requests: int, prompt: int, decode: int) -> Trace:
        return synthesize(*self.routing_shape, requests, prompt, decode, flat=self.flat)

    def _request(self, text: int, length: int, steps: int, choices: np.ndarray | None = None) -> Request:
        """No prefix is reused. A request with choices never finds one, and pays for its snapshots like any other."""
        return Request(self._prompt(text, length), steps + 1, choices=choices, reuse=choices is not None)

    def _prompt(self, text: int, length: int) -> np.ndarray:
        if self.tokenizer is None:
            return np.random.default_rng(text).integers(0, self.decoder.vocabulary, length, np.int32)
        ids = self.tokenizer.encode("".join(np.roll(_TEXTS, -int(text))))
        return np.resize(np.array(ids, np.int32), length)
