"""The few shapes that get compiled. They follow from lengths alone, never from the budget."""

from typing import NamedTuple

CHUNK_SIZES = (16, 64, 128, 256, 512, 1024, 2048)
MOST_SEQUENCES = CHUNK_SIZES[-1] // CHUNK_SIZES[0]  # in a batch


class Chunk(NamedTuple):
    """A run of a prompt that goes through the model at once."""

    start: int
    size: int  # with its padding
    context: int  # how much of the cache its attention reads


def prompt_chunks(length: int, capacity: int, batch: int = 1, cached: int = 0) -> list[Chunk]:
    """Covers the tokens from `cached` to `length`, in a cache of `capacity` tokens a sequence."""
    chunks = []
    for start in range(cached, length, chunk_size(CHUNK_SIZES[-1], batch)):
        size = chunk_size(length - start, batch)
        # A chat's turns start anywhere, so they take decode's coarser sizes and seldom compile.
        context = decode_context(start + size - 1, capacity) if cached else _round_up(start + size, CHUNK_SIZES[0], 2)
        chunks.append(Chunk(start, size, min(context, capacity)))
    return chunks


def chunk_size(tokens: int, batch: int = 1) -> int:
    """The size of the first chunk of so many tokens. The sequences of a batch share the largest."""
    sizes = [size for size in CHUNK_SIZES if size * batch <= CHUNK_SIZES[-1]]
    return next((size for size in sizes if size >= tokens), sizes[-1])


def decode_context(position: int, capacity: int) -> int:
    """How much of the cache the step at `position` reads. It grows fourfold, as each size is one more compilation."""
    return min(_round_up(position + 1, 256, 4), capacity)


def cache_capacity(batch: int, positions: int, max_context: int) -> int:
    """The cache's tokens for each sequence. A batch takes only what it needs, so that more sequences fit."""
    return max_context if batch == 1 else min(_round_up(positions, 64, 2), max_context)


def _round_up(count: int, size: int, growth: int) -> int:
    while size < count:
        size *= growth
    return size
