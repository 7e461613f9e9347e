"""Inkling's attention: biases by distance, a sink and gates for each token, and convolutions on both sides."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.kv_cache import KvCache
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.short_convolution import Convolution
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.ops.attention import Softmax, attention
from jax_moe_offload.ops.qkv import Heads, qkv_to_cache
from jax_moe_offload.ops.relative_heads import RelativeHeads, RelativeWeights, relative_heads
from jax_moe_offload.ops.rope import NO_ROPE
from jax_moe_offload.ops.short_convolution import ShortConvolution


@dataclasses.dataclass(frozen=True)
class RelativeAttention:
    """A `Mixer`, with one input or one each for queries, keys and values.

    In a layer with no window, the convolutions of keys and values are dynamic: each token adds a term to their taps.
    """

    layer: str = dataclasses.field(compare=False)
    hidden: int
    heads: RelativeHeads
    taps: int
    epsilon: float
    window: int | None

    def __post_init__(self) -> None:
        if self.heads.count % self.heads.kv_heads:
            raise CheckpointError(
                f"the config gives {self.heads.count} heads, which its {self.heads.kv_heads} KV heads must divide"
            )

    def weights(self) -> Tree:
        heads, name = self.heads, f"{self.layer}.self_attn"
        relative = RelativeWeights(
            Weight.named(f"{name}.q_proj.norm.scale", heads.count, heads.size),
            Weight.named(f"{name}.relative_position_bias.norm.scale", heads.count, heads.relative_size),
            Weight.named(f"{name}.relative_position_bias.proj", heads.relative_size, heads.reach),
        )
        projections = {key: projection.weights() for key, projection in self._projections.items()}
        kernels = {key: convolution.weights() for key, convolution in self._convolutions.items()}
        return projections | {"relative": relative, "convolutions": kernels}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        own, rings = self._kv.shapes(size, dtype), {key: each.cache(size) for key, each in self._convolutions.items()}
        return LayerCache(own.paged, (own.rows, rings))

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        heads, convolving = self.heads, max(each.scratch_bytes(tokens) for each in self._convolutions.values())
        attending = self._softmax.scratch_bytes(tokens, heads.count) + self._kv.scratch_bytes(tokens, max_context)
        return 4 * tokens * (4 * sum(self._for_cache.widths) + 2 * heads.count * heads.reach) + convolving + attending

    def __call__(self, weights: Tree, x: Any, cache: LayerCache, current: Pass) -> tuple[jax.Array, LayerCache]:
        inputs, runtime = x if isinstance(x, tuple) else (x,) * 3, current.runtime
        (window, rings), dtype, new_rings = cache.rows or (None, dict[str, Any]()), inputs[0].dtype, {}

        def convolve(key: str, projected: jax.Array) -> jax.Array:
            y, new_rings[key] = self._convolutions[key](
                weights["convolutions"][key], projected, rings.get(key), current
            )
            return y

        own, keys, values = (
            self._projections[key].padded(weights[key], its, runtime)
            for key, its in zip(("queries", "keys", "values"), inputs, strict=True)
        )
        keys, values = convolve("keys", keys), convolve("values", values)
        projected, sinks, biases = relative_heads(
            self.heads, weights["relative"], own, keys, values, current.positions, runtime
        )

        kv_cache = LayerCache(cache.paged, window)
        pages, where = self._kv.open(kv_cache, current)
        pages, queries, gates = qkv_to_cache(self._for_cache, (None, None), projected, pages, where, dtype, runtime)
        pages = self._kv.share(pages, where, current)
        attended = attention(self._softmax, queries, pages, where, sinks, gates, biases, dtype=dtype, runtime=runtime)
        y = convolve("out", self._projections["out"](weights["out"], attended.reshape(*own.shape[:2], -1), runtime))
        kv_cache = self._kv.close(kv_cache, pages)
        return y, LayerCache(kv_cache.paged, (kv_cache.rows, new_rings))

    @property
    def _kv(self) -> KvCache:
        return KvCache(2 * self.heads.kv_heads, (self.heads.size,), self.window)

    @property
    def _softmax(self) -> Softmax:
        return Softmax(self.heads.kv_heads, self.heads.size, self.heads.size**-0.5, self.window)

    @property
    def _for_cache(self) -> Heads:
        count, kv_heads, size = self.heads.count, self.heads.kv_heads, self.heads.size
        return Heads(count, kv_heads, size, NO_ROPE, self.epsilon, normed_values="values", gate_columns=count * size)

    @property
    def _convolutions(self) -> dict[str, Convolution]:
        heads = self.heads
        sizes = ShortConvolution(heads.kv_heads * heads.size, self.taps, 0 if self.window else heads.kv_heads)
        return {
            "keys": Convolution(f"{self.layer}.self_attn.k_proj.sconv", sizes),
            "values": Convolution(f"{self.layer}.self_attn.v_proj.sconv", sizes),
            "out": Convolution(f"{self.layer}.post_attention_convolution", ShortConvolution(self.hidden, self.taps)),
        }

    @property
    def _projections(self) -> dict[str, Projection]:
        heads, name = self.heads, f"{self.layer}.self_attn"

        def convolved(letter: str) -> Projection:
            taps = {} if self.window else {f"{name}.{letter}_proj.sconv.weight_proj": heads.kv_heads * self.taps}
            return Projection(self.hidden, {f"{name}.{letter}_proj.linear": heads.kv_heads * heads.size} | taps)

        parts = "q_proj.linear", "o_proj.gate_proj", "relative_position_bias.linear", "sink_proj"
        own = (f"{name}.{part}" for part in parts)
        return {
            "queries": Projection(self.hidden, dict(zip(own, heads.widths, strict=True))),
            "keys": convolved("k"),
            "values": convolved("v"),
            "out": Projection(heads.count * heads.size, {f"{name}.o_proj.linear": self.hidden}),
        }
