"""Upper bounds on what the programs take from XLA beyond the weights and the state."""

from typing import NamedTuple

import jax
import numpy as np

from jax_moe_offload.engine import stretches
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.adapters import AdapterSize
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.weights import TiledWeight
from jax_moe_offload.ops import image_attention
from jax_moe_offload.ops.pages import PAGE_TOKENS

_GPU_WORKSPACE_BYTES = 64 * 2**20  # for cuBLAS, and the allocator's rounding
_MOST_UPLOAD_ROOM = 512 * 2**20
_SAMPLING_COPIES, _READOUT_COPIES = 10, 3  # of the logits
_STATE_COPIES = 3  # of each segment's row: before it, after it, and the previous layer's


class Scratch(NamedTuple):
    decoder: Decoder
    dtype: np.dtype
    max_context: int
    chunk: int
    gpu: bool
    adapters: AdapterSize
    layer_row_bytes: int  # the most that one layer has of a row

    def for_decode(self, rows: int) -> int:
        sampling = _SAMPLING_COPIES * 4 * rows * self.decoder.vocabulary
        return self._workspace + sampling + self._layer(rows)

    def for_chunk(self) -> int:
        """The temporaries of one chunk's program."""
        states = _STATE_COPIES * self.chunk // PAGE_TOKENS * self.layer_row_bytes
        of_stretch = min(stretches.MOST_STATE_BYTES, stretches.MOST_LAYERS * states // _STATE_COPIES)
        on_gpu = max(of_stretch, 2 * self.decoder.decoded_bytes(self.dtype))
        layer = self._layer(self.chunk) + states + on_gpu * self.gpu
        return max(layer, _READOUT_COPIES * 4 * PAGE_TOKENS * self.decoder.vocabulary)

    def for_spans(self, sizes: list[int]) -> tuple[int, ...]:
        """For a span of each size, and one of a single chunk beside it."""
        decoder, top_k, for_chunk = self.decoder, self.decoder.sparse_mlps[0].routing.top_k, self.for_chunk()
        choices, expert_io = 4 * len(decoder.pool_layers) * top_k, decoder.hidden * self.dtype.itemsize + 8 * top_k
        held = ((size + self.chunk) * (4 * decoder.residual_width + 2 * choices + expert_io) for size in sizes)
        largest = (max(for_chunk, decoder.experts_scratch_bytes(size, self.dtype)) for size in sizes)
        rooms = (self.upload_room * (size > self.chunk) for size in sizes)
        return tuple(self._workspace + sum(parts) for parts in zip(held, largest, rooms, strict=True))

    def for_encoder(self) -> int:
        tower = self.decoder.vision
        return 0 if tower is None else self._workspace + tower.scratch_bytes(self.max_context, self.dtype)

    def for_looking_ahead(self) -> int:
        """What a span takes beyond `for_spans` if it has images whose tokens see later ones."""
        if (tower := self.decoder.vision) is None or not tower.looks_ahead:
            return 0
        mixers = {layer.mixer for layer in self.decoder.layers}
        windowed = (mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.softmax.window)
        sizes = self.chunk, tower.most_tokens, self.dtype
        return max((image_attention.scratch_bytes(own.softmax, own.heads.count, *sizes) for own in windowed), default=0)

    @property
    def upload_room(self) -> int:
        """Half a layer's experts at 4 bits. They keep PCIe busy while the GPU does the rest of a layer."""
        shapes = (mlp.expert_shape(self.dtype) for mlp in set(self.decoder.sparse_mlps))
        return self.gpu * min(_MOST_UPLOAD_ROOM, max(shape.experts * shape.record_bytes for shape in shapes) // 8)

    def _layer(self, tokens: int) -> int:
        own = self.decoder.scratch_bytes(tokens, self.max_context, self.dtype)
        return own + self.adapters.scratch_bytes(tokens, tokens)

    @property
    def _workspace(self) -> int:
        """What any program may take. On the CPU, XLA multiplies by a float32 copy of a plain matrix."""
        if self.gpu:
            return _GPU_WORKSPACE_BYTES
        weights = jax.tree.leaves(self.decoder.weights()["layers"])
        return 4 * max(weight.size for weight in weights if not isinstance(weight, TiledWeight))
