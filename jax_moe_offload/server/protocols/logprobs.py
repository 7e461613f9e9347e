"""Log-probabilities in OpenAI's two shapes."""

import math
from collections.abc import Sequence

from jax_moe_offload.generation import Logprobs
from jax_moe_offload.server.exchange import Json, ServedModel
from jax_moe_offload.server.protocols.text_offsets import TextOffsets

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def unscored(token_id: int) -> Logprobs:
    """For a prompt's first token, which has no probability."""
    return Logprobs(token_id, math.nan, {})


class LogprobsWriter:
    def __init__(self, model: ServedModel) -> None:
        self._spellings = model.spellings

    def for_chat(self, tokens: Sequence[Logprobs]) -> Json:
        content = [
            self._entry(token.token_id, token.logprob) | {"top_logprobs": [self._entry(*p) for p in token.top.items()]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, tokens: Sequence[Logprobs], offsets: TextOffsets) -> Json:
        part: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            spelling, scored = self._bytes(token.token_id), not math.isnan(token.logprob)
            part["tokens"].append(_name(spelling))
            part["token_logprobs"].append(max(token.logprob, _LEAST) if scored else None)
            part["top_logprobs"].append(self._top(token) if scored else None)
            part["text_offset"].append(offsets.add(token.token_id))
        return part

    def _entry(self, token_id: int, logprob: float) -> Json:
        spelling = self._bytes(token_id)
        return {"token": _name(spelling), "logprob": max(logprob, _LEAST), "bytes": list(spelling)}

    def _top(self, token: Logprobs) -> dict[str, float]:
        """It includes the chosen token. Of two that are spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for token_id, logprob in (token.top | {token.token_id: token.logprob}).items():
            top.setdefault(_name(self._bytes(token_id)), max(logprob, _LEAST))
        return top

    def _bytes(self, token_id: int) -> bytes:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        return self._spellings.decode_bytes([token_id]) if token_id < self._spellings.vocab_size else b""


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
