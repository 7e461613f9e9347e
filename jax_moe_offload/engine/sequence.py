"""A request, its state while the engine serves it, and the events that its client reads."""

import dataclasses
import functools
import queue
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_moe_offload.engine.constraint import Constraint
from jax_moe_offload.engine.images import PlacedImage, cache_keys
from jax_moe_offload.engine.prefix_cache import Lease
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.text import AnswerText


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """What a client asks for. The engine does not check its lengths or token ids, so the caller must."""

    prompt: np.ndarray  # int32 [tokens]
    max_new_tokens: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    index: int = 0  # the prompt's place in its call's list, which keys the draws beside the seed
    # Instead of new tokens: every position's logits, or a `sampler.report` on every token but the first.
    readout: Literal["logits", "score"] | None = None
    choices: np.ndarray | None = None  # [positions, layers, top_k]: ids that replace the routers' own
    reuse: bool = True  # whether it reads the prefix cache and adds to it
    # Lengths of the prompt from which a later request may want to go on. By default, all but its last token.
    resume_points: tuple[int, ...] | None = None
    has_next_turn: bool = False  # A later prompt will probably begin with this one and its answer.
    constraint: Constraint | None = None
    # `(layers, top_k)`, if its tokens' experts are recorded. A cached prefix has none, so `reuse` must then be off.
    routing_shape: tuple[int, ...] | None = None
    images: tuple[PlacedImage, ...] = ()

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """What the prefix cache knows the prompt by. Its ids alone would not tell two images apart."""
        return cache_keys(self.prompt, self.images)

    @property
    def positions(self) -> int:
        """The most tokens that it puts in the cache. The last new token never enters it."""
        return len(self.prompt) + max(self.max_new_tokens - 1, 0)

    @property
    def routing(self) -> bool:
        return self.routing_shape is not None

    @property
    def uses_prefix_cache(self) -> bool:
        return self.reuse and self.choices is None and self.readout != "logits"


class Logprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any bias, penalty or temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # by token id, the likeliest first


class Token(NamedTuple):
    id: int
    text: str  # the text that this token completes, which may be empty
    logprobs: Logprobs | None
    seconds: float  # since the request was submitted, without the time spent compiling


class ProgressEvent(NamedTuple):
    """Progress of work that takes long."""

    stage: str
    done: int
    total: int


class Finished(NamedTuple):
    stopped: bool = False  # by a stop id, a stop string or the end of its grammar
    text: str = ""  # the rest of the answer
    readout: np.ndarray | None = None


Event = Token | ProgressEvent | Finished | BaseException


@dataclasses.dataclass(eq=False)
class Sequence:
    """Once it is submitted, its client only reads `events`, `routing` and the counts, and may set `cancelled`."""

    request: Request
    text: AnswerText | None = None
    # A weak reference to whoever reads the events. Once that is gone, the sequence counts as cancelled.
    client: Callable[[], object] = lambda: True
    cancelled: bool = False
    events: queue.SimpleQueue[Event] = dataclasses.field(default_factory=queue.SimpleQueue)
    submitted: float = 0.0

    row: int = -1
    lease: Lease = dataclasses.field(default_factory=Lease)
    cached_tokens: int = 0
    prefilled: int = 0  # tokens of the prompt that every layer has seen
    partly_read: int = 0  # the same for progress reports, with the span under way counted by its share of the layers
    snapshot_points: set[int] = dataclasses.field(default_factory=set)
    snapshots: dict[int, Any] = dataclasses.field(default_factory=dict)  # its row after so many tokens
    embeddings: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # of its images, by their starts
    readout: Any = None  # the logits or reports that `Request.readout` asks for, filled as the prompt is read
    dispatched: int = 0  # new tokens that the device has been asked for, as if it accepted all drafts in flight
    table_end: int = 0  # the first position for which the device has no page or no choices
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    token_ids: list[int] = dataclasses.field(default_factory=list)  # those that have come back
    routing: list[np.ndarray] = dataclasses.field(default_factory=list)  # [tokens, layers, top_k] for each span or step
    done: bool = False

    @property
    def abandoned(self) -> bool:
        return self.cancelled or self.client() is None

    @property
    def unread(self) -> int:
        return len(self.request.prompt) - self.prefilled

    @property
    def awaits_token(self) -> bool:
        """A mask follows from the token before it, so a constrained sequence's next token cannot be chosen ahead."""
        return self.request.constraint is not None and self.dispatched > len(self.token_ids)

    @property
    def next_position(self) -> int:
        """The position of the token that the next decode step is fed, if all drafts in flight are accepted."""
        return len(self.request.prompt) + self.dispatched - 1

    @property
    def room_for_drafts(self) -> int:
        return min(self.table_end, self.request.positions) - self.next_position - 1

    def routing_of(self, new_tokens: int) -> np.ndarray | None:
        """The experts of the prompt and of so many new tokens. The last has not been through the model, and gets -1."""
        if (shape := self.request.routing_shape) is None:
            return None
        ids = np.full((len(self.request.prompt) + new_tokens, *shape), -1, np.int32)
        known = np.concatenate([ids[:0], *self.routing])[: len(ids) - 1]
        ids[: len(known)] = known
        return ids
