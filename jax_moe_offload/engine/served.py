"""`Key`, which names a program, and `Served`, from which the `*_programs` modules build it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_offload.checkpoint.ngram_table import NgramTable
from jax_moe_offload.engine.chunk_programs import chunk_weights, expert_io_shapes
from jax_moe_offload.engine.layout import Layout
from jax_moe_offload.engine.state import integers, state_shapes
from jax_moe_offload.models import Model
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.image_attention import pages_ahead
from jax_moe_offload.ops.pages import PAGE_TOKENS


class Key(NamedTuple):
    name: str  # in the `SOURCES` of one of the `*_programs` modules
    size: int = 0  # in tokens or rows
    layer: int = 0  # the first of the layers that share this program
    routing: bool = False  # It also returns the ids of the experts that were chosen.


class Served:
    """A model, the shapes of its programs' arguments, and the way by which kernels find its weights."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self.decoder, self.layout, self.binding = model.decoder, layout, model.pool.binding()
        self.shapes = state_shapes(model.decoder, model.dtype, layout)
        self.snapshot_shapes = one_row([layer.rows for layer in self.shapes.cache])
        self.segments = layout.chunk // PAGE_TOKENS
        self.residual = jax.ShapeDtypeStruct((self.segments, PAGE_TOKENS, model.decoder.residual_width), np.float32)
        self.expert_io = expert_io_shapes(model.decoder, model.dtype, self.segments)
        tower = model.decoder.vision
        self.rope_offsets = (
            integers(self.segments, PAGE_TOKENS, len(tower.rope_axes)) if tower and tower.rope_axes else None
        )
        # If an image's tokens see later ones, a chunk sees so many pages: its own, and some of the next chunks'.
        self.pages_seen = self.segments + (pages_ahead(tower.most_tokens) if tower and tower.looks_ahead else 0)
        self.chunks_seen = -(-self.pages_seen // self.segments)
        self._take(model)

    @property
    def outer_weights(self) -> Tree:
        """The weights before and after the layers."""
        return {name: weights for name, weights in self.weights.items() if name != "layers"}

    def runtime(self, weights: Tree, handle: jax.Array) -> Runtime:
        """The runtime of a program that is traced on all of `self.weights`. Its kernels find them by address."""
        listed = dict(zip(map(id, jax.tree.leaves(weights)), self._listed, strict=True))
        return Runtime(self.binding.gpu, handle, listed | self._tables)

    def _take(self, model: Model) -> None:
        # A CUDA graph has the addresses of the weights that its kernels read. XLA records it again when an argument
        # moves, and a handle's address is never used twice.
        self.model, self.handle = model, self.binding.new_handle()
        self.weights = model.weights | ({} if model.draft_weights is None else {"draft": model.draft_weights})
        steps = range(len(self.decoder.layers) + 1)
        self.chunk_weights = [chunk_weights(self.decoder, model.weights, index) for index in steps]
        self._listed = self.binding.list_weights(jax.tree.leaves(self.weights))
        nodes = jax.tree.leaves(model.weights, is_leaf=lambda node: isinstance(node, NgramTable))
        self._tables = self.binding.list_tables([node for node in nodes if isinstance(node, NgramTable)])


def one_row(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)
