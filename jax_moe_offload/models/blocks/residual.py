"""The residual stream. An addition waits for the next norm, so that in decode one kernel does both."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload import native
from jax_moe_offload.layers.addressed import call_kernel
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.weights import Weight
from jax_moe_offload.pool import ExpertPool

KERNEL_HIDDEN = 8192  # the most that the CUDA kernel takes


@dataclasses.dataclass(frozen=True)
class Residual:
    """Stands for `x + factor * sum(terms)`, all `[batch, tokens, hidden]`."""

    x: jax.Array  # float32, whatever the model's dtype
    terms: tuple[jax.Array, ...] = ()  # one in float32 and one in the model's dtype, at most
    factor: float = 1.0

    @staticmethod
    def norm_weights(norm: RmsNorm) -> Weight:
        return dataclasses.replace(norm.weights(), for_kernel=norm.size <= KERNEL_HIDDEN)

    def total(self) -> jax.Array:
        return self.x + sum(term.astype(jnp.float32) for term in self.terms) * self.factor if self.terms else self.x

    def normalize(self, norm: RmsNorm, scale: jax.Array, pool: ExpertPool) -> tuple[jax.Array, jax.Array]:
        """Returns the total, and its norm."""
        if not native.is_gpu(pool.device) or self.x.shape[1] > 1 or norm.size > KERNEL_HIDDEN:
            return (total := self.total()), norm(scale, total)
        results = [jax.ShapeDtypeStruct(self.x.shape, dtype) for dtype in (jnp.float32, scale.dtype)]
        numbers = {"factor": self.factor, "epsilon": norm.epsilon, "offset": norm.offset}
        attributes: dict = {name: np.float32(number) for name, number in numbers.items()}
        total, normed = call_kernel("jmo_add_norm", results, pool, (self.x, *self.terms), [scale], **attributes)
        return total, normed
