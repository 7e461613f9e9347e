"""A causal convolution of a few taps, added to its own input.

A sequence keeps its latest inputs in a ring, each at its position. So a rejected draft is simply written over.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import on_tokens
from jax_moe_offload.ops.drafts import MOST_DRAFTS
from jax_moe_offload.ops.fallback import report_fallback

_PLACES = 16  # a ring's length. It divides a page, so at a segment's start the ring is in order.
MOST_TAPS = _PLACES - MOST_DRAFTS
_GPU_TAPS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InputRing:
    inputs: Any  # float32 [rows, places, channels]

    @classmethod
    def shape(cls, rows: int, channels: int) -> Self:
        return cls(jax.ShapeDtypeStruct((rows, _PLACES, channels), np.float32))


@dataclasses.dataclass(frozen=True)
class ShortConvolution:
    """Its kernel is float32 `[channels, 1, taps]`, with the token's own tap last.

    With `heads`, the kernel is `[taps, channels]` with that tap first. Each token's channels are then followed by
    `[heads, taps]` further columns, which are added to the taps of each head's channels.
    """

    channels: int
    taps: int
    heads: int = 0

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (self.taps, self.channels) if self.heads else (self.channels, 1, self.taps)

    @property
    def gain(self) -> float:
        return ((2 if self.heads else 1) * self.taps + 1) ** -0.5

    def apply(self, kernel: jax.Array, x: jax.Array, earlier: list[jax.Array], positions: jax.Array) -> jax.Array:
        """To x `[batch, tokens, ...]`, given the channels of the tokens 1, 2 and more before each."""

        def convolve(rows: jax.Array, *earlier: jax.Array) -> jax.Array:
            taps = (kernel if self.heads else kernel[:, 0, ::-1].T)[None]
            total = own = rows[:, : self.channels]
            if self.heads:
                by_head = rows[:, self.channels :][:, : self.heads * self.taps].reshape(-1, self.heads, self.taps)
                taps += jnp.repeat(by_head.swapaxes(1, 2), self.channels // self.heads, axis=2)
            for lag, inputs in enumerate((own, *earlier)):
                total += inputs * taps[:, lag]
            return total * self.gain

        seen = (jnp.where(positions[..., None] >= lag, inputs, 0) for lag, inputs in enumerate(earlier, 1))
        return on_tokens(convolve, x.astype(jnp.float32), *seen)

    def after(self, kernel: jax.Array, before: jax.Array, x: jax.Array, positions: jax.Array) -> jax.Array:
        """For tokens that follow the inputs `before`, `[batch, at least taps - 1, channels]`."""
        history, tokens = jnp.concatenate([before, self.inputs(x)], axis=1), x.shape[1]
        earlier = [history[:, before.shape[1] - lag :][:, :tokens] for lag in range(1, self.taps)]
        return self.apply(kernel, x, earlier, positions)

    def inputs(self, x: jax.Array) -> jax.Array:
        return x[..., : self.channels].astype(jnp.float32)


def convolve_whole(convolution: ShortConvolution, kernel: jax.Array, x: jax.Array, positions: jax.Array) -> jax.Array:
    """For sequences that have no cache. No tap reaches back past a position of 0."""
    return convolution.after(kernel, jnp.zeros((len(x), convolution.taps, convolution.channels)), x, positions)


def convolve_segments(
    convolution: ShortConvolution,
    kernel: jax.Array,
    x: jax.Array,
    ring: InputRing,
    positions: jax.Array,
    mask: jax.Array,
    continues: jax.Array,
) -> tuple[jax.Array, InputRing]:
    """For a chunk. `ring` has a row for each segment, and the new one has its state after that segment."""
    inputs = convolution.inputs(x)
    before = jnp.where(continues[:, None, None], jnp.roll(inputs[:, -_PLACES:], 1, axis=0), ring.inputs)
    counts, places = mask.sum(axis=1, dtype=jnp.int32)[:, None], np.arange(_PLACES, dtype=np.int32)[None]
    latest = jnp.maximum(counts - 1 - places, 0) // _PLACES * _PLACES + places
    after = jnp.where((places < counts)[..., None], jnp.take_along_axis(inputs, latest[..., None], axis=1), before)
    return convolution.after(kernel, before, x, positions), InputRing(after)


def step_reference(
    convolution: ShortConvolution,
    kernel: jax.Array,
    x: jax.Array,
    ring: InputRing,
    rows: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, InputRing]:
    own = jnp.where(rows < 0, len(ring.inputs), rows)[:, None]
    inputs = ring.inputs.at[own, positions % _PLACES].set(convolution.inputs(x), mode="drop")
    earlier = [inputs[jnp.maximum(rows, 0)[:, None], (positions - lag) % _PLACES] for lag in range(1, convolution.taps)]
    return jnp.where(rows[:, None, None] < 0, 0, convolution.apply(kernel, x, earlier, positions)), InputRing(inputs)


def supports(runtime: Runtime, convolution: ShortConvolution) -> bool:
    return runtime.gpu and convolution.taps <= _GPU_TAPS


def convolve_step(
    convolution: ShortConvolution,
    kernel: jax.Array,
    x: jax.Array,
    ring: InputRing,
    rows: jax.Array,
    positions: jax.Array,
    runtime: Runtime,
) -> tuple[jax.Array, InputRing]:
    """From `[batch, 1, ...]` to float32 `[batch, 1, channels]`. A row of -1 gives zeros."""
    if not supports(runtime, convolution):
        report_fallback(runtime, f"a convolution of {convolution.taps} taps")
        return step_reference(convolution, kernel, x, ring, rows, positions)
    found = runtime.call(
        "short_convolution",
        inputs={"x": x},
        early={"rows": rows, "positions": positions},
        weights={"kernel": kernel},
        state={"ring": ring.inputs},
        results={"y": jax.ShapeDtypeStruct((len(x), 1, convolution.channels), jnp.float32)},
        taps=convolution.taps,
        heads=convolution.heads,
        gain=convolution.gain,
    )
    return found["y"], InputRing(found["ring"])
