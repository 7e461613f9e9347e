"""The connection of a model with several residual streams."""

import dataclasses

import jax

from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.hyper_connection import MixingWeights, Opened, Streams, hyper_connection
from jax_moe_offload.ops.norm import Norm, Residual


@dataclasses.dataclass(frozen=True)
class HyperConnection:
    """A `Connection`. One that does not inject stands in the place of a decoder's final norm."""

    name: str = dataclasses.field(compare=False)
    streams: Streams
    epsilon: float

    def weights(self) -> Tree:
        scale = Weight.named(f"{self.name}.hc_norm.weight", self._width)
        return {"norm": scale, "down": self._down.weights(), "up": self._up.weights()}

    def __call__(self, weights: Tree, x: Residual, runtime: Runtime) -> jax.Array:
        return self.open(weights, x, runtime)[0]

    def open(self, weights: Tree, x: Residual, runtime: Runtime) -> Opened:
        own = MixingWeights(Norm(weights["norm"], self.epsilon, 1), weights["down"], weights["up"])
        return hyper_connection(self.streams, own, x, runtime)

    @property
    def _width(self) -> int:
        return self.streams.count * self.streams.hidden

    @property
    def _down(self) -> Projection:
        inject = {f"{self.name}.block_inject_weight": self.streams.count} if self.streams.injects else {}
        outputs = {f"{self.name}.input_mix_weight_down": self.streams.rank, **inject}
        return Projection(self._width, outputs, sensitive=tuple(inject))

    @property
    def _up(self) -> Projection:
        return Projection(self.streams.rank, {f"{self.name}.input_mix_weight_up": self._width})
