"""What a decoder and its blocks ask of each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.drafts import Drafts
from jax_moe_offload.ops.image_attention import Ahead
from jax_moe_offload.ops.norm import Residual

Experts = Callable[..., jax.Array]  # (layer, x, ids, weights) -> y


@dataclasses.dataclass(frozen=True)
class Pass:
    """One forward pass over `[batch, tokens]`: entries of one token in decode, and segments in prefill.

    A pass over whole sequences has no cache: `rows` and `pages` are None, and each `LayerCache` is empty.
    """

    runtime: Runtime
    experts: Experts
    decode: bool
    positions: jax.Array  # int32 [batch, tokens]: consecutive in each sequence
    mask: jax.Array  # bool [batch, tokens]: False for padding, which follows a sequence's real tokens
    rows: Any  # int32 [batch]: each sequence's row of the cache, or -1 if it is all padding
    pages: Any  # int32 [batch, pages of max_context]: each sequence's pages, in order
    choices: jax.Array  # int32 [batch, tokens, layers, top_k]: see `ops.route`
    token_ids: Any = None  # int32 [batch, tokens], for n-grams and for experts that are chosen by token id
    router_logits: list[jax.Array] | None = None  # If given, each sparse MLP appends its `[batch, tokens, experts]`.
    routed_ids: list[jax.Array] | None = None  # If given, each sparse MLP appends its `[batch, tokens, top_k]`.
    # Like `choices`, but the routing weights are also computed for these ids. A negative id keeps the router's choice.
    replayed: jax.Array | None = None
    packed: bool = False  # A whole sequence holds several documents, and `positions` start again at each.
    continues: Any = None  # bool [batch], in prefill: this segment follows the one before it in the same sequence
    drafts: Drafts | None = None  # In decode. Without it, each entry is another sequence's.
    rope_offsets: Any = None  # For a model whose images shift RoPE's positions; see `PageTable`.
    ahead: Ahead | None = None  # For a chunk of images whose tokens see later ones.

    @property
    def document_positions(self) -> jax.Array | None:
        """For a recurrence, which must forget all that came before a position of 0."""
        return self.positions if self.packed else None


class CacheSize(NamedTuple):
    pages: int
    rows: int
    max_context: int
    kv_dtype: str | None = None  # "int8", or None for the model's own
    drafts: int = 0  # the most of one sequence in a step


class LayerCache(NamedTuple):
    """What a layer remembers of all sequences. Any tree may be None."""

    paged: Tree = None  # Of `ops.pages.Directory`. Sequences with a common prefix share that prefix's pages.
    rows: Tree = None  # Its arrays are indexed by row. A sequence starts with zeros, and cannot be rewound.
    pending: Tree = None  # By row: the drafts that `rows` has not taken in; see `ops.drafts`. No snapshot has them.


class Mixer(Protocol):
    """The block that looks at earlier tokens. Padding must not change its cache.

    Layers whose blocks are equal share their prefill programs, so the names of tensors are left out of comparisons.
    """

    def weights(self) -> Tree: ...

    def cache(self, size: CacheSize, dtype: np.dtype) -> LayerCache:
        """Its shapes, as `jax.ShapeDtypeStruct`s."""

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        """An upper bound on the temporaries for so many tokens of one sequence."""

    def __call__(
        self, weights: Tree, x: jax.Array, cache: LayerCache, current: Pass
    ) -> tuple[jax.Array, LayerCache]: ...


class Prelude(Protocol):
    """Changes the residual stream before a layer's mixer reads it. Like a mixer, it may look at earlier tokens."""

    def weights(self) -> Tree: ...

    def cache(self, size: CacheSize) -> LayerCache: ...

    def scratch_bytes(self, tokens: int) -> int: ...

    def __call__(self, weights: Tree, x: Residual, cache: LayerCache, current: Pass) -> tuple[Residual, LayerCache]: ...


class Connection(Protocol):
    """Stands between the residual stream and a block."""

    def weights(self) -> Tree: ...

    def open(self, weights: Tree, x: Residual, runtime: Runtime) -> tuple[jax.Array, Callable[..., Residual]]:
        """Returns the block's input, and a function from the terms of its output to the new stream."""
