"""A decoder's tree of weights as Flax variables, and back. `Decoder.weights()` guides both ways."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_moe_offload.layers.moe import Frozen
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.linear import Affine, linear

_PROBES, _TOLERANCE = 8, 0.02  # for telling an adapter that is linear from one that is not, in 16 bits too


class Block(nnx.Module):
    """Holds the weights of one part of the model, by name."""

    def __init__(self, children: dict[str, Any]) -> None:
        for name, child in children.items():
            setattr(self, name, nnx.data(child))


class Linear(nnx.Module):
    """The checkpoint's linear layers that read one input, side by side. Any module of the same sizes may replace it.

    Attributes:
        matrix: `[out_features, in_features]`, with up to seven further rows of zeros. A packed one is frozen.
    """

    def __init__(self, described: Affine, weights: Affine) -> None:
        self.in_features = described.matrix.shape[1]
        self.out_features = described.matrix.shape[0] - described.matrix.padding
        self.matrix = to_variables(described.matrix, weights.matrix)
        self.bias = nnx.data(None if weights.bias is None else nnx.Param(weights.bias))

    def __call__(self, x: jax.Array) -> jax.Array:
        return linear(x, self.affine.matrix, Runtime.differentiable(), self.affine.bias)[..., : self.out_features]

    @property
    def affine(self) -> Affine:
        return Affine(self.matrix.get_value(), None if self.bias is None else self.bias[...])


def to_variables(described: Tree, weights: Tree) -> Any:
    if described is None:
        return None
    if isinstance(described, Weight):
        return (nnx.Param if isinstance(weights, jax.Array) and not described.frozen else Frozen)(weights)
    if isinstance(described, Affine):
        return Linear(described, weights)
    if (named := _named(described)) is not None:
        return Block({name: to_variables(part, _named(weights)[name]) for name, part in named.items()})
    return nnx.List(map(to_variables, described, weights))


def to_weights(described: Tree, node: Any, of_projection: Callable[[Affine, Any], Any]) -> Tree:
    """`of_projection` gets each projection's description, and the module that stands in its place."""
    convert = functools.partial(to_weights, of_projection=of_projection)
    if described is None:
        return None
    if isinstance(described, Weight):
        return node.get_value()
    if isinstance(described, Affine):
        return of_projection(described, node)
    if (named := _named(described)) is not None:
        return type(described)(**{name: convert(part, getattr(node, name)) for name, part in named.items()})
    return type(described)(convert(part, child) for part, child in zip(described, node, strict=True))


def applying(described: Affine, module: Any) -> Callable[[jax.Array, Runtime], jax.Array]:
    """In a float32 model, an adapter's own products are float32 too, where a GPU would take TF32."""

    def apply(x: jax.Array, _: Runtime) -> jax.Array:
        with jax.default_matmul_precision("highest") if x.dtype == jnp.float32 else contextlib.nullcontext():
            return module(x).astype(jnp.float32)

    return apply


def merged(described: Affine, module: Any, dtype: Any) -> Affine:
    """One matrix that does what the module does. It is read off the module's answers, so any linear adapter will do."""
    if type(module) is Linear:
        return module.affine
    matrix, bias, error = _measure(module, described.matrix.shape[1])
    if not error <= _TOLERANCE:
        raise ValueError(
            f"the {type(module).__name__} in place of {described.matrix.parts[0][0]} is not linear or not finite, so"
            " it cannot be merged into a matrix; if it has dropout, call eval() on the model first"
        )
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


def _named(tree: Tree) -> Any:
    """Its children by name, unless it is a plain sequence."""
    return tree if isinstance(tree, dict) else tree._asdict() if hasattr(tree, "_asdict") else None
