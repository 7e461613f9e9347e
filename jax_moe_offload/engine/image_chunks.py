"""What the programs of prefill are told about the images in a chunk."""

from typing import Any

import jax
import numpy as np

from jax_moe_offload.engine import images
from jax_moe_offload.engine.programs import Key, Programs
from jax_moe_offload.engine.sequence import Sequence
from jax_moe_offload.ops.pages import PAGE_TOKENS

Segments = list[Any]  # of a chunk: each one's sequence, start and end


class ImageChunks:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._replicate, self._tower = programs, programs.model.pool.replicate, programs.decoder.vision
        shape = programs.rope_offsets
        self._no_offsets = None if shape is None else self._replicate(np.zeros(shape.shape, shape.dtype))

    def place(self, x: jax.Array, segments: Segments) -> jax.Array:
        """Replaces the embeddings of the images' placeholders."""
        found = [
            (place, sequence, start, end, image)
            for place, (sequence, start, end) in enumerate(segments)
            for image in images.overlapping(sequence.request.images, start, end)
        ]
        if not found:
            return x
        shape = self._programs.expert_io.values
        embeddings, is_image = np.zeros(shape.shape, shape.dtype), np.zeros(shape.shape[:2], bool)
        for place, sequence, start, end, image in found:
            at = np.arange(max(start, image.start), min(end, image.end))
            embeddings[place, at - start] = sequence.embeddings[image.start][at - image.start]
            is_image[place, at - start] = True
        return self._programs[Key("place_images")](x, embeddings, is_image)

    def rope_offsets(self, segments: Segments) -> jax.Array | None:
        """What RoPE adds to each position. Chunks of text share one array of zeros. None if images shift nothing."""
        if self._no_offsets is None or self._tower is None or not any(own.request.images for own, _, _ in segments):
            return self._no_offsets
        return self._by_segment(images.rope_offsets, segments, np.array(self._tower.rope_axes))

    def lasts(self, segments: Segments) -> jax.Array | None:
        """The last position that each token sees, or None unless the chunk has tokens that see later ones."""
        if not segments or not looks_ahead(segments[0][0], segments[0][1]):
            return None
        return self._by_segment(images.last_visible, segments)

    def _by_segment(self, function: Any, segments: Segments, *arguments: Any) -> jax.Array:
        rows = [function(own.request.images, start + np.arange(PAGE_TOKENS), *arguments) for own, start, _ in segments]
        return self._replicate(np.stack(rows + [np.zeros_like(rows[0])] * (self._programs.segments - len(rows))))


def looks_ahead(sequence: Sequence, start: int) -> bool:
    """Whether the page from `start` has tokens that see later ones."""
    return any(image.looks_ahead for image in images.overlapping(sequence.request.images, start, start + PAGE_TOKENS))
