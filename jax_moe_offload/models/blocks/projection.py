"""Dense matrices."""

import dataclasses
from collections.abc import Mapping

import jax

from jax_moe_offload.models.weights import MatrixWeight, Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.linear import Affine

_OUTPUT_MULTIPLE = 8  # A fused matrix is padded to it, since a GPU's fast products need aligned results.


@dataclasses.dataclass(frozen=True)
class Projection:
    """The checkpoint's linear layers that read one input, fused into one matrix so that they cost one kernel."""

    inputs: int
    outputs: Mapping[str, int]  # by the name of each layer, in the order of the result's columns
    bias: bool = False
    sensitive: tuple[str, ...] = ()  # layers that `quantize_dense` leaves alone

    @property
    def width(self) -> int:
        return sum(self.outputs.values())

    def weights(self) -> Tree:
        padding = -self.width % _OUTPUT_MULTIPLE if len(self.outputs) > 1 else 0
        matrices = tuple((f"{name}.weight", (n, self.inputs)) for name, n in self.outputs.items())
        sensitive = tuple(f"{name}.weight" for name in self.sensitive)
        biases = tuple((f"{name}.bias", (n,)) for name, n in self.outputs.items())
        matrix = MatrixWeight(matrices, padding, sensitive=sensitive)
        return Affine(matrix, Weight(biases, padding) if self.bias else None)

    def __call__(self, weights: Tree, x: jax.Array, runtime: Runtime) -> jax.Array:
        """Returns float32, in which RoPE, softmaxes and the residual are computed. `ops.linear` may round x."""
        return self.padded(weights, x, runtime)[..., : self.width]

    def padded(self, weights: Tree, x: jax.Array, runtime: Runtime) -> jax.Array:
        """The result with the columns of the matrix's padding, for a kernel that can skip them and so save a copy."""
        return weights(x, runtime)
