"""A conversation's images. In a message's text each is a *mark*, which goes through the chat template like any word.

So an image can be wherever a template shows text, as in a tool's result, and no template needs to know of images.
"""

import functools
import re
from typing import TYPE_CHECKING

import numpy as np

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.engine.images import PlacedImage
from jax_moe_offload.models.vision.tower import Tower

if TYPE_CHECKING:
    from jax_moe_offload.conversation.pictures import Picture

MOST_IMAGES = 256
UNSEEN = "[An image was left out here, because this model cannot see images.]"
MARK = re.compile("\udbfe([0-9a-f]+):([0-9]+)\udbfe")  # its digest and its tokens. No valid text has a lone surrogate.
IMAGE_ID = 2**31 - 1  # stands for an image's tokens, since a model may itself write the vocabulary's placeholder
_NO_ENCODER = (
    "this model cannot see; give only text, or load a model with its image encoder: Qwen3.5, Qwen3.8-Flash-Next or"
    " Gemma 4, and for a GGUF its mmproj"
)


class Album:
    def __init__(self, tower: Tower | None = None, blindness: str = _NO_ENCODER) -> None:
        """Without a `tower` it refuses images, for the reason in `blindness`."""
        self._tower, self._blindness, self._count = tower, blindness, 0
        self._pictures: dict[str, Picture] = {}

    def __bool__(self) -> bool:
        return bool(self._pictures)

    def add(self, field: str, source: object, role: str) -> str:
        """Returns the text that stands for the image.

        A client cannot take a tool's result out of its history, so there an image that the model cannot see is a note.
        """
        if self._tower is None and role == "tool":
            return UNSEEN
        if self._tower is None:
            raise ValueError(f"{field} is an image, and {self._blindness}")
        if role not in ("user", "tool"):
            raise ValueError(f"{field} is an image in the {role}'s message; give it in a user's or a tool's")
        self._count += 1
        if self._count > MOST_IMAGES:
            raise ValueError(f"{field} is past the limit of {MOST_IMAGES} images in a conversation; give fewer")
        from jax_moe_offload.conversation.pictures import Picture  # Most programs never need Pillow.

        picture = Picture.of(field, source)
        self._pictures[picture.digest.hex()] = picture
        rows, columns = self._tower.grid(*sorted(picture.size))  # The count is the same whichever way up it is.
        return f"\udbfe{picture.digest.hex()}:{rows * columns}\udbfe"

    def place(self, text: str, ids: list[int]) -> tuple[PlacedImage, ...]:
        """The images of a rendered prompt. It raises for one that is damaged."""
        assert self._tower is not None
        starts = np.flatnonzero(np.diff(np.array([0, *ids]) == IMAGE_ID))[::2].tolist()
        placed, token = [], self._tower.token_side
        for start, (digest, _) in zip(starts, MARK.findall(text), strict=True):
            cancellation_point()
            picture = self._pictures[digest]
            width, height = picture.upright_size()
            rows, columns = self._tower.grid(*sorted(picture.size))[:: 1 if height <= width else -1]
            pixels = functools.partial(picture.pixels, rows * token, columns * token)
            placed.append(PlacedImage(start, rows, columns, picture.digest, self._tower.looks_ahead, pixels))
        return tuple(placed)
