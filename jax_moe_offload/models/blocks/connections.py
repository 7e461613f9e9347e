"""How a block reads the residual stream, and how its output joins it."""

import dataclasses
from collections.abc import Callable

import jax

from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.norm import Residual, add


@dataclasses.dataclass(frozen=True)
class PreNorm:
    """A `Connection`: `x + factor * block(norm(x))`."""

    norm: RmsNorm
    factor: float = 1.0

    def weights(self) -> Tree:
        return self.norm.weights()

    def open(self, weights: Tree, x: Residual, runtime: Runtime) -> tuple[jax.Array, Callable[..., Residual]]:
        total, normed = self.norm.of_stream(weights, x, runtime)
        return normed, lambda *terms: Residual(total, terms, self.factor)


@dataclasses.dataclass(frozen=True)
class SandwichNorm:
    """A `Connection`: `(x + after(block(before(x)))) * scalar`. Without `before`, the block gets float32."""

    before: RmsNorm | None
    after: RmsNorm
    scalar: Weight | None = None

    def weights(self) -> Tree:
        return {"before": self.before and self.before.weights(), "after": self.after.weights(), "scalar": self.scalar}

    def open(self, weights: Tree, x: Residual, runtime: Runtime) -> tuple[jax.Array, Callable[..., Residual]]:
        if self.before is None:
            total = inputs = add(x, weights["after"].dtype, runtime)
        else:
            total, inputs = self.before.of_stream(weights["before"], x, runtime)
        after = self.after.with_scale(weights["after"])
        return inputs, lambda *terms: Residual(total, terms, norm=after, scalar=weights["scalar"])
