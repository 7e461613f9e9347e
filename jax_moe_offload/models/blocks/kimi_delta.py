"""Kimi delta attention: a delta net in which each column of the keys has a decay of its own."""

import dataclasses

import jax

from jax_moe_offload.models.blocks.delta_net import DeltaNet
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.delta_heads import DeltaWeights


@dataclasses.dataclass(frozen=True)
class KimiDelta(DeltaNet):
    """The output's gates and the time steps each come through a bottleneck as wide as one head."""

    def weights(self) -> Tree:
        bottlenecks = [{"down": down.weights(), "up": up.weights()} for down, up in self._bottlenecks]
        return super().weights() | {"bottlenecks": bottlenecks}

    def _project(self, weights: Tree, x: jax.Array, current: Pass) -> tuple[jax.Array, ...]:
        """The large product runs between a bottleneck's two, so that on a GPU the second finds its input ready."""
        runtime, bottlenecks = current.runtime, list(zip(self._bottlenecks, weights["bottlenecks"], strict=True))
        inner = [down(own["down"], x, runtime) for (down, _), own in bottlenecks]
        (joined,) = super()._project(weights, x, current)
        return joined, *(up(own["up"], y, runtime) for ((_, up), own), y in zip(bottlenecks, inner, strict=True))

    @property
    def _head_weights(self) -> DeltaWeights:
        heads, forget = self.heads, f"{self.name}.forget_gate"
        convolutions = tuple((f"{self.name}.{part}_conv1d.weight", (self._width, 1, heads.taps)) for part in "qkv")
        return DeltaWeights._make(
            [
                Weight(convolutions),
                Weight.named(f"{self.name}.o_norm.weight", heads.value_size),
                Weight.named(f"{forget}.A_log", heads.value_heads, float32=True),
                Weight.named(f"{forget}.dt_bias", self._width, float32=True),
            ]
        )

    @property
    def _width(self) -> int:
        return self.heads.value_heads * self.heads.value_size

    @property
    def _bottlenecks(self) -> list[tuple[Projection, Projection]]:
        rank, names = self.heads.key_size, (f"{self.name}.g", f"{self.name}.forget_gate.f")
        return [
            (Projection(self.hidden, {f"{name}_a_proj": rank}), Projection(rank, {f"{name}_b_proj": self._width}))
            for name in names
        ]

    @property
    def _in(self) -> Projection:
        outputs = {f"{self.name}.{part}_proj": self._width for part in "qkv"}
        return Projection(self.hidden, outputs | {f"{self.name}.b_proj": self.heads.value_heads})

    @property
    def _out(self) -> Projection:
        return Projection(self._width, {f"{self.name}.o_proj": self.hidden})
