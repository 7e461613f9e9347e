"""Chooses tokens on the device. Every setting is an array, so none recompiles.

Sums over the vocabulary are made in integers. Those are exact in any order, so a row's token does not depend on the
batch, and the cut-offs of top-k and top-p are found by a search, with no sort. That suits a GPU. A CPU reads
the same cut-offs from a shortlist of the likeliest tokens, and searches only if they lie beyond it.
"""

import functools
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine.sampling import MOST_LOGPROBS
from jax_moe_offload.engine.sequence import Logprobs, Request

# Stands for the token when the logits hold NaN or infinity, which would otherwise sample as a plausible id.
NO_TOKEN = -1
RESULT_COLUMNS = 2 * (1 + MOST_LOGPROBS)

_BLOCK = 128  # tokens; see `_likeliest`
# Bits that each round of `_search` finds. A GPU pays for each round, and a CPU for each comparison.
_SEARCH_BITS, _CPU_SEARCH_BITS = 4, 1
_SHORTLIST = 256
_LIMBS, _LIMB = 3, 2**11  # `_exact_sum` cuts a number into so many integer digits, of this base.
_WHOLE = 2**30  # a probability of one
_FARTHEST = np.uint32(2**32 - 1)
# A token this far below the likeliest adds nothing to an exact sum, and the noise, from -4.5 to 16, cannot make it win.
_NEGLIGIBLE = -24.0

# Takes each token's mass, the sum that is wanted, and whether the limit is on. Returns the greatest distance to keep.
_CutOff = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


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
    """Gives the lowest finite logit to each token whose bit is clear. NaN and infinity stay, so they are reported."""
    allowed = jnp.unpackbits(bits, count=len(logits), bitorder="little").astype(bool)
    return jnp.where(allowed | ~jnp.isfinite(logits), logits, jnp.finfo(logits.dtype).min)


def sample_rows(logits: jax.Array, settings: RowSampling, counts: jax.Array, positions: jax.Array) -> jax.Array:
    """`sample`, for each row of a batch. A CPU takes them in turn, so that each does only the work that it needs."""

    def in_turn(*rows: Any) -> jax.Array:
        return jax.lax.map(lambda row: _sample_by_shortlist(*row), rows)

    return jax.lax.platform_dependent(logits, settings, counts, positions, cpu=in_turn, default=jax.vmap(sample))


def sample(logits: jax.Array, settings: RowSampling, counts: jax.Array, position: jax.Array) -> jax.Array:
    """One row's token. `counts` `[vocabulary]` says how often its answer has had each."""
    scaled = _scaled(_scores(logits, settings, counts), settings)
    kept = _kept(scaled, settings, lambda masses, wanted, _: _search(_distance(scaled), masses, wanted, _SEARCH_BITS))
    return _if_finite(logits, _draw(scaled, kept, settings, position))


def draft(logits: jax.Array, settings: RowSampling, position: jax.Array) -> jax.Array:
    """A draft layer's guess at `sample`. With the same noise, the two agree far more often than its likeliest would."""
    noise = jax.random.gumbel(_key(settings, position), logits.shape, jnp.float32)
    return jnp.argmax(logits + settings.bias + settings.temperature * noise).astype(jnp.int32)


