"""What a prompt's images mean to the engine: the keys of its pages, its RoPE positions, and where a span may end."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from jax_moe_offload.ops.pages import PAGE_TOKENS


@dataclasses.dataclass(frozen=True)
class PlacedImage:
    """An image at its place in a prompt. Its tokens form a grid, row by row, and all have one placeholder id."""

    start: int
    rows: int
    columns: int
    digest: bytes  # of its file or its pixels
    looks_ahead: bool  # In layers with a window, its tokens also see its later ones.
    pixels: Callable[[], np.ndarray] = dataclasses.field(compare=False)  # decodes it to uint8 [height, width, 3]

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def identity(self) -> tuple[bytes, int, int]:
        """Images with the same identity have the same embeddings."""
        return self.digest, self.rows, self.columns


Images = Sequence[PlacedImage]  # in the prompt's order


def overlapping(images: Images, start: int, end: int) -> list[PlacedImage]:
    return [image for image in images if image.start < end and start < image.end]


def cache_keys(prompt: np.ndarray, images: Images) -> np.ndarray:
    """The prompt's ids as the prefix cache sees them, so that different images share no page.

    The page in which an image begins becomes a digest of its ids and that image, in negative numbers that no text has.
    A page is found only by way of all those before it, so the later ones can stay as they are.
    """
    keys = prompt.copy() if images else prompt
    for image in images:
        page = keys[image.start - image.start % PAGE_TOKENS :][:PAGE_TOKENS]
        digest = hashlib.shake_256(page.tobytes() + repr((image.start, image.identity)).encode())
        page[:] = np.frombuffer(digest.digest(page.nbytes), np.int32) | np.int32(-(2**31))
    return keys


def rope_offsets(images: Images, positions: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """int32 `[positions, axes]`: what Qwen's RoPE adds to each position along these axes; see `Tower.rope_axes`.

    An image's tokens count their rows and columns from its start, and the text after it goes on from its longer side.
    """
    offsets = np.zeros((len(positions), 3), np.int32)
    for image in images:
        inside = (positions >= image.start) & (positions < image.end)
        index = positions[inside] - image.start
        offsets[inside] += np.stack([-index, index // image.columns - index, index % image.columns - index], axis=-1)
        offsets[positions >= image.end] += rope_shift([image])
    return offsets[:, axes]


def rope_shift(images: Images) -> int:
    """What RoPE adds to the position of every token after these images."""
    return sum(max(image.rows, image.columns) - image.rows * image.columns for image in images)


def last_visible(images: Images, positions: np.ndarray) -> np.ndarray:
    """Where an image's tokens look ahead: the last position that each token sees."""
    lasts = positions.astype(np.int32)
    for image in images:
        lasts[(positions >= image.start) & (positions < image.end)] = image.end - 1
    return lasts


def before_cut_image(images: Images, end: int) -> int:
    """`end`, or the start of an image that looks ahead and that it would cut in two."""
    return next((image.start for image in images if image.looks_ahead and image.start < end < image.end), end)
