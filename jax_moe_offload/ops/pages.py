"""The pages of a KV cache. A layer's part of one is `[planes, rows, columns]`; a plane is one head's keys or values.

Shared pages lie outside XLA's arrays, so only native operations touch them. One that writes takes their `Directory` as
state and returns it unchanged, which is what makes XLA run the reads after it.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import on_tokens

PAGE_TOKENS = core.PAGE_TOKENS
PAGE_ALIGNMENT = 256
BLOCK = 64  # columns that share a scale in an int8 cache. The GPU's kernels take no other size.


def check_kv_dtype(kv_dtype: str | None) -> None:
    if kv_dtype not in (None, "int8"):
        raise ValueError(f'kv_dtype={kv_dtype!r} is not a format of the KV cache; give "int8", or leave it out')


def block_for(kv_dtype: str | None, *widths: int) -> int:
    """The `PageFormat.block` of rows whose parts have these widths. No block lies across two."""
    check_kv_dtype(kv_dtype)
    return math.gcd(BLOCK, *widths) if kv_dtype else 0


@dataclasses.dataclass(frozen=True)
class PageFormat:
    """ffi/workers/pages.h is the other side."""

    planes: int
    columns: int
    dtype: np.dtype  # the model's
    rows: int = PAGE_TOKENS
    # If not zero, entries are int8, this many columns share a bfloat16 scale, and keys are stored after `rotate`.
    block: int = 0

    @property
    def row_bytes(self) -> tuple[int, ...]:
        """The bytes of one row's entries, and of any scales. A plane holds all its entries, and then all its scales."""
        return (self.columns, 2 * self.columns // self.block) if self.block else (self.columns * self.dtype.itemsize,)

    @property
    def plane_bytes(self) -> int:
        return self.rows * sum(self.row_bytes)

    def numbers(self) -> tuple[int, ...]:
        dtype = core.DType[self.dtype.name].value
        return self.planes, self.rows, self.columns, dtype, self.block, self.row_bytes[0], self.plane_bytes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Directory:
    """Where one layer's part of each page lies on this device.

    Nothing is read or written through the entry of a page that holds no token of the sequence at hand. Beyond that
    sequence's end, a page may hold any bytes.
    """

    addresses: Any  # uint32 [pages, 2]: the low and the high word of a multiple of PAGE_ALIGNMENT; zero if unused
    format: PageFormat = dataclasses.field(metadata={"static": True})

    @classmethod
    def shape(cls, pages: int, format: PageFormat) -> Self:
        return cls(jax.ShapeDtypeStruct((pages, 2), np.uint32), format)

    @property
    def page_bytes(self) -> int:
        """A multiple of PAGE_ALIGNMENT, so that the layers' parts can follow each other."""
        return -(-self.format.planes * self.format.plane_bytes // PAGE_ALIGNMENT) * PAGE_ALIGNMENT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PageArray:
    """Pages that lie one after another in an array of XLA's, as a window's ring does."""

    words: Any  # uint16 [..., pages, planes, plane_bytes // 2]
    format: PageFormat = dataclasses.field(metadata={"static": True})

    @classmethod
    def shape(cls, *leading: int, format: PageFormat) -> Self:
        return cls(jax.ShapeDtypeStruct((*leading, format.planes, format.plane_bytes // 2), np.uint16), format)


Pages = Directory | PageArray


def operand(pages: Pages) -> jax.Array:
    """The array that a native operation takes. It also takes `describe(pages)`, as an attribute of the same name."""
    return pages.addresses if isinstance(pages, Directory) else pages.words


def describe(pages: Pages) -> np.ndarray:
    return np.array([isinstance(pages, Directory), *pages.format.numbers()], np.int32)


def after_write(pages: Pages, state: jax.Array) -> Pages:
    return type(pages)(state, pages.format)


class PageTable(NamedTuple):
    """Where the tokens of one call, and those before them, lie in the pages.

    A call of whole sequences needs no cache. Its table is None, and its own entries stand for the pages.
    """

    table: Any  # int32 [batch, n]: a sequence's page `p` is entry `p % n`, so a short table is a ring
    positions: jax.Array  # int32 [batch, tokens]: consecutive in each sequence
    mask: jax.Array  # bool [batch, tokens]: False for padding, which follows a sequence's real tokens
    offsets: Any = None  # int32 [batch], in a step with drafts: see `ops.drafts.Drafts`
    rope_offsets: Any = None  # int32 [batch, tokens, 1 or pairs]: RoPE turns by the positions plus these

    def slots(self) -> jax.Array:
        """Each token's slot, or -1 for padding."""
        return jnp.where(self.mask, jax.vmap(slots_at)(self.table, self.positions), -1)

    def counts(self) -> jax.Array:
        return self.mask.sum(axis=1, dtype=jnp.int32)


def block_of(pages: Any) -> int:
    """The pages' `PageFormat.block`, or zero in a pass with no cache."""
    return pages.format.block if isinstance(pages, Pages) else 0


def rotate(x: jax.Array, block: int) -> jax.Array:
    """The Hadamard transform of each block of columns of `[..., heads, columns]`, in float32. It is its own inverse.

    Applied to queries and keys alike, it leaves their products as they were. It spreads a key's few large columns over
    their blocks, whose other columns would otherwise be left with a handful of codes.
    """

    def transform(rows: jax.Array) -> jax.Array:
        mixed = rows.astype(jnp.float32)
        for step in range(block.bit_length() - 1):
            low, high = jnp.split(mixed.reshape(-1, 2 << step), 2, axis=1)
            mixed = jnp.concatenate([low + high, low - high], axis=1)
        return mixed.reshape(rows.shape) * block**-0.5

    return on_tokens(transform, x.reshape(*x.shape[:-2], -1)).reshape(x.shape) if block else x


def slots_at(table: jax.Array, positions: jax.Array) -> jax.Array:
    """For one sequence: `page * PAGE_TOKENS + offset`."""
    pages = table.at[positions // PAGE_TOKENS % len(table)].get(mode="clip")
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS


def write_rows(pages: Pages, slots: jax.Array, rows: jax.Array, runtime: Runtime) -> Pages:
    """Stores `rows` `[..., planes, columns]` at `slots` `[...]`, each `page * format.rows + row` or -1 to skip."""
    inputs = {"slots": slots.ravel(), "rows": rows.astype(jnp.float32)}
    found = runtime.call("write_rows", inputs=inputs, state={"pages": operand(pages)}, pages=describe(pages))
    return after_write(pages, found["pages"])


def read_rows(pages: Pages, slots: jax.Array, runtime: Runtime) -> jax.Array:
    """Float32 `[*slots.shape, planes, columns]`, with zeros for a slot of -1. `vmap` may map the slots."""

    @jax.custom_batching.custom_vmap
    def read(handle: jax.Array, array: jax.Array, slots: jax.Array) -> jax.Array:
        rows = jax.ShapeDtypeStruct((*slots.shape, pages.format.planes, pages.format.columns), jnp.float32)
        inputs = {"pages": array, "slots": slots.ravel()}
        own = dataclasses.replace(runtime, handle=handle)
        return own.call("read_rows", inputs=inputs, results={"rows": rows}, pages=describe(pages))["rows"]

    read.def_vmap(lambda _size, _mapped, *arrays: (read(*arrays), True))
    return read(runtime.handle, operand(pages), slots)


def write_entries(pages: Any, entries: jax.Array, where: PageTable, dtype: np.dtype, runtime: Runtime) -> Any:
    """Stores the real tokens' entries `[batch, tokens, planes, columns]`. With no cache, returns them in `dtype`."""
    return entries.astype(dtype) if where.table is None else write_rows(pages, where.slots(), entries, runtime)
