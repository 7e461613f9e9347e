"""Turns the images of admitted prompts into embeddings, one image at a time and in turns with decode.

The encoder's weights stay in RAM. One layer's are on the device at a time, in the scratch that a prompt borrows.
"""

import collections
import concurrent.futures
import time
from collections.abc import Generator, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jax_moe_offload.engine.compiler import submit
from jax_moe_offload.engine.images import PlacedImage, overlapping
from jax_moe_offload.engine.programs import Key, Programs
from jax_moe_offload.engine.sequence import Sequence
from jax_moe_offload.engine.span import TURN_SECONDS
from jax_moe_offload.models.weights import Tree

# RAM for the latest images' embeddings. A conversation's next turn often reads the end of its last image again.
KEPT_BYTES = 256 << 20


class EncodingError(Exception):
    """One sequence's image could not be encoded. The encoder touches no shared state, so the others can go on."""

    def __init__(self, sequence: Sequence, image: PlacedImage, cause: Exception) -> None:
        number, reason = sequence.request.images.index(image) + 1, f"{type(cause).__name__}: {cause}".rstrip(": ")
        super().__init__(f"image {number} of the prompt could not be encoded: {reason}")
        self.sequence = sequence


class ImageEncoder:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._layout = programs, programs.layout
        self._kept: collections.OrderedDict[Hashable, np.ndarray] = collections.OrderedDict()
        self._under_way: tuple[Sequence, PlacedImage, Generator[None, None, np.ndarray]] | None = None

    def unencoded(self, sequence: Sequence) -> PlacedImage | None:
        """The first image that the sequence's next span may need and that has no embeddings yet.

        On the way, it gives the sequence those that are kept. Later images wait, since all of a long prompt's could
        take gigabytes.
        """
        for image in overlapping(sequence.request.images, sequence.prefilled, sequence.prefilled + self._layout.span):
            if image.start not in sequence.embeddings:
                if image.identity not in self._kept:
                    return image
                self._kept.move_to_end(image.identity)
                sequence.embeddings[image.start] = self._kept[image.identity]
        return None

    def take_turn(self, waiting: Sequence) -> bool:
        """Goes on with the image under way, or else begins one of `waiting`. Returns whether that image is done."""
        if self._under_way is None:
            image = self.unencoded(waiting)
            assert image is not None
            self._under_way = waiting, image, self._encode(image)
        (sequence, image, steps), deadline = self._under_way, time.perf_counter() + TURN_SECONDS
        try:
            while time.perf_counter() < deadline:
                next(steps)
        except StopIteration as end:
            self._under_way = None
            sequence.embeddings[image.start] = self._kept[image.identity] = end.value
            while sum(own.nbytes for own in self._kept.values()) > KEPT_BYTES:
                self._kept.popitem(last=False)
        except Exception as error:
            raise EncodingError(sequence, image, error) from error
        return self._under_way is None

    def drop(self, sequence: Sequence) -> None:
        sequence.embeddings.clear()
        if self._under_way is not None and self._under_way[0] is sequence:
            self._under_way = None

    def _encode(self, image: PlacedImage) -> Generator[None, None, np.ndarray]:
        """Returns the image's embeddings. It yields where a turn may end, and only once the device has caught up."""
        tower, model = self._programs.decoder.vision, self._programs.model
        assert tower is not None
        threads = concurrent.futures.ThreadPoolExecutor(1, "moe-image")  # A photo takes many turns to decode.
        decoding = submit(threads, lambda: tower.blocks(image.pixels()))
        threads.shutdown(wait=False)
        while concurrent.futures.wait([decoding], TURN_SECONDS).not_done:
            yield
        blocks, replicate, tokens = decoding.result(), model.pool.replicate, image.end - image.start

        xs = self._for_each("embed_patches", model.vision_weights["first"], blocks)
        places = replicate([block.places for block in blocks])
        counts = replicate(list(np.arange(tokens * tower.merge**2, 0, -tower.block_patches, dtype=np.int32)))
        for layer in model.vision_weights["layers"]:
            yield from self._run_layer(replicate(layer), xs, places, counts)
        return np.concatenate(self._for_each("merge_patches", model.vision_weights["last"], xs))[:tokens]

    def _for_each(self, name: str, weights: Tree, blocks: list[Any]) -> list[jax.Array]:
        on_device = self._programs.model.pool.replicate(weights)
        return [self._programs[Key(name)](on_device, block).block_until_ready() for block in blocks]

    def _run_layer(self, weights: Tree, xs: list[Any], places: list[Any], counts: list[Any]) -> Iterator[None]:
        """Updates `xs`. `counts` are the patches from each block's first to the image's end."""
        programs, projected = self._programs, []
        for x, own in zip(xs, places, strict=True):
            projected.append(jax.block_until_ready(programs[Key("project_patches")](weights, x, own)))
            yield
        for index, (queries, _, _) in enumerate(projected):
            attended = programs[Key("start_attending")]()
            for (_, keys, values), count in zip(projected, counts, strict=True):
                attended = programs[Key("attend_patches")](attended, queries, keys, values, count)
            xs[index] = programs[Key("finish_patches")](weights, xs[index], attended).block_until_ready()
            yield
