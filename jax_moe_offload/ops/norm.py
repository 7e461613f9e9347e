"""Root-mean-square normalisation, fused with the residual addition before it."""

import dataclasses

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


def supports(runtime: Runtime, columns: int) -> bool:
    return not runtime.gpu or columns <= _GPU_COLUMNS


def rms_norm(
    x: jax.Array | Residual, scale: jax.Array, epsilon: float, offset: float, dtype: DTypeLike, runtime: Runtime
) -> jax.Array:
    """Normalises float32 rows and multiplies them by `scale + offset`. A `Residual` is left holding its total."""
    stream = x if isinstance(x, Residual) else Residual(x)
    if not supports(runtime, len(scale)):
        stream.x, stream.terms = stream.total(), ()
        normed = on_fixed_rows(lambda rows: reference(rows, scale, epsilon, offset), stream.x.reshape(-1, len(scale)))
        return normed.reshape(stream.x.shape).astype(dtype)
    wide, narrow = _by_dtype(stream.terms, scale.dtype)
    results = like(stream.x if stream.terms else absent()), like(stream.x, dtype)
    total, normed = runtime.call(
        "jmo_add_norm",
        results,
        (stream.x, wide, narrow),
        [scale],
        factor=float(stream.factor),
        epsilon=float(epsilon),
        offset=float(offset),
    )
    if stream.terms:
        stream.x, stream.terms = total, ()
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
