"""The stack that every family shares: an embedding, layers on a residual stream, and a head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint.formats import FormatSource
from jax_moe_offload.checkpoint.tensors import EMBEDDING, HEAD
from jax_moe_offload.models.blocks.depth_connection import DepthConnection
from jax_moe_offload.models.blocks.hyper_connection import HyperConnection
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache, Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.sinkhorn_connection import SinkhornConnection
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.draft_layer import DraftLayer
from jax_moe_offload.models.layer import HALVES, Layer
from jax_moe_offload.models.vision.tower import Tower
from jax_moe_offload.models.weights import MatrixWeight, TiledWeight, Tree, Weight
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import on_tokens
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.tiled import take_rows
from jax_moe_offload.pool import ExpertShape
from jax_moe_offload.store.formats import Format, Formats
from jax_moe_offload.store.quantize import check_quantize

MAX_LAYERS = 1024

FinalNorm = RmsNorm | HyperConnection | SinkhornConnection | DepthConnection


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model's architecture. It holds no arrays, so a config is enough to size it."""

    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    norm: FinalNorm
    tied: bool  # the head is the embedding
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    expert_formats: tuple[Formats | None, ...] = ()  # of each of `pooled_mlps`, if the checkpoint packs any
    dense_formats: FormatSource | None = dataclasses.field(default=None, compare=False)
    quantize_dense: str | None = None
    trained_context: int | None = None  # the most positions that the model was made for, with any RoPE scaling
    streams: int = 1  # residual streams, each of which starts as the embedding
    logit_cap: float | None = None  # Logits approach it by a tanh.
    vision: Tower | None = None  # its image encoder, if that is loaded
    padding_rows: int = 0  # that the embedding and the head have after the vocabulary's
    draft: DraftLayer | None = None  # if one is loaded. Its experts are the pool's last layer.

    @property
    def residual_width(self) -> int:
        return self.streams * self.hidden

    @functools.cached_property
    def sparse_mlps(self) -> list[SparseMlp]:
        """The layers' blocks whose experts go into the pool, in the pool's order."""
        own = (layer.mlp for layer in self.layers if "mlp" not in dict(layer.borrowed))
        return [mlp for mlp in own if isinstance(mlp, SparseMlp)]

    @property
    def pooled_mlps(self) -> list[SparseMlp]:
        """`sparse_mlps`, and then any draft layer's."""
        return self.sparse_mlps + ([] if self.draft is None else [self.draft.mlp])

    @functools.cached_property
    def pool_layers(self) -> tuple[int, ...]:
        """For each layer that has experts, their place in the pool. The passes of a looped layer share one."""
        places = {mlp.name: place for place, mlp in enumerate(self.sparse_mlps)}
        return tuple(places[layer.mlp.name] for layer in self.layers if isinstance(layer.mlp, SparseMlp))

    def layer_weights(self, layers: Sequence[Tree], index: int) -> Tree:
        """One layer's weights from the tree's "layers", with those that it borrows from an earlier layer."""
        return layers[index] | {part: layers[holder][part] for part, holder in self.layers[index].borrowed}

    @property
    def packing(self) -> str | None:
        """How the checkpoint's experts are packed."""
        names = (str(format) for layer in self.expert_formats for format in layer or ())
        return "+".join(dict.fromkeys(names)) or None

    def with_formats(self, source: FormatSource | None) -> Self:
        """The same architecture, with its matrices packed as `source` says."""
        sizes = ((mlp.name, mlp.experts, mlp.hidden, mlp.width) for mlp in self.pooled_mlps)
        formats = tuple(source.expert_formats(*size) for size in sizes) if source else ()
        return dataclasses.replace(self, expert_formats=formats if any(formats) else (), dense_formats=source)

    def with_draft(self, draft: DraftLayer, source: FormatSource | None) -> Self:
        draft = dataclasses.replace(draft, layer=draft.layer.at(len(self.sparse_mlps)))
        return dataclasses.replace(self, draft=draft).with_formats(source)

    def without_draft(self) -> Self:
        formats = self.expert_formats[: len(self.sparse_mlps)]
        return dataclasses.replace(self, draft=None, expert_formats=formats if any(formats) else ())

    def expert_shape(self, dtype: np.dtype, quantize: str | None = None) -> ExpertShape:
        """What the pool will hold once `Model.load` has filled it."""
        check_quantize(quantize)
        if self.packing and quantize:
            raise ValueError(
                f"quantize={quantize!r} cannot apply to experts that are already packed as {self.packing}; leave it out"
            )
        plain = (Format(dtype.name),) * 3
        return self.sparse_mlps[0].expert_shape(dtype, [layer or plain for layer in self.expert_formats] or quantize)

    def weights(self) -> Tree:
        rows = self.vocabulary + self.padding_rows
        weights = {
            "embedding": MatrixWeight.named(EMBEDDING, rows, self.hidden),
            "layers": [layer.weights() for layer in self.layers],
            "norm": self.norm.weights(),
        }
        if not self.tied:
            weights["head"] = MatrixWeight.named(HEAD, rows, self.hidden)
        return jax.tree.map(self._packed, weights)

    def draft_weights(self) -> Tree:
        """The draft layer's weights. They are not in `weights`, since `llm.module()` does not train them."""
        return self.draft and jax.tree.map(self._packed, self.draft.weights())

    def _packed(self, weight: Weight) -> Weight:
        return weight.packed(self.dense_formats, self.quantize_dense) if isinstance(weight, MatrixWeight) else weight

    def cache(self, size: CacheSize, dtype: np.dtype) -> list[LayerCache]:
        """The shapes of what the layers remember of earlier tokens. A draft layer's comes last."""
        return [layer.cache(size, dtype) for layer in (*self.layers, self.draft) if layer is not None]

    def scratch_bytes(self, tokens: int, max_context: int, dtype: np.dtype) -> int:
        """An upper bound on the temporaries of half a layer."""
        mixer = max(layer.mixer_scratch_bytes(tokens, max_context) for layer in self.layers)
        mlp = max(mlp.scratch_bytes(tokens, dtype) for mlp in {layer.mlp for layer in self.layers} if mlp)
        mixer += 0 if self.draft is None else 4 * 4 * tokens * self.draft.width
        further_streams = 5 * 4 * tokens * (self.residual_width - self.hidden)
        return max(mixer + 4 * 4 * tokens * self.residual_width, mlp + further_streams + 3 * 4 * tokens * self.hidden)

    def experts_scratch_bytes(self, tokens: int, dtype: np.dtype) -> int:
        """The same for the routed experts alone."""
        own = max(mlp.expert_shape(dtype).scratch_bytes(tokens, mlp.routing.top_k) for mlp in set(self.sparse_mlps))
        return own + 3 * 4 * tokens * self.hidden

    def decoded_bytes(self, dtype: np.dtype) -> int:
        """The most that half a layer's packed matrices take as floats. A GPU decodes them whole in float32 prompts."""
        layers = self.weights()["layers"]
        halves = (jax.tree.leaves(list(map(layer.get, names))) for layer in layers for names in HALVES.values())
        return max(sum(w.size for w in half if isinstance(w, TiledWeight)) for half in halves) * dtype.itemsize

    def __call__(
        self, weights: Tree, token_ids: jax.Array, cache: list[LayerCache], current: Pass
    ) -> tuple[jax.Array, list[LayerCache]]:
        """From token ids `[batch, tokens]` to logits `[batch, tokens, vocabulary]` and the new cache."""
        x, cache = self.through_layers(weights, token_ids, cache, current)
        return self.logits(weights, x, current.runtime), cache

    def through_layers(
        self, weights: Tree, token_ids: jax.Array, cache: list[LayerCache], current: Pass
    ) -> tuple[Residual, list[LayerCache]]:
        """The same as far as the last layer's output."""
        x, new_cache = Residual(self.embed(weights, token_ids, current.runtime)), []
        pool_layers, of_pool = self.pool_layers, current.experts

        def experts(layer: int, *operands: Any) -> jax.Array:
            return of_pool(pool_layers[layer], *operands)

        current = dataclasses.replace(current, experts=experts)
        # Unrolled: a loop would slice stacked weights at every turn, and keep the step out of one CUDA graph.
        for index, layer in enumerate(self.layers):
            layer_weights = self.layer_weights(weights["layers"], index)
            x, layer_cache = layer.attend(layer_weights, x, cache[index], current)
            x = layer.feed_forward(layer_weights, x, current)
            new_cache.append(layer_cache)
        return x, new_cache

    def embed(self, weights: Tree, token_ids: jax.Array, runtime: Runtime) -> jax.Array:
        return take_rows(weights["embedding"], token_ids, runtime, self.embedding_scale, self.streams)

    def logits(self, weights: Tree, x: Residual, runtime: Runtime) -> jax.Array:
        """From the last layer's output `[..., residual_width]` to float32 `[..., vocabulary]`."""
        return self.head(weights, self.final_norm(weights, x, runtime), runtime)

    def final_norm(self, weights: Tree, x: Residual, runtime: Runtime) -> jax.Array:
        return self.norm(weights["norm"], x, runtime)

    @jax.named_scope("head")
    def head(self, weights: Tree, normed: jax.Array, runtime: Runtime) -> jax.Array:
        logits = linear(normed, weights["embedding" if self.tied else "head"], runtime)
        logits = logits[..., : self.vocabulary] * self.logit_scale
        if (cap := self.logit_cap) is None:
            return logits
        return on_tokens(lambda rows: cap * jnp.tanh(rows / cap), logits)
