"""Root-mean-square normalisation, fused with the residual addition before it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import like, on_fixed_rows

_GPU_COLUMNS = 8192


class Norm(NamedTuple):
    """It multiplies a normalised row by `gain * (scale + offset)`."""

    scale: jax.Array
    epsilon: float
    offset: float = 0.0
    gain: float = 1.0

    def __call__(self, x: jax.Array) -> jax.Array:
        """In plain JAX, to float32."""
        normalize = functools.partial(reference, scale=self.scale, epsilon=self.epsilon, offset=self.offset)
        normed = on_fixed_rows(normalize, x.astype(jnp.float32).reshape(-1, len(self.scale))).reshape(x.shape)
        return normed if self.gain == 1 else normed * self.gain

    def numbers(self) -> np.ndarray:
        """For a kernel: the attribute that has the same name as the weight `scale`."""
        return np.array([self.epsilon, self.offset, self.gain], np.float32)


class Normed(NamedTuple):
    """A term of a block's output that is still to be normalised."""

    term: jax.Array
    norm: Norm


Term = jax.Array | Normed


@dataclasses.dataclass(frozen=True)
class Residual:
    """The residual stream, `(x + factor * norm(sum(terms))) * scalar`. The next block's first kernel computes it.

    With `gates` `[..., streams]`, x is several streams side by side, and each takes the sum times its own gate. With
    `mixing` `[..., from, to]` too, each is first replaced by a weighted sum of them all.
    """

    x: jax.Array  # float32, whatever the model's dtype
    terms: tuple[Term, ...] = ()  # one in float32 and one in the model's dtype, at most
    factor: float = 1.0
    norm: Norm | None = None
    scalar: jax.Array | None = None  # float32 [1]
    gates: jax.Array | None = None
    mixing: jax.Array | None = None

    def total(self) -> jax.Array:
        """In plain JAX."""
        if not self.terms:
            return self.x
        first, *others = (t.norm(t.term) if isinstance(t, Normed) else t.astype(jnp.float32) for t in self.terms)
        output = sum(others, first) if self.norm is None else self.norm(sum(others, first))
        if self.gates is not None:
            output = (self.gates[..., None] * output[..., None, :]).reshape(self.x.shape)
        total = self._mixed() + output * self.factor
        return total if self.scalar is None else total * self.scalar[0]

    def as_streams(self, dtype: np.dtype) -> dict[str, Any]:
        """The inputs of a kernel that takes several streams."""
        own = self if self.gates is not None else Residual(self.total())
        (wide, _), (narrow, _) = _by_dtype(own.terms, dtype)
        return {"x": own.x, "wide": wide, "narrow": narrow, "term_gates": own.gates}

    def _mixed(self) -> jax.Array:
        if self.mixing is None:
            return self.x
        streams = jnp.split(self.x, self.mixing.shape[-1], axis=-1)
        first, *others = (self.mixing[..., at, :, None] * own[..., None, :] for at, own in enumerate(streams))
        return sum(others, first).reshape(self.x.shape)


def reference(x: jax.Array, scale: jax.Array, epsilon: float, offset: float = 0.0) -> jax.Array:
    x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * jnp.broadcast_to(scale.astype(jnp.float32) + offset, x.shape)


def in_groups(x: jax.Array, scale: jax.Array, groups: int, epsilon: float, offset: float = 0.0) -> jax.Array:
    """Normalises equal runs of the columns of x `[rows, columns]` apart."""
    return reference(x.reshape(len(x), groups, -1), scale.reshape(groups, -1), epsilon, offset).reshape(x.shape)


def supports(runtime: Runtime, stream: Residual) -> bool:
    columns = stream.x.shape[-1]
    is_plain = type(stream) is Residual and stream.gates is None
    return is_plain and (columns <= _GPU_COLUMNS and columns % 4 == 0 if runtime.gpu else runtime.cpu)


def add_norm(stream: Residual, norm: Norm, dtype: DTypeLike, runtime: Runtime) -> tuple[jax.Array, jax.Array]:
    """Returns the stream's total, and the norm of that in `dtype`."""
    if not supports(runtime, stream):
        total = stream.total()
        return total, norm(total).astype(dtype)
    return _in_kernel(stream, norm, like(stream.x, dtype), norm.scale.dtype, runtime)


def add(stream: Residual, model_dtype: np.dtype, runtime: Runtime) -> jax.Array:
    """The stream's total alone."""
    if not (stream.terms and supports(runtime, stream)):
        return stream.total()
    return _in_kernel(stream, None, None, model_dtype, runtime)[0]


def narrowed(x: jax.Array, dtype: np.dtype, runtime: Runtime) -> jax.Array:
    """From float32 to the model's dtype. XLA's own conversion would end a chain."""
    if not (runtime.gpu and supports(runtime, Residual(x))) or x.dtype == dtype:
        return x.astype(dtype)
    return _in_kernel(Residual(x), None, like(x, dtype), dtype, runtime)[1]


def _in_kernel(stream: Residual, norm: Norm | None, normed: Any, dtype: np.dtype, runtime: Runtime) -> tuple[Any, Any]:
    (wide, of_wide), (narrow, of_narrow) = _by_dtype(stream.terms, dtype)
    norms = {"of_wide": of_wide, "of_narrow": of_narrow, "of_terms": stream.norm, "of_total": norm}
    numbers: dict[str, Any] = {name: own.numbers() for name, own in norms.items() if own}
    found = runtime.call(
        "add_norm",
        inputs={"x": stream.x, "wide": wide, "narrow": narrow},
        weights={"scalar": stream.scalar, **{name: own and own.scale for name, own in norms.items()}},
        results={"total": like(stream.x) if stream.terms else None, "normed": normed},
        dtype=core.DType[dtype.name].value,
        factor=float(stream.factor),
        **numbers,
    )
    return found["total"] if stream.terms else stream.x, found["normed"]


def _by_dtype(terms: tuple[Term, ...], dtype: np.dtype) -> list[tuple[jax.Array | None, Norm | None]]:
    """The wide term, which is float32, and the narrow one, which has the model's dtype. Each comes with its norm."""
    left: list[Any] = [term if isinstance(term, Normed) else (term, None) for term in terms]
    names, found = [term.dtype.name for term, _ in left], []
    for wanted in (np.dtype(np.float32), dtype):
        place = next((index for index, (term, _) in enumerate(left) if term.dtype == wanted), None)
        found.append((None, None) if place is None else left.pop(place))
    if left:
        raise TypeError(f"a block returned terms in {names}; give float32, {dtype} or both")
    return found
