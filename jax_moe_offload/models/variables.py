"""A decoder's tree of weights as Flax variables, and back. `Decoder.weights()` guides both ways."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_moe_offload.layers.moe import Frozen
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.linear import Affine, linear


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


class Site(NamedTuple):
    """Where a projection stands in a module."""

    matrix: Weight
    block: Any
    attribute: str
    weights: Any

    @property
    def module(self) -> Any:
        return getattr(self.block, self.attribute)

    def put(self, module: Any) -> None:
        setattr(self.block, self.attribute, module)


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


def to_weights(
    described: Tree,
    node: Any,
    of_projection: Callable[[Affine, Any], Any],
    of_weight: Callable[[Weight, Any], Any] = lambda _, array: array,
) -> Tree:
    """`of_projection` gets each projection's description, and the module that stands in its place."""
    convert = functools.partial(to_weights, of_projection=of_projection, of_weight=of_weight)
    if described is None:
        return None
    if isinstance(described, Weight):
        return of_weight(described, node.get_value())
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


def projections(described: Tree, node: Any, weights: Tree = None) -> Iterator[Site]:
    """Each projection under `node`. `weights` is a tree like `described`, if it is given."""
    if described is None or isinstance(described, Weight):
        return
    named = _named(described)
    for key, part in enumerate(described) if named is None else sorted(named.items()):
        own = None if weights is None else (weights if named is None else _named(weights))[key]
        if isinstance(part, Affine):
            yield Site(part.matrix, node, str(key), own)
        elif part is not None:
            yield from projections(part, node[key] if named is None else getattr(node, str(key)), own)


def _named(tree: Tree) -> Any:
    """Its children by name, unless it is a plain sequence."""
    return tree if isinstance(tree, dict) else tree._asdict() if hasattr(tree, "_asdict") else None
