"""What the image encoders share: a transformer in which all of an image's patches see each other.

It runs on blocks of one size, so the same few programs serve images of any size. Axes: t patch, h head, d column.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.rope import Rope

MOST_IMAGE_TOKENS = 4096
_BLOCK_PATCHES = 1024
_SCORE_COPIES, _MLP_COPIES = 3, 4

Grid = tuple[int, int]  # an image's rows and columns of tokens


class Patches(NamedTuple):
    """A block of an image. Each token's patches follow each other."""

    pixels: Any  # uint8 [t, side, side, 3]
    places: Any  # int32 [t, 2]: the row and the column
    entries: Any  # int32 [t, n]: rows of the table of positions
    shares: Any  # float32 [t, n]: their weights in the patch's position embedding


class Attended(NamedTuple):
    """A block's softmax over the keys so far."""

    peak: Any  # float32 [h, t, 1]
    total: Any
    sums: Any  # float32 [h, t, d]


@dataclasses.dataclass(frozen=True)
class Tower(abc.ABC):
    """An encoder's architecture, and how its language model reads an image. It holds no arrays."""

    # The tokens before an image, in the place of each of its own, and after it.
    spellings: ClassVar[tuple[str, str, str]]

    hidden: int
    heads: int
    head_size: int
    width: int  # of the MLP
    depth: int
    side: int  # of a patch, in pixels
    merge: int  # A token is a square with so many patches on a side.
    output: int  # the language model's hidden size
    theta: float
    most_tokens: int
    colours: tuple[tuple[float, ...], tuple[float, ...]]  # each one's mean and deviation, on a scale from 0 to 1
    rope_axes: tuple[int, ...] = ()  # For each pair of the language model's RoPE: 0 for time, 1 for row, 2 for column.
    looks_ahead: bool = False  # In layers with a window, an image's tokens also see its later ones.

    @abc.abstractmethod
    def grid(self, height: int, width: int) -> Grid:
        """For an image of so many pixels."""

    @abc.abstractmethod
    def weights(self) -> Tree:
        """Under "first", "layers" and "last"."""

    @abc.abstractmethod
    def table_entries(self, places: np.ndarray, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `entries` and `shares` of `Patches`, in an image with `extent` rows and columns of patches."""

    @abc.abstractmethod
    def embed_pixels(self, weights: Tree, pixels: jax.Array) -> jax.Array:
        """From normalised `[t, side, side, 3]` to float32 `[t, hidden]`."""

    @abc.abstractmethod
    def project(self, weights: Tree, x: jax.Array, places: jax.Array) -> tuple[jax.Array, ...]:
        """A layer's scaled queries, its keys and its values: float32 `[t, h, d]`."""

    @abc.abstractmethod
    def finish_layer(self, weights: Tree, x: jax.Array, attended: jax.Array) -> jax.Array:
        """The rest of a layer, from attention's result `[t, h * d]`."""

    @abc.abstractmethod
    def to_tokens(self, weights: Tree, x: jax.Array) -> jax.Array:
        """From the last layer's output to `[tokens, output]`."""

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.side * self.merge

    @property
    def block_tokens(self) -> int:
        """Chosen so that the largest image divides into equal blocks with little padding."""
        blocks = math.ceil(self.most_tokens * self.merge**2 / _BLOCK_PATCHES)
        return math.ceil(self.most_tokens / blocks / 8) * 8

    @property
    def block_patches(self) -> int:
        return self.block_tokens * self.merge**2

    def nbytes(self, dtype: np.dtype) -> int:
        return sum(weight.nbytes(dtype) for weight in jax.tree.leaves(self.weights()))

    def scratch_bytes(self, max_context: int, dtype: np.dtype) -> int:
        """An upper bound on an image's device memory. The weights are uploaded one layer at a time."""
        weights, block, columns = self.weights(), self.block_patches, self.heads * self.head_size
        parts = weights["first"], weights["layers"][0], weights["last"]
        visiting = max(sum(weight.size for weight in jax.tree.leaves(part)) for part in parts) * (dtype.itemsize + 4)
        blocks = math.ceil(min(self.most_tokens, max_context) / self.block_tokens) + 2
        held = blocks * block * (4 * self.hidden + 3 * columns * dtype.itemsize)
        return visiting + held + 4 * block * max(_SCORE_COPIES * self.heads * block, _MLP_COPIES * self.width)

    def blocks(self, pixels: np.ndarray) -> list[Patches]:
        """Cuts up uint8 `[height, width, 3]`, which is whole tokens. The last block is padded."""
        side, merge, block = self.side, self.merge, self.block_patches
        extent = np.array(pixels.shape[:2]) // side
        places = np.indices(extent, np.int32).reshape(2, extent[0] // merge, merge, -1, merge)
        places = places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        squares = pixels.reshape(extent[0], side, extent[1], side, 3)[places[:, 0], :, places[:, 1]]
        entries, shares = self.table_entries(places, extent)
        whole = squares, places, entries.astype(np.int32), shares.astype(np.float32)
        padded = [np.pad(array, [(0, -len(array) % block)] + [(0, 0)] * (array.ndim - 1)) for array in whole]
        return [Patches._make(array[first:][:block] for array in padded) for first in range(0, len(places), block)]

    def embed(self, weights: Tree, patches: Patches) -> jax.Array:
        mean, deviation = (np.array(own, np.float32)[None, None, None] for own in self.colours)
        x = self.embed_pixels(weights, (patches.pixels.astype(jnp.float32) / 255 - mean) / deviation)
        table = weights["positions"].reshape(-1, self.hidden)
        return x + (table[patches.entries].astype(jnp.float32) * patches.shares[..., None]).sum(axis=1)

    def turn(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """RoPE along one axis of the image, on `[t, h, head_size // 2]`."""
        pairs = self.head_size // 4
        return Rope(tuple(self.theta ** -(np.arange(pairs) / pairs)))(x, positions)


def nothing_attended(queries: Any) -> Attended:
    column = (*queries.shape[:2], 1)
    peak = jnp.full(column, -jnp.inf, jnp.float32)
    return Attended(peak, jnp.zeros(column, jnp.float32), jnp.zeros(queries.shape, jnp.float32))


def attend(so_far: Attended, queries: jax.Array, keys: jax.Array, values: jax.Array, count: jax.Array) -> Attended:
    """Adds a block of keys `[h, t, d]`, of which the first `count` are real."""
    scores = _product("htd,hsd->hts", queries, keys)
    scores = jnp.where(jnp.arange(keys.shape[1])[None, None] < count, scores, -jnp.inf)
    peak = jnp.maximum(so_far.peak, scores.max(axis=-1, keepdims=True))
    weights, kept = jnp.exp(scores - peak), jnp.exp(so_far.peak - peak)
    total = so_far.total * kept + weights.sum(axis=-1, keepdims=True)
    return Attended(peak, total, so_far.sums * kept + _product("hts,hsd->htd", weights, values))


def dense(x: jax.Array, matrix: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    y = _product("ti,oi->to", x, matrix.reshape(len(matrix), -1))
    return y if bias is None else y + bias[None]


def _product(axes: str, x: jax.Array, other: jax.Array) -> jax.Array:
    """Both factors have the dtype of `other`, and the sums are float32."""
    precision = precision_for(other.dtype)
    return jnp.einsum(axes, x.astype(other.dtype), other, precision=precision, preferred_element_type=jnp.float32)


def head_size(config: Config, size: int) -> int:
    if size % 4 or not size:
        raise config.error("hidden_size", "divided among heads that are a multiple of 4, for RoPE along two axes")
    return size


def read_colours(processor: Config, normalizes: bool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """It also refuses a processor that resizes or scales in another way than the published ones."""
    for key, value in (("do_resize", True), ("do_rescale", True), ("resample", 3)):  # Pillow's number for bicubic
        processor.require(key, value)
    if not math.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
        raise processor.error("rescale_factor", "1/255")
    if not processor.flag("do_normalize", normalizes):
        return (0.0,) * 3, (1.0,) * 3

    def three(key: str) -> tuple[float, ...]:
        values = processor.value(key) or [0.5] * 3
        if not isinstance(values, list) or len(values) != 3 or any(type(own) not in (int, float) for own in values):
            raise processor.error(key, "a list of three numbers")
        return tuple(map(float, values))

    return three("image_mean"), three("image_std")
