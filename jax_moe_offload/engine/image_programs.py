"""The programs that encode an image, and the one that puts its tokens into a chunk."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.served import Key, Served
from jax_moe_offload.engine.state import integers
from jax_moe_offload.models.vision import tower
from jax_moe_offload.models.vision.tower import Attended
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.arrays import like
from jax_moe_offload.ops.pages import PAGE_TOKENS


class _BlockShapes:
    """The shapes of what one block of patches goes through."""

    def __init__(self, served: Served) -> None:
        assert served.decoder.vision is not None
        self.tower = own = served.decoder.vision
        self.weights = jax.tree.map(like, served.model.vision_weights)
        self.patches = jax.tree.map(like, own.blocks(np.zeros((own.token_side, own.token_side, 3), np.uint8))[0])
        self.x = jax.ShapeDtypeStruct((own.block_patches, own.hidden), np.float32)
        self.heads = jax.ShapeDtypeStruct((own.heads, own.block_patches, own.head_size), served.model.dtype)
        self.attended = jax.eval_shape(tower.nothing_attended, self.heads)


def _embed_patches(served: Served, key: Key) -> Source:
    block = _BlockShapes(served)
    return Source(block.tower.embed, (block.weights["first"], block.patches))


def _project_patches(served: Served, key: Key) -> Source:
    def project_patches(weights: Tree, x: jax.Array, places: jax.Array) -> list[jax.Array]:
        return [own.swapaxes(0, 1).astype(block.heads.dtype) for own in block.tower.project(weights, x, places)]

    block = _BlockShapes(served)
    return Source(project_patches, (block.weights["layers"][0], block.x, block.patches.places))


def _start_attending(served: Served, key: Key) -> Source:
    def start_attending() -> Attended:
        return tower.nothing_attended(_BlockShapes(served).heads)

    return Source(start_attending, ())


def _attend_patches(served: Served, key: Key) -> Source:
    block = _BlockShapes(served)
    return Source(tower.attend, (block.attended, *[block.heads] * 3, integers()), donated=(0,))


def _finish_patches(served: Served, key: Key) -> Source:
    def finish_patches(weights: Tree, x: jax.Array, attended: Attended) -> jax.Array:
        return block.tower.finish_layer(weights, x, (attended.sums / attended.total).swapaxes(0, 1).reshape(len(x), -1))

    block = _BlockShapes(served)
    return Source(finish_patches, (block.weights["layers"][0], block.x, block.attended), donated=(1,))


def _merge_patches(served: Served, key: Key) -> Source:
    def merge_patches(weights: Tree, x: jax.Array) -> jax.Array:
        return block.tower.to_tokens(weights, x).astype(block.heads.dtype)

    block = _BlockShapes(served)
    return Source(merge_patches, (block.weights["last"], block.x))


def _place_images(served: Served, key: Key) -> Source:
    def place_images(x: jax.Array, embeddings: jax.Array, is_image: jax.Array) -> jax.Array:
        return jnp.where(is_image[..., None], jnp.tile(embeddings.astype(x.dtype), served.decoder.streams), x)

    is_image = jax.ShapeDtypeStruct((served.segments, PAGE_TOKENS), np.bool_)
    return Source(place_images, (served.residual, served.expert_io.values, is_image), donated=(0,))


SOURCES = {
    "embed_patches": _embed_patches,
    "project_patches": _project_patches,
    "start_attending": _start_attending,
    "attend_patches": _attend_patches,
    "finish_patches": _finish_patches,
    "merge_patches": _merge_patches,
    "place_images": _place_images,
}
