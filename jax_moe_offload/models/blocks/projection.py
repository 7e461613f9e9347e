"""Dense matrices."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_moe_offload.layers.linear import linear
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.pool import ExpertPool


@dataclasses.dataclass(frozen=True)
class Projection:
    """The checkpoint's linear layers that read one input, fused into one matrix so that they cost one kernel."""

    inputs: int
    outputs: Mapping[str, int]  # by the name of each layer, in the order of the result's columns
    bias: bool = False

    def weights(self) -> Tree:
        weights = {"matrix": Weight(tuple((f"{name}.weight", (n, self.inputs)) for name, n in self.outputs.items()))}
        if self.bias:
            weights["bias"] = Weight(tuple((f"{name}.bias", (n,)) for name, n in self.outputs.items()))
        return weights

    def __call__(self, weights: Tree, x: jax.Array, pool: ExpertPool) -> jax.Array:
        """Returns float32, since whatever follows (RoPE, a softmax, the residual) computes in it."""
        y = linear(x, weights["matrix"], pool, dtype=jnp.float32)
        return y + weights["bias"].astype(jnp.float32).reshape(1, 1, -1) if self.bias else y
