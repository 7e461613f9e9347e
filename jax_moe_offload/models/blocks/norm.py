"""Root-mean-square normalisation."""

import dataclasses

import jax

from jax_moe_offload.models.weights import Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.norm import Norm, Residual, add_norm


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    name: str = dataclasses.field(compare=False)
    size: int
    epsilon: float
    offset: float = 0.0  # added to the stored scale
    gain: float = 1.0  # multiplies the result

    def weights(self) -> Weight:
        return Weight.named(f"{self.name}.weight", self.size)

    def with_scale(self, scale: jax.Array) -> Norm:
        return Norm(scale, self.epsilon, self.offset, self.gain)

    def __call__(self, scale: jax.Array, x: jax.Array | Residual, runtime: Runtime) -> jax.Array:
        """From float32 to the model's dtype."""
        return self.of_stream(scale, x if isinstance(x, Residual) else Residual(x), runtime)[1]

    def of_stream(self, scale: jax.Array, stream: Residual, runtime: Runtime) -> tuple[jax.Array, jax.Array]:
        """The stream's total, and its norm."""
        return add_norm(stream, self.with_scale(scale), scale.dtype, runtime)
