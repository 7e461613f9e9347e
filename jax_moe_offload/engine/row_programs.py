"""The programs that set up the state: rows, snapshots and the addresses of pages."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.engine.compiler import Source
from jax_moe_offload.engine.layout import directories
from jax_moe_offload.engine.parcel import parcel_shape, unpack
from jax_moe_offload.engine.served import Key, Served, one_row
from jax_moe_offload.engine.state import integers
from jax_moe_offload.models.blocks.row_state import rows_of
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.route import OWN_CHOICE


def _allocate(served: Served, key: Key) -> Source:
    def allocate() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), served.shapes)

    return Source(allocate, ())


def _start_row(served: Served, key: Key) -> Source:
    """Sets a row's cursor and settings. The counts and the bias are megabytes of zeros, so they are not sent."""
    cursors, settings = by_row = served.shapes.cursors, served.shapes.settings
    return _from_parcel(by_row, (cursors._replace(counts=None), settings._replace(bias=None)))


def _set_bias(served: Served, key: Key) -> Source:
    bias = served.shapes.settings.bias
    return _from_parcel(bias, bias)


def _set_table(served: Served, key: Key) -> Source:
    """Sets a row's table. Only with `routing` does the host send forced choices."""
    tables = served.shapes.tables
    return _from_parcel(tables, tables if key.routing else tables._replace(choices=None), OWN_CHOICE)


def _from_parcel(by_row: Any, sent: Any, otherwise: int = 0) -> Source:
    """A program that sets one row of the arrays `by_row`, from a parcel with the row's number and its values.

    The arrays that are None in `sent` are not in the parcel, and get `otherwise`.
    """

    def set_row(arrays: Any, parcel: jax.Array) -> Any:
        row, values = unpack(parcel, contents)
        return jax.tree.map(lambda array, own: array.at[row].set(otherwise if own is None else own), arrays, values)

    contents = integers(), one_row(sent)
    return Source(set_row, (by_row, parcel_shape(contents)), donated=(0,))


def _read_segment(served: Served, key: Key) -> Source:
    def read_segment(states: Tree, place: jax.Array) -> Tree:
        return jax.tree.map(lambda array: array[place], states)

    shapes = served.snapshot_shapes[key.layer : key.layer + key.size]
    return Source(read_segment, (rows_of(shapes, served.segments), integers()), to_host=True)


def _set_addresses(served: Served, key: Key) -> Source:
    def set_addresses(paged: Tree, pages: jax.Array) -> Tree:
        def after(offset: int) -> jax.Array:
            low = pages[:, 0] + np.uint32(offset)
            words = jnp.stack([low, pages[:, 1] + (low < pages[:, 0])], axis=1)
            return jnp.where(pages.any(axis=1, keepdims=True), words, 0)

        offsets = itertools.accumulate((own.page_bytes for own in directories(served.shapes.cache)), initial=0)
        return jax.tree.map(lambda _: after(next(offsets)), paged)

    paged = [layer.paged for layer in served.shapes.cache]
    return Source(
        set_addresses, (paged, jax.ShapeDtypeStruct((served.layout.directory_pages, 2), np.uint32)), donated=(0,)
    )


def _set_batch(served: Served, key: Key) -> Source:
    def set_batch(_batch: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.copy(rows)

    return Source(set_batch, (served.shapes.batch, served.shapes.batch), donated=(0,))


SOURCES = {
    "allocate": _allocate,
    "start_row": _start_row,
    "set_table": _set_table,
    "set_bias": _set_bias,
    "read_segment": _read_segment,
    "set_addresses": _set_addresses,
    "set_batch": _set_batch,
}
