"""Turns a module that has replaced a projection into one matrix, by applying the module to the identity."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_moe_offload.ops.linear import Affine

_PROBES, _TOLERANCE = 8, 0.02  # The tolerance allows for rounding to 16 bits.
_PROBE_SIZES = 0.01, -1.0, 100.0  # of both signs, or a ReLU would have one slope


def merged(described: Affine, module: Any, dtype: np.dtype) -> Affine:
    """Raises unless the module is linear, but for a bias."""
    inputs, subject = described.matrix.shape[1], f"the {type(module).__name__} in place of {described.matrix.name}"
    dropouts = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Dropout))
    if any(dropout.rate and not dropout.deterministic for dropout in dropouts):
        raise ValueError(f"{subject} has dropout, so it cannot be merged into a matrix; call eval() on the model first")
    matrix, bias, error = _measure(module, inputs)
    # A weak adapter's error hides in the tolerance. But a linear module's slope has the same bits at every input.
    first, *others = (np.asarray(_slope(module, inputs, size)) for size in _PROBE_SIZES)
    if not (error <= _TOLERANCE and all(np.array_equal(first, other) for other in others)):
        raise ValueError(f"{subject} is not linear or not finite, so it cannot be merged into a matrix")
    padding, has_bias = (0, described.matrix.padding), described.bias is not None or bias.any()
    return Affine(
        jnp.pad(matrix, (padding, (0, 0))).astype(dtype), jnp.pad(bias, padding).astype(dtype) if has_bias else None
    )


@functools.partial(jax.jit, static_argnums=1)
def _measure(module: Any, inputs: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The matrix, the bias, and their relative error on other inputs."""
    probes = jax.random.normal(jax.random.key(0), (_PROBES, inputs))
    with jax.default_matmul_precision("highest"):
        answers = module(jnp.concatenate([jnp.zeros((1, inputs)), probes, jnp.eye(inputs)])).astype(jnp.float32)
        found, columns = jnp.split(answers[1:] - answers[:1], [_PROBES])
        return columns.T, answers[0], jnp.linalg.norm(probes @ columns - found) / (jnp.linalg.norm(found) + 1e-30)


@functools.partial(jax.jit, static_argnums=1)
def _slope(module: Any, inputs: int, size: float) -> jax.Array:
    """Along fixed directions, at random inputs of this size."""
    probes, directions = jax.random.normal(jax.random.key(0), (2, _PROBES, inputs))
    return jax.jvp(lambda x: nnx.clone(module)(x), (probes * size,), (directions,))[1]