def _sample_by_shortlist(logits: jax.Array, settings: RowSampling, counts: jax.Array, position: jax.Array) -> jax.Array:
    """The same token as `sample`."""
    is_plain = (settings.repetition_penalty == 1) & (settings.frequency_penalty == 0) & (settings.presence_penalty == 0)
    scores = jax.lax.cond(is_plain, lambda: logits + settings.bias, lambda: _scores(logits, settings, counts))
    # Take no slice of these: XLA would merge it into the top-k, and then sort the whole vocabulary.
    best, ids = jax.lax.top_k(scores, min(_SHORTLIST, len(scores)))
    nearest = _scaled(best, settings)
    distances = _distance(nearest)

    def listed_cut_off(masses: jax.Array, wanted: jax.Array) -> jax.Array:
        """The cut-off by the shortlist's masses, or `_FARTHEST` if they add up to too little."""
        return jnp.where(jnp.cumsum(masses) >= wanted, distances, _FARTHEST).min()

    def from_shortlist() -> jax.Array:
        kept = _kept(nearest, settings, lambda masses, wanted, _: listed_cut_off(masses, wanted))
        return _draw(nearest, kept, settings, position, ids)

    def from_vocabulary() -> jax.Array:
        scaled = _scaled(scores, settings)

        def cut_off(masses: jax.Array, wanted: jax.Array, applies: jax.Array) -> jax.Array:
            listed = listed_cut_off(masses[ids], wanted)
            search = functools.partial(_search, _distance(scaled), masses, wanted, _CPU_SEARCH_BITS)
            return jax.lax.cond(applies & (listed == _FARTHEST), search, lambda: listed)

        kept = _kept(scaled, settings, cut_off)
        return jax.lax.cond(
            kept[ids].all(),
            lambda: _draw(scaled, kept, settings, position),
            lambda: _draw(nearest, kept[ids], settings, position, ids),
        )

    top_k_is_listed = distances[jnp.minimum(settings.top_k, len(ids)) - 1] < distances.max()  # with all that tie
    suffices = top_k_is_listed | (nearest.min() < _NEGLIGIBLE) | (settings.temperature == 0)
    return _if_finite(logits, jax.lax.cond(suffices, from_shortlist, from_vocabulary))


def _scores(logits: jax.Array, settings: RowSampling, counts: jax.Array) -> jax.Array:
    """The logits with the bias and the penalties."""
    scores = logits + settings.bias
    penalized = jnp.where(scores > 0, scores / settings.repetition_penalty, scores * settings.repetition_penalty)
    scores = jnp.where(settings.in_prompt | (counts > 0), penalized, scores)
    return scores - jnp.where(counts > 0, counts * settings.frequency_penalty + settings.presence_penalty, 0)


def _scaled(scores: jax.Array, settings: RowSampling) -> jax.Array:
    """The scores divided by the temperature, with the likeliest token at 0."""
    return (scores - scores.max()) / jnp.where(settings.temperature == 0, 1, settings.temperature)


def _distance(scaled: jax.Array) -> jax.Array:
    """Each token's distance below the likeliest, as an integer: a positive float's bits rise with its value."""
    return jax.lax.bitcast_convert_type(jnp.abs(scaled), jnp.uint32)


def _kept(scaled: jax.Array, settings: RowSampling, cut_off: _CutOff) -> jax.Array:
    """Which tokens pass top-k, top-p and min-p."""
    distance = _distance(scaled)
    kept = distance <= cut_off(jnp.ones(len(scaled), jnp.int32), settings.top_k, settings.top_k < len(scaled))
    weights = jnp.where(kept, jnp.exp(scaled), 0)
    masses = jnp.round(weights * (_WHOLE / _exact_sum(weights))).astype(jnp.int32)
    wanted = jnp.clip(jnp.ceil(settings.top_p * masses.sum(dtype=jnp.int32)).astype(jnp.int32), 1, None)
    kept &= (settings.top_p >= 1) | (distance <= cut_off(masses, wanted, settings.top_p < 1))
    return kept & (weights >= settings.min_p)


def _draw(
    scaled: jax.Array, kept: jax.Array, settings: RowSampling, position: jax.Array, ids: jax.Array | None = None
) -> jax.Array:
    """The kept token that is highest with Gumbel noise. The arrays are of `ids`, or else of the whole vocabulary."""
    key = _key(settings, position)
    noise = jax.random.gumbel(key, scaled.shape, jnp.float32) if ids is None else _gumbel(key, ids)
    scores = jnp.where(kept, scaled + jnp.where(settings.temperature == 0, 0, noise), -jnp.inf)
    if ids is None:
        return jnp.argmax(scores).astype(jnp.int32)
    return jnp.where(scores == scores.max(), ids, ids.max()).min()


