"""A short convolution along the tokens, in any kind of pass."""

import dataclasses

import jax

from jax_moe_offload.models.blocks.interface import CacheSize, Pass
from jax_moe_offload.models.weights import Weight
from jax_moe_offload.ops import short_convolution
from jax_moe_offload.ops.short_convolution import InputRing, ShortConvolution


@dataclasses.dataclass(frozen=True)
class Convolution:
    name: str = dataclasses.field(compare=False)
    sizes: ShortConvolution

    def weights(self) -> Weight:
        tensor = "static_weight" if self.sizes.heads else "conv1d.weight"
        return Weight.named(f"{self.name}.{tensor}", *self.sizes.kernel_shape, float32=True)

    def cache(self, size: CacheSize) -> InputRing:
        return InputRing.shape(size.rows, self.sizes.channels)

    def scratch_bytes(self, tokens: int) -> int:
        return 4 * tokens * (2 * self.sizes.taps + 2) * self.sizes.channels

    def __call__(
        self, kernel: jax.Array, x: jax.Array, ring: InputRing | None, current: Pass
    ) -> tuple[jax.Array, InputRing | None]:
        sizes, positions = self.sizes, current.positions
        if ring is None:
            return short_convolution.convolve_whole(sizes, kernel, x, positions), None
        if current.decode:
            return short_convolution.convolve_step(sizes, kernel, x, ring, current.rows, positions, current.runtime)
        return short_convolution.convolve_segments(sizes, kernel, x, ring, positions, current.mask, current.continues)
