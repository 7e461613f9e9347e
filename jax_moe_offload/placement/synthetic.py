"""Made-up routing with the statistics of a trained model, for benchmarks on random weights."""

import numpy as np

from jax_moe_offload.checks import check_count
from jax_moe_offload.placement.trace import MAX_ID, Trace

# The spread of each term of a router's logit. docs/placement.md compares the outcome with published statistics.
_POPULARITY, _TOPIC, _PASSAGE, _WORD = 0.65, 0.4, 0.55, 0.7
_PASSAGE_TOKENS = 32  # The mean time for which a passage's liking for one expert lasts.
_WORD_TOKENS = 1.35


def synthesize(
    layers: int, experts: int, top_k: int, requests: int = 5, prompt: int = 64, decode: int = 256, seed: int = 0
) -> Trace:
    """Returns `requests` requests, each of `prompt` and then `decode` tokens.

    A token takes the experts with the highest sum of four terms. Popularity is fixed, and has a long tail of experts
    that are hardly ever used. The topic lasts for a request. An expert's passage and word terms are drawn again at
    random times, the first rarely and the second for most tokens.
    """
    shape = check_count("layers", layers, 1), check_count("experts", experts, 1, MAX_ID + 1)
    check_count("top_k", top_k, 1, experts)
    check_count("requests", requests, 1, MAX_ID + 1)
    length = check_count("prompt + decode", check_count("prompt", prompt, 0) + check_count("decode", decode, 0), 1)
    rng = np.random.default_rng(check_count("seed", seed, 0))

    popularity = -_POPULARITY * rng.standard_exponential(shape)
    chosen = np.empty((requests, length, layers, top_k), np.uint16)
    for request in chosen:
        topic, passage, word = (rng.normal(0, spread, shape) for spread in (_TOPIC, _PASSAGE, _WORD))
        for token in request:
            for term, spread, lifetime in ((passage, _PASSAGE, _PASSAGE_TOKENS), (word, _WORD, _WORD_TOKENS)):
                expired = np.flatnonzero(rng.random(shape, np.float32) < 1 / lifetime)
                term.put(expired, rng.normal(0, spread, len(expired)))
            token[:] = np.argsort(-(popularity + topic + passage + word), axis=1)[:, :top_k]
    return Trace(
        experts=chosen.reshape(-1, layers, top_k),
        request=np.arange(requests).repeat(length),
        decode=np.tile(np.arange(length) >= prompt, requests),
        num_experts=experts,
    )
