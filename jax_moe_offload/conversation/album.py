"""A conversation's images. In a message's text, each is a *mark*: a placeholder that the chat template passes through.

So an image can be wherever a template shows text, as in a tool's result, and no template needs to know of images.

An image that cannot be used is refused in a user's message. In a tool's result it becomes a note that tells the model
why: an agent keeps that result in its history, so a refusal would fail every later request too.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.engine.images import PlacedImage
from jax_moe_offload.errors import PromptTooLongError
from jax_moe_offload.models.vision.tower import Tower

if TYPE_CHECKING:
    from jax_moe_offload.conversation.pictures import Picture

MOST_IMAGES = 256  # in a conversation's user messages, and as many again in its tools' results
# A mark holds the image's digest and its number of tokens. No valid text has a lone surrogate, so none can spell one.
MARK = re.compile("\udbfe([0-9a-f]+):([0-9]+)\udbfe")
IMAGE_ID = 2**31 - 1  # stands for an image's tokens, since a model may itself write the vocabulary's placeholder
_NOTE = "[An image was left out here, because {}.]"
UNSEEN = _NOTE.format("this model cannot see images")
TOO_OLD = _NOTE.format(f"the tools' results have more than {MOST_IMAGES} images, and it is among the oldest")
_DROPPED_AT_ONCE = MOST_IMAGES // 2  # Each drop changes the prompt near its start, so the model reads it all again.
_NO_ENCODER = (
    "this model cannot see; give only text, or load a model with its image encoder: Qwen3.5, Qwen3.8-Flash-Next or"
    " Gemma 4, and for a GGUF its mmproj"
)


class Album:
    def __init__(self, tower: Tower | None = None, blindness: str = _NO_ENCODER) -> None:
        """Without a `tower` it refuses images, for the reason in `blindness`."""
        self._tower, self._blindness, self._user_images = tower, blindness, 0
        self._pictures: dict[str, Picture] = {}  # by digest

    def add(self, field: str, source: object, role: str) -> str:
        """Returns the image's mark, or a note in its place. It reads only the image's header."""
        if self._tower is None and role == "tool":
            return UNSEEN
        if self._tower is None:
            raise ValueError(f"{field} is an image, and {self._blindness}")
        if role not in ("user", "tool"):
            raise ValueError(f"{field} is an image in the {role}'s message; give it in a user's or a tool's")
        self._user_images += role == "user"
        if self._user_images > MOST_IMAGES:
            raise PromptTooLongError(
                f"{field} is past the limit of {MOST_IMAGES} images in the user's messages; give fewer"
            )
        from jax_moe_offload.conversation.pictures import Picture, UnusableImage  # Most programs never need Pillow.

        try:
            picture = Picture.of(field, source)
        except UnusableImage as error:
            if role == "user":
                raise
            return _NOTE.format(f"it {error.problem}")
        self._pictures[picture.digest.hex()] = picture
        rows, columns = self._tower.grid(*sorted(picture.size))  # The count is the same whichever way up it is.
        return f"\udbfe{picture.digest.hex()}:{rows * columns}\udbfe"

    def without_unusable(self, results: Sequence[str]) -> list[str]:
        """Takes the texts of all tools' results, oldest first, and replaces some of their marks with notes.

        Those are the oldest past `MOST_IMAGES`, and of the rest any that fails to decode.
        """
        if not self._pictures:
            return list(results)
        from jax_moe_offload.conversation.pictures import UnusableImage

        surplus = sum(len(MARK.findall(text)) for text in results) - MOST_IMAGES
        dropped, numbers = math.ceil(surplus / _DROPPED_AT_ONCE) * _DROPPED_AT_ONCE, itertools.count()

        def shown(mark: re.Match[str]) -> str:
            cancellation_point()
            if next(numbers) < dropped:
                return TOO_OLD
            try:
                self._pictures[mark[1]].upright_size()
            except UnusableImage as error:
                return _NOTE.format(f"it {error.problem}")
            return mark[0]

        return [MARK.sub(shown, text) for text in results]

    def place(self, text: str, ids: list[int]) -> tuple[PlacedImage, ...]:
        """Finds each image of a rendered prompt among its `ids`. It raises for one that is damaged."""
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
