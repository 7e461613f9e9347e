"""Made-up routing with the statistics of a trained model, for benchmarks on random weights."""

from typing import NamedTuple

import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.placement.trace import MAX_ID, Trace


class _Spreads(NamedTuple):
    """The spread of each term of a router's logit. docs/placement.md compares the outcome with published statistics."""

    popularity: float
    topic: float
    passage: float
    word: float
    word_tokens: float  # the mean time for which a word's liking for one expert lasts


_SKEWED = _Spreads(0.65, 0.4, 0.55, 0.7, 1.35)  # fitted to Qwen3.6-35B-A3B
_FLAT = _Spreads(0.1, 0.2, 0.4, 0.9, 1.15)  # fitted to Qwen3.8-Flash-Next
_PASSAGE_TOKENS = 32


def synthesize(
    layers: int,
    experts: int,
    top_k: int,
    requests: int = 5,
    prompt: int = 64,
    decode: int = 256,
    seed: int = 0,
    *,
    flat: bool = False,
) -> Trace:
    """Returns `requests` requests, each of `prompt` and then `decode` tokens.

    A token takes the experts with the highest sum of four terms. Popularity is fixed, and has a long tail of experts
    that are hardly ever used. The topic lasts for a request. An expert's passage and word terms are drawn again at
    random times, the first rarely and the second for most tokens.

    With `flat`, the terms that last are weak, as in Qwen3.8-Flash-Next, so any cache of experts misses far more.
    """
    shape = check_count("layers", layers, 1), check_count("experts", experts, 1, MAX_ID + 1)
    check_count("top_k", top_k, 1, experts)
    check_count("requests", requests, 1, MAX_ID + 1)
    length = check_count("prompt + decode", check_count("prompt", prompt, 0) + check_count("decode", decode, 0), 1)
    rng = np.random.default_rng(check_count("seed", seed, 0))

    spreads = _FLAT if flat else _SKEWED
    popularity = -spreads.popularity * rng.standard_exponential(shape)
    chosen = np.empty((requests, length, layers, top_k), np.uint16)
    for request in chosen:
        topic, passage, word = (
            rng.normal(0, spread, shape) for spread in (spreads.topic, spreads.passage, spreads.word)
        )
        changing = (passage, spreads.passage, _PASSAGE_TOKENS), (word, spreads.word, spreads.word_tokens)
        for token in request:
            for term, spread, lifetime in changing:
                expired = np.flatnonzero(rng.random(shape, np.float32) < 1 / lifetime)
                term.put(expired, rng.normal(0, spread, len(expired)))
            token[:] = np.argsort(-(popularity + topic + passage + word), axis=1)[:, :top_k]
    return Trace(
        experts=chosen.reshape(-1, layers, top_k),
        request=np.arange(requests).repeat(length),
        decode=np.tile(np.arange(length) >= prompt, requests),
        num_experts=experts,
    )