def _key(settings: RowSampling, position: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.wrap_key_data(settings.seed, impl="threefry2x32"), position)


def _gumbel(key: jax.Array, ids: jax.Array) -> jax.Array:
    """These elements of `jax.random.gumbel(key, [vocabulary])`, without the others."""
    words = jax.vmap(lambda token: jax.random.key_data(jax.random.fold_in(key, token)))(ids)
    uniform = ((words[:, 0] ^ words[:, 1]) >> 9).astype(jnp.float32) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))


def log_probabilities(logits: jax.Array) -> jax.Array:
    """The log-softmax of one row. It is all NaN if the logits are not finite."""
    below_peak = logits - logits.max()
    return jnp.where(jnp.isfinite(logits).all(), below_peak - jnp.log(_exact_sum(jnp.exp(below_peak))), jnp.nan)


def report(logits: jax.Array, token: jax.Array) -> jax.Array:
    """One row of a step's result: the token and the likeliest ids, and then the bits of their log-probabilities."""
    logprobs = log_probabilities(logits)
    ids = jnp.concatenate([token[None], _likeliest(logprobs)])
    values = logprobs.at[ids].get(mode="fill", fill_value=-np.inf)
    return jnp.concatenate([ids, jax.lax.bitcast_convert_type(values, jnp.int32)])


def own_logprobs(rows: np.ndarray) -> np.ndarray:
    """From rows of `report`, the log-probability of each row's own token."""
    return rows[:, RESULT_COLUMNS // 2].copy().view(np.float32)


def read_report(row: np.ndarray, wanted: int) -> Logprobs:
    ids, values = np.split(row, 2)
    own, *top = zip(ids[: 1 + wanted].tolist(), values.view(np.float32).tolist(), strict=False)
    return Logprobs(*own, {token: value for token, value in top if value > -np.inf})


def _likeliest(logprobs: jax.Array) -> jax.Array:
    """The ids of the likeliest tokens. They all lie in the blocks with the highest peaks, so only those are sorted."""
    blocks = max(-(-len(logprobs) // _BLOCK), MOST_LOGPROBS)
    padded = jnp.pad(logprobs, (0, blocks * _BLOCK - len(logprobs)), constant_values=-np.inf).reshape(blocks, _BLOCK)
    best = jax.lax.top_k(padded.max(axis=1), MOST_LOGPROBS)[1]
    within = jax.lax.top_k(padded[best].reshape(-1), MOST_LOGPROBS)[1]
    return best[within // _BLOCK] * _BLOCK + within % _BLOCK


def _search(distance: jax.Array, masses: jax.Array, wanted: jax.Array, bits: int) -> jax.Array:
    """The least distance within which the masses add up to `wanted`. It is found digit by digit."""
    digits = jnp.arange(1, 2**bits, dtype=jnp.uint32)

    def next_digit(found: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        nearer = distance[None] < (found + (digits << shift))[:, None]
        too_little = jnp.where(nearer, masses[None], 0).sum(axis=1, dtype=jnp.int32) < wanted
        return found + (too_little.sum(dtype=jnp.uint32) << shift), None

    return jax.lax.scan(next_digit, jnp.uint32(0), jnp.arange(0, 32, bits, dtype=jnp.uint32)[::-1])[0]


def _exact_sum(values: jax.Array) -> jax.Array:
    """A sum that does not depend on its order, of up to 2**21 - 1 numbers from 0 to 1, each cut to 33 bits."""
    total = jnp.float32(0)
    for limb in range(1, _LIMBS + 1):
        whole = jnp.floor(values * _LIMB)
        values = values * _LIMB - whole
        total += whole.astype(jnp.uint32).sum(dtype=jnp.uint32).astype(jnp.float32) * float(_LIMB) ** -limb
    return total


def _if_finite(logits: jax.Array, token: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(logits).all(), token, NO_TOKEN).astype(jnp.int32)
