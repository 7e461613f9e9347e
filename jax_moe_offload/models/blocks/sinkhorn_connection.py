"""DeepSeek's manifold-constrained hyper-connection (mHC), in which the residual streams mix with each other."""

import dataclasses

import jax

from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.hyper_connection import Opened
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.sinkhorn import GateWeights, Mixing, mix_streams


@dataclasses.dataclass(frozen=True)
class SinkhornConnection:
    """A `Connection`. One with no rounds of Sinkhorn's iteration only reads, and is a decoder's final norm."""

    prefix: str | None = dataclasses.field(compare=False)  # of its tensors' names. With none, it reads a plain mean.
    mixing: Mixing
    norm: RmsNorm

    def weights(self) -> Tree:
        mixing, logits = self.mixing, sum(self.mixing.widths)
        shapes = {"fn": (logits, mixing.streams * mixing.hidden), "base": (logits,), "scale": (len(mixing.widths),)}
        gates = (Weight.named(f"{self.prefix}{name}", *shape, float32=True) for name, shape in shapes.items())
        return {"gates": GateWeights._make(gates) if self.prefix else None, "norm": self.norm.weights()}

    def __call__(self, weights: Tree, x: Residual, runtime: Runtime) -> jax.Array:
        return self.open(weights, x, runtime)[0]

    def open(self, weights: Tree, x: Residual, runtime: Runtime) -> Opened:
        return mix_streams(self.mixing, weights["gates"], self.norm.with_scale(weights["norm"]), x, runtime)
