"""Low-rank adapters of a projection: as a Flax module for training, and as the engine applies them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jax_moe_offload.native import is_gpu
from jax_moe_offload.ops.linear import LowRank
from jax_moe_offload.pool import ExpertPool


class Band(NamedTuple):
    """One layer's block of b. A projection fuses several layers, each of which may have an adapter."""

    ranks: range
    outputs: range
    scale: float


class Factors(NamedTuple):
    """An adapter adds `x @ a @ b`, where only the `bands` of b count, each times its scale."""

    a: Any  # [inputs, rank]
    b: Any  # [rank, outputs]
    bands: tuple[Band, ...]

    @classmethod
    def joined(cls, adapters: Sequence[Self]) -> Self:
        """One adapter that adds what all of these do."""
        if len(adapters) == 1:
            return adapters[0]
        bands, first = list[Band](), 0
        for _, b, own in adapters:
            bands += [band._replace(ranks=range(first + band.ranks.start, first + band.ranks.stop)) for band in own]
            first += len(b)
        a, b = jnp.concatenate([one.a for one in adapters], axis=1), jnp.concatenate([one.b for one in adapters])
        return cls(a, b, tuple(bands))

    @classmethod
    def from_engine(cls, adapter: LowRank, bands: tuple[Band, ...], outputs: int) -> Self:
        """New arrays, which a training step may donate."""
        rank = max(band.ranks.stop for band in bands)
        scales = _scales(bands, rank, outputs)
        return cls(jnp.copy(adapter.down[:rank].T), adapter.up[:outputs, :rank].T / jnp.where(scales, scales, 1), bands)

    def on(self, pool: ExpertPool) -> Self:
        return self._replace(a=pool.replicate(self.a), b=pool.replicate(self.b))

    def for_engine(self, rows: int, pool: ExpertPool) -> tuple[LowRank, jax.Array]:
        """For a matrix of so many rows, padding included. Also returns whether it is finite."""
        return _for_engine(self.a, self.b, self.bands, rows, is_gpu(pool.device))


class Lora(nnx.LoRA):
    """An `nnx.LoRA` with a scale, dropout on its input, and `bands` outside which `lora_b` has no effect."""

    def __init__(self, base: Any, factors: Factors, dropout: nnx.Dropout | None = None) -> None:
        self.in_features, self.out_features = len(factors.a), factors.b.shape[1]
        self.base_module, self.bands, self.dropout = base, nnx.static(factors.bands), nnx.data(dropout)
        self.lora_a, self.lora_b = nnx.LoRAParam(factors.a), nnx.LoRAParam(factors.b)

    def __call__(self, x: jax.Array, **kwargs: Any) -> jax.Array:
        assert self.base_module is not None
        dropped, b = x if self.dropout is None else self.dropout(x), self.lora_b[...]
        return self.base_module(x, **kwargs) + dropped @ self.lora_a[...] @ (b * _scales(self.bands, *b.shape))


def unwrap(module: Any, widths: Sequence[int]) -> tuple[Any, Factors | None]:
    """The module inside any nested LoRAs, and those LoRAs joined into one. `widths` are the fused layers'."""
    found = []
    while type(module) in (Lora, nnx.LoRA) and module.base_module is not None:
        a, b = module.lora_a.get_value(), module.lora_b.get_value()
        bands = getattr(module, "bands", None) or tuple(Band(range(len(b)), part, 1.0) for part in runs(widths))
        found.append(Factors(a, b, bands))
        module = module.base_module
    return module, Factors.joined(found) if found else None


def runs(widths: Sequence[int]) -> list[range]:
    """The columns of each of several layers side by side."""
    return [range(sum(widths[:index]), sum(widths[: index + 1])) for index in range(len(widths))]


def _scales(bands: tuple[Band, ...], rank: int, outputs: int) -> jax.Array:
    scales = jnp.zeros((rank, outputs), jnp.float32)
    for ranks, columns, scale in bands:
        scales = scales.at[ranks.start : ranks.stop, columns.start : columns.stop].set(scale)
    return scales


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _for_engine(a: jax.Array, b: jax.Array, bands: tuple[Band, ...], rows: int, gpu: bool) -> tuple[LowRank, jax.Array]:
    rank, outputs = b.shape
    spare = LowRank.padded_rank(rank, gpu) - rank
    down = jnp.pad(a.T.astype(jnp.float32), ((0, spare), (0, 0)))
    up = jnp.pad((b * _scales(bands, rank, outputs)).T, ((0, rows - outputs), (0, spare)))
    return LowRank(down, up), jnp.isfinite(down).all() & jnp.isfinite(up).all()
