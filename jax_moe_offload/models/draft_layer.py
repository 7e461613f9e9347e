"""A checkpoint's layer for multi-token prediction: from a token and the hidden state before it, to the next token.

As in llama.cpp, it takes a token at that token's own position, and zeros for the state before the first. So a page of
its cache depends on no later token, and a prefix can be shared.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.models.blocks.hyper_connection import HyperConnection
from jax_moe_offload.models.blocks.interface import CacheSize, LayerCache
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.sinkhorn_connection import SinkhornConnection
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.layer import Layer
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import norm
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.pages import Directory, PageFormat


class Hidden(NamedTuple):
    """The hidden states from which a row's next drafts start. They are a draft layer's `LayerCache.pending`."""

    verified: Any  # float32 [rows, 1 + drafts, width]: the model's, for each entry of the row's last step
    drafted: Any  # float32 [rows, width]: the layer's own, after its last draft
    count: Any  # int32 [rows]: its drafts since that step


@dataclasses.dataclass(frozen=True)
class DraftLayer:
    """It shares the model's embedding and head."""

    embedding_norm: RmsNorm
    hidden_norm: RmsNorm  # of each stream apart
    inputs: tuple[Projection, ...]  # one for the embedding and the hidden state side by side, or one for each
    layer: Layer
    norm: RmsNorm | HyperConnection | SinkhornConnection
    streams: int = 1  # With several, a hidden state is those streams. With one, it is what the head reads.

    @property
    def mlp(self) -> SparseMlp:
        assert isinstance(self.layer.mlp, SparseMlp)
        return self.layer.mlp

    @property
    def width(self) -> int:
        """Of a hidden state."""
        return self.streams * self.embedding_norm.size

    def weights(self) -> Tree:
        parts = {name: getattr(self, name).weights() for name in ("embedding_norm", "hidden_norm", "layer", "norm")}
        return parts | {"inputs": [projection.weights() for projection in self.inputs]}

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        """Each page also keeps its last token's hidden state, which a prompt needs to resume after that page."""
        own, last = self.layer.cache(size, dtype), Directory.shape(size.pages, PageFormat(1, self.width, dtype, rows=1))
        shapes = (size.rows, 1 + size.drafts, self.width), (size.rows, self.width)
        verified, drafted = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
        hidden = Hidden(verified, drafted, jax.ShapeDtypeStruct((size.rows,), np.int32))
        return LayerCache((own.paged, last), own.rows, hidden)

    def hidden_state(self, x: Residual, normed: jax.Array) -> jax.Array:
        """From the last layer's output and its final norm, of the model or of this layer."""
        return x.total() if self.streams > 1 else normed.astype(jnp.float32)

    def stream(self, weights: Tree, embedded: jax.Array, hidden: jax.Array, runtime: Runtime) -> Residual:
        """What its layer reads. `embedded` may have a copy for each of the model's streams."""
        size, dtype = self.embedding_norm.size, weights["embedding_norm"].dtype

        def normed(name: str, x: jax.Array) -> jax.Array:
            own, by_stream = getattr(self, name), x.reshape(*x.shape[:-1], -1, size)
            return norm.reference(by_stream, weights[name].reshape(-1, size), own.epsilon, own.offset).astype(dtype)

        parts = [normed("embedding_norm", embedded[..., :size]), normed("hidden_norm", hidden)]
        parts = [jnp.concatenate(parts, axis=-1)] if len(self.inputs) == 1 else parts
        inputs = zip(self.inputs, weights["inputs"], parts, strict=True)
        *terms, x = (projection(own, part, runtime) for projection, own, part in inputs)
        stream = Residual(x.reshape(hidden.shape))
        if not terms:
            return stream
        gates = jnp.ones((*hidden.shape[:-1], self.streams), jnp.float32)
        stream = dataclasses.replace(stream, terms=(terms[0][..., 0, :],), gates=gates)
        # A Sinkhorn connection's kernel adds terms only as it mixes the streams.
        return Residual(stream.total()) if isinstance(self.norm, SinkhornConnection) else stream
