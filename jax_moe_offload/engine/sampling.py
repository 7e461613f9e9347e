"""How one request chooses its tokens."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax_moe_offload.checks import check_count, check_number
from jax_moe_offload.engine.schemas import checked_schema

MOST_LOGPROBS = 20
MOST_STOPS, MOST_STOP_CHARACTERS = 64, 1024
_MOST_PENALTY = 1000


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The bias and the penalties change the logits first. Then come the temperature, top-k, top-p and min-p.

    Attributes:
        temperature: 0 is greedy.
        top_k: sample among this many of the likeliest tokens. 0 and -1 mean no limit, as None does.
        top_p: sample among the fewest tokens whose probabilities add up to this.
        seed: makes sampling repeatable.
        min_p: sample among the tokens that are at least this likely, as a share of the likeliest.
        presence_penalty: subtracted from the logit of each token that the answer has had.
        frequency_penalty: subtracted once for each time that the answer has had the token.
        repetition_penalty: divides a positive logit, and multiplies a negative one, of a token that the prompt or the
            answer has had.
        logit_bias: added to the logits of these token ids. `-math.inf` forbids a token.
        stop: texts that end the answer, and are left out of it.
        logprobs: report each token's log-probability, with those of this many of the likeliest.
        json_schema: only tokens that lead to JSON of this schema are chosen.
        strict_schema: refuse a `json_schema` that cannot be enforced whole. Otherwise such keywords are skipped.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    strict_schema: bool = False

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        for name in ("top_p", "min_p"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, 1)
        for name, least, most in (("top_k", -1, 2**63 - 1), ("seed", 0, 2**32 - 1), ("logprobs", 0, MOST_LOGPROBS)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least, most)
        for name in ("presence_penalty", "frequency_penalty"):
            check_number(name, getattr(self, name), -_MOST_PENALTY, _MOST_PENALTY)
        check_number("repetition_penalty", self.repetition_penalty, 1 / _MOST_PENALTY, _MOST_PENALTY)
        if self.top_k is not None and self.top_k < 1:
            object.__setattr__(self, "top_k", None)
        # Copies, since the engine reads them later and in another thread.
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        object.__setattr__(self, "stop", _checked_stops(self.stop))
        if not isinstance(self.strict_schema, bool):
            raise ValueError(f"strict_schema={self.strict_schema!r:.80} is not valid; give True or False")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", checked_schema("json_schema", self.json_schema))

    @property
    def is_argmax(self) -> bool:
        """Whether the token is simply the model's likeliest."""
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        return self.temperature == 0 and penalties == (0, 0, 1) and not self.logit_bias


def _checked_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise ValueError(f"logit_bias is a {type(bias).__name__}; give a dict from token ids to numbers")
    return {
        check_count("logit_bias's token id", token, 0): (
            value if value == -math.inf else check_number(f"logit_bias[{token}]", value, -1e30, 1e30)
        )
        for token, value in bias.items()
    }


def _checked_stops(stop: object) -> tuple[str, ...] | None:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop={stop!r:.80} is not valid; give a text or a list of texts, none of them empty")
    if len(stops) > MOST_STOPS or any(len(text) > MOST_STOP_CHARACTERS for text in stops):
        raise ValueError(f"stop is too long; give up to {MOST_STOPS} texts of up to {MOST_STOP_CHARACTERS} characters")
    return tuple(stops) or None
