"""Root-mean-square normalisation, fused with the residual addition before it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import absent, like, on_fixed_rows

_GPU_COLUMNS = 8192


@dataclasses.dataclass
class Residual:
    """The residual stream, `x + factor * sum(terms)`. An addition waits for the next norm, whose kernel makes it."""

    x: jax.Array  # float32, whatever the model's dtype
    terms: tuple[jax.Array, ...] = ()  # one in float32 and one in the model's dtype, at most
    factor: float = 1.0

    def add(self, *terms: jax.Array, factor: float = 1.0) -> "Residual":
        return Residual(self.total(), terms, factor)

    def total(self) -> jax.Array:
        return self.x + sum(term.astype(jnp.float32) for term in self.terms) * self.factor if self.terms else self.x


def reference(x: jax.Array, scale: jax.Array, epsilon: float, offset: float = 0.0) -> jax.Array:
    x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * jnp.broadcast_to(scale.astype(jnp.float32) + offset, x.shape)


def in_groups(x: jax.Array, scale: jax.Array, groups: int, epsilon: float, offset: float = 0.0) -> jax.Array:
    """Normalises equal runs of the columns of x `[rows, columns]` apart."""
    return reference(x.reshape(len(x), groups, -1), scale.reshape(groups, -1), epsilon, offset).reshape(x.shape)


def supports(runtime: Runtime, columns: int) -> bool:
    return columns <= _GPU_COLUMNS and columns % 4 == 0 if runtime.gpu else runtime.cpu


def add_norm(
    stream: Residual, scale: jax.Array, epsilon: float, offset: float, dtype: DTypeLike, runtime: Runtime
) -> jax.Array:
    """The norm of `stream`, times `scale + offset`. Afterwards `stream` holds its total."""
    x, terms = stream.x, stream.terms
    if not supports(runtime, len(scale)):
        stream.x, stream.terms = stream.total(), ()
        normalize = functools.partial(reference, scale=scale, epsilon=epsilon, offset=offset)
        return on_fixed_rows(normalize, stream.x.reshape(-1, len(scale))).reshape(x.shape).astype(dtype)
    total, normed = runtime.call(
        "add_norm",
        (like(x if terms else absent()), like(x, dtype)),
        (x, *_by_dtype(terms, scale.dtype)),
        [scale],
        factor=float(stream.factor),
        epsilon=float(epsilon),
        offset=float(offset),
    )
    stream.x, stream.terms = total if terms else x, ()
    return normed


def _by_dtype(terms: tuple[jax.Array, ...], dtype: np.dtype) -> list[jax.Array | np.ndarray]:
    """The term in float32 and the one in the model's dtype."""
    found: list[jax.Array | np.ndarray] = [absent(), absent(dtype)]
    for term in terms:
        place = next((i for i, taken in enumerate(found) if taken.dtype == term.dtype and not taken.size), None)
        if place is None:
            raise TypeError(f"a block returned terms in {[t.dtype.name for t in terms]}; give float32, {dtype} or both")
        found[place] = term
    return found
