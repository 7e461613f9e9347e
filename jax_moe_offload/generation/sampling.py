"""Chooses the next token on the device."""

import dataclasses
import functools
import secrets
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checks import check_count, check_number

# Stands for the token when the logits hold NaN or infinity, which would otherwise sample as a plausible id.
NO_TOKEN = -1

# From logits [batch, vocabulary], lengths, and tokens [batch] whose memory it takes over, to new tokens.
Sampler = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. A temperature of zero is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        if self.top_p is not None:
            check_number("top_p", self.top_p, 0, 1)
        if self.top_k is not None:
            check_count("top_k", self.top_k, 1)
        if self.seed is not None:
            check_count("seed", self.seed, 0, 2**32 - 1)

    def sampler(self, device: jax.Device) -> Sampler | None:
        """Returns None if greedy. A sampler is a small program apart, so new settings never recompile the model."""
        if self.temperature == 0:
            return None
        key = jax.random.key(secrets.randbits(32) if self.seed is None else int(self.seed))
        temperature = np.float32(np.clip(self.temperature, 1e-30, 1e30))
        top_p = None if self.top_p in (None, 1) else np.float32(self.top_p)
        return functools.partial(_sample, self.top_k, *jax.device_put((key, temperature, top_p), device))


def greedy(logits: jax.Array) -> jax.Array:
    return _if_finite(logits, jnp.argmax(logits, axis=-1))


@functools.partial(jax.jit, static_argnums=0, donate_argnames="_spent", keep_unused=True)
def _sample(
    top_k: int | None,
    key: jax.Array,
    temperature: jax.Array,
    top_p: jax.Array | None,
    logits: jax.Array,
    lengths: jax.Array,
    _spent: jax.Array,
) -> jax.Array:
    key = jax.random.fold_in(key, lengths.sum())  # A new key at each step, with nothing sent from the host.
    scores = (logits - logits.max(axis=-1, keepdims=True)) / temperature
    if top_k is None and top_p is None:
        return _if_finite(logits, jax.random.categorical(key, scores))
    vocabulary = logits.shape[-1]
    scores, tokens = jax.lax.top_k(scores, min(top_k or vocabulary, vocabulary))
    if top_p is not None:
        shares = jax.nn.softmax(scores)
        scores = jnp.where(jnp.cumsum(shares, axis=-1) - shares <= top_p, scores, -jnp.inf)
    ranks = jax.random.categorical(key, scores)
    return _if_finite(logits, jnp.take_along_axis(tokens, ranks[:, None], axis=-1)[:, 0])


def _if_finite(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(logits).all(axis=-1), tokens, NO_TOKEN).astype(jnp.int32)
