"""Chooses tokens on the device. Every setting is an array, so none recompiles.

Sums over the vocabulary are made in integers. Those are exact in any order, so a row's token does not depend on the
batch, and the cut-offs of top-k and top-p are found by a search, with no sort.
"""

import secrets
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine.sampling import MOST_LOGPROBS
from jax_moe_offload.engine.sequence import Logprobs, Request

# Stands for the token when the logits hold NaN or infinity, which would otherwise sample as a plausible id.
NO_TOKEN = -1
RESULT_COLUMNS = 2 * (1 + MOST_LOGPROBS)

_BLOCK = 128
_SEARCH_BITS = 4  # found in each round
_LIMBS, _LIMB = 3, 2**11
_WHOLE = 2**30  # a probability of one


class RowSampling(NamedTuple):
    """One request's `Sampling`. With a leading axis, a batch's."""

    seed: Any  # uint32 [2]: the seed, and the prompt's place in its call's list
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any
    bias: Any  # float32 [vocabulary]
    in_prompt: Any  # bool [vocabulary]

    @staticmethod
    def of(request: Request, vocabulary: int) -> "RowSampling":
        sampling, bias, in_prompt = request.sampling, np.zeros(vocabulary, np.float32), np.zeros(vocabulary, bool)
        for token, value in (sampling.logit_bias or {}).items():
            bias[token] = value
        in_prompt[request.prompt] = True
        return RowSampling(
            seed=np.array([secrets.randbits(32) if sampling.seed is None else sampling.seed, request.index], np.uint32),
            temperature=np.float32(sampling.temperature and np.clip(sampling.temperature, 1e-30, 1e30)),
            top_k=np.int32(min(sampling.top_k or vocabulary, vocabulary)),
            top_p=np.float32(1 if sampling.top_p is None else sampling.top_p),
            min_p=np.float32(sampling.min_p or 0),
            presence_penalty=np.float32(sampling.presence_penalty),
            frequency_penalty=np.float32(sampling.frequency_penalty),
            repetition_penalty=np.float32(sampling.repetition_penalty),
            bias=bias,
            in_prompt=in_prompt,
        )


def argmax(logits: jax.Array) -> jax.Array:
    return _if_finite(logits, jnp.argmax(logits))


def mask(logits: jax.Array, bits: jax.Array) -> jax.Array:
    """Puts a token without its bit out of reach. Finite logits stay finite, and the others stay as they are."""
    allowed = jnp.unpackbits(bits, count=len(logits), bitorder="little").astype(bool)
    return jnp.where(allowed | ~jnp.isfinite(logits), logits, jnp.finfo(logits.dtype).min)


def sample(logits: jax.Array, settings: RowSampling, counts: jax.Array, position: jax.Array) -> jax.Array:
    """One row's token. `counts` `[vocabulary]` says how often its answer has had each."""
    scores = logits + settings.bias
    penalized = jnp.where(scores > 0, scores / settings.repetition_penalty, scores * settings.repetition_penalty)
    scores = jnp.where(settings.in_prompt | (counts > 0), penalized, scores)
    scores -= jnp.where(counts > 0, counts * settings.frequency_penalty + settings.presence_penalty, 0)

    greedy = settings.temperature == 0
    scaled = (scores - scores.max()) / jnp.where(greedy, 1, settings.temperature)
    # The bits of a float that is not negative rise with its value.
    distance, weights = jax.lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32), jnp.exp(scaled)
    kept = distance <= _cut_off(distance, jnp.ones_like(counts), settings.top_k)
    weights = jnp.where(kept, weights, 0)
    masses = jnp.round(weights * (_WHOLE / _exact_sum(weights))).astype(jnp.int32)
    wanted = jnp.clip(jnp.ceil(settings.top_p * masses.sum(dtype=jnp.int32)).astype(jnp.int32), 1, None)
    kept &= (settings.top_p >= 1) | (distance <= _cut_off(distance, masses, wanted))
    kept &= weights >= settings.min_p

    key = jax.random.fold_in(jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), position)
    noise = jnp.where(greedy, 0, jax.random.gumbel(key, scaled.shape, jnp.float32))
    return _if_finite(logits, jnp.argmax(jnp.where(kept, scaled + noise, -jnp.inf)))


def log_probabilities(logits: jax.Array) -> jax.Array:
    """Of one row. They are all NaN if the logits are not finite."""
    below_peak = logits - logits.max()
    return jnp.where(jnp.isfinite(logits).all(), below_peak - jnp.log(_exact_sum(jnp.exp(below_peak))), jnp.nan)


def report(logits: jax.Array, token: jax.Array) -> jax.Array:
    """One row of a step's result: the token and the likeliest ids, and then the bits of their log-probabilities."""
    logprobs = log_probabilities(logits)
    ids = jnp.concatenate([token[None], _likeliest(logprobs)])
    values = logprobs.at[ids].get(mode="fill", fill_value=-np.inf)
    return jnp.concatenate([ids, jax.lax.bitcast_convert_type(values, jnp.int32)])


def own_logprobs(rows: np.ndarray) -> np.ndarray:
    """Of the tokens that these reports are on."""
    return rows[:, RESULT_COLUMNS // 2].copy().view(np.float32)


def read_report(row: np.ndarray, wanted: int) -> Logprobs:
    ids, values = np.split(row, 2)
    own, *top = zip(ids[: 1 + wanted].tolist(), values.view(np.float32).tolist(), strict=False)
    return Logprobs(*own, {token: value for token, value in top if value > -np.inf})


def _likeliest(logprobs: jax.Array) -> jax.Array:
    """They all lie in the blocks with the highest peaks, so only those are sorted."""
    blocks = max(-(-len(logprobs) // _BLOCK), MOST_LOGPROBS)
    padded = jnp.pad(logprobs, (0, blocks * _BLOCK - len(logprobs)), constant_values=-np.inf).reshape(blocks, _BLOCK)
    best = jax.lax.top_k(padded.max(axis=1), MOST_LOGPROBS)[1]
    within = jax.lax.top_k(padded[best].reshape(-1), MOST_LOGPROBS)[1]
    return best[within // _BLOCK] * _BLOCK + within % _BLOCK


def _cut_off(distance: jax.Array, masses: jax.Array, wanted: jax.Array) -> jax.Array:
    """The least distance within which the masses add up to `wanted`. It is found digit by digit."""
    digits = jnp.arange(1, 2**_SEARCH_BITS, dtype=jnp.uint32)

    def next_digit(found: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        nearer = distance[None] < (found + (digits << shift))[:, None]
        too_little = jnp.where(nearer, masses[None], 0).sum(axis=1, dtype=jnp.int32) < wanted
        return found + (too_little.sum(dtype=jnp.uint32) << shift), None

    return jax.lax.scan(next_digit, jnp.uint32(0), jnp.arange(0, 32, _SEARCH_BITS, dtype=jnp.uint32)[::-1])[0]


def _exact_sum(values: jax.Array) -> jax.Array:
    """Of numbers from 0 to 1, cut to 33 bits. A vocabulary may have up to 2**21 - 1 tokens."""
    total = jnp.float32(0)
    for limb in range(1, _LIMBS + 1):
        whole = jnp.floor(values * _LIMB)
        values = values * _LIMB - whole
        total += whole.astype(jnp.uint32).sum(dtype=jnp.uint32).astype(jnp.float32) * float(_LIMB) ** -limb
    return total


def _if_finite(logits: jax.Array, token: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(logits).all(), token, NO_TOKEN).astype(jnp.int32)
