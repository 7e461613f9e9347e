"""The few shapes that get compiled. They follow from lengths alone, never from the budget."""

from typing import NamedTuple

CHUNK_SIZES = (16, 64, 128, 256, 512, 1024, 2048)


class Chunk(NamedTuple):
    """A run of a prompt that goes through the model at once."""

    start: int
    size: int  # with its padding
    context: int  # how much of the cache its attention reads


def prompt_chunks(length: int, max_context: int) -> list[Chunk]:
    chunks = []
    for start in range(0, length, CHUNK_SIZES[-1]):
        size = chunk_size(length - start)
        chunks.append(Chunk(start, size, min(_round_up(start + size, CHUNK_SIZES[0], 2), max_context)))
    return chunks


def chunk_size(tokens: int) -> int:
    """The size of the first chunk of so many tokens."""
    return next((size for size in CHUNK_SIZES if size >= tokens), CHUNK_SIZES[-1])


def decode_context(position: int, max_context: int) -> int:
    """How much of the cache the step at `position` reads. It grows fourfold, as each size is one more compilation."""
    return min(_round_up(position + 1, 256, 4), max_context)


def _round_up(count: int, size: int, growth: int) -> int:
    while size < count:
        size *= growth
    return size
