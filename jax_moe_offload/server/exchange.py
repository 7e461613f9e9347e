"""The form that every protocol is translated to and from."""

import abc
import dataclasses
import functools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import llguidance

from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.generation import LLM, Logprobs, ReplyEvent
from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.response_store import ResponseStore
from jax_moe_offload.server.settings import MOST_STORED_BYTES
from jax_moe_offload.streams import Tally

Json = dict[str, Any]

# For a provider's billing, checks and caches, or for another server's own running. None can change an answer here.
_BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "storage_routing", "client_metadata"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "access_programs"),  # OpenAI
    *("cache_control", "speed", "inference_geo", "diagnostics", "safeguards", "billing_policy", "betas"),  # Anthropic
    *("fallbacks", "fallback_credit_token", "server_timeout_minutes", "anthropic_version", "anthropic_beta"),
    *("cache_prompt", "n_cache_reuse", "id_slot", "n_keep", "n_discard", "backend_sampling"),  # llama-server
    *("timings_per_token", "return_progress", "sse_ping_interval", "verbose"),
    *("keep_alive", "num_ctx", "priority", "request_id", "stream_options"),  # Ollama, vLLM
)


class LogprobsDelta(NamedTuple):
    """The log-probabilities of the tokens since the last such event."""

    tokens: Sequence[Logprobs]


Event = ReplyEvent | LogprobsDelta


class Choice(Protocol):
    """One answer that has been checked, and starts at its first read. The library's `ReplyStream` is one."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def logprobs(self) -> Sequence[Logprobs] | None: ...

    def __iter__(self) -> Iterator[Event]: ...

    def tally(self) -> Tally: ...

    def result(self) -> Any: ...

    def close(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """What a server offers."""

    name: str
    llm: LLM
    tokenizer: Tokenizer
    sampling: Json  # the defaults
    variables: Json  # for the template, unless a request asks for reasoning
    max_new_tokens: int | None  # the cap on an answer
    store: ResponseStore = dataclasses.field(default_factory=lambda: ResponseStore(MOST_STORED_BYTES))

    @functools.cached_property
    def spellings(self) -> llguidance.LLTokenizer:
        """Gives each token's bytes, which may be part of a character. It takes a second to build."""
        return llguidance.LLTokenizer(self.tokenizer.to_json(), eos_token=0)


class Exchange(abc.ABC):
    """One request and its answer, in one protocol.

    The constructor reads the fields, and `open` hands them to the model, both outside the event loop. Then comes
    either `whole`, or a stream of server-sent events: `begin`, any number of `write` and `ping`, and `end` or `fail`.
    """

    id_prefix: ClassVar[str]
    choices = 1
    wants_logprobs = False

    def __init__(self, body: Fields, model: ServedModel) -> None:
        body.get("model", str)  # Any name will do: agents ask for small models by name, and there is only one.
        body.ignore(*_BOOKKEEPING)
        self.model, self.id, self.created = model, new_id(self.id_prefix), int(time.time())
        self.streams: bool = body.get("stream", bool, default=False)

    @abc.abstractmethod
    def open(self) -> Sequence[Choice]:
        """Raises `ValueError` for what the model cannot take. Nothing is submitted yet."""

    @abc.abstractmethod
    def whole(self, results: Sequence[Any]) -> Json:
        """The body of an answer that is not streamed, from each choice's result."""

    def begin(self, prompt_tokens: int) -> str:
        return ""

    @abc.abstractmethod
    def write(self, index: int, event: Event) -> str:
        """`index` is the choice's."""

    def ping(self) -> str:
        return ": ping\n\n"

    @abc.abstractmethod
    def end(self, results: Sequence[Any]) -> str: ...

    def fail(self, error: ApiError) -> str:
        return frame(error.for_openai())


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def frame(data: Json) -> str:
    """One server-sent event. It is ASCII, since some clients also split lines at U+2028 and its like."""
    return f"data: {json.dumps(data)}\n\n"


def named_frame(kind: str, **data: Any) -> str:
    return f"event: {kind}\n{frame({'type': kind, **data})}"
