"""Inkling's attention inputs. It has no RoPE: each query makes a bias for every distance to a key instead."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, on_tokens

_GPU_SIZE, _GPU_RELATIVE_SIZE = 128, 16
_EPSILON = 1e-6


class RelativeWeights(NamedTuple):
    query_scale: Any  # [heads, size]
    relative_scale: Any  # [heads, relative_size]
    table: Any  # [relative_size, reach]


@dataclasses.dataclass(frozen=True)
class RelativeHeads:
    """A head's biases are its short relative vector times the table."""

    count: int
    kv_heads: int
    size: int
    relative_size: int
    reach: int  # Keys that lie further back have no bias.
    longest: float  # A longer query or key is shortened to this.
    longest_relative: float
    # Queries and relative vectors are multiplied by `1 + growth * log(tokens / floor)`, once the tokens are that many.
    growth: float = 0.0
    floor: int = 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The columns of the queries' projection: queries, gates, relative vectors and sinks."""
        return tuple(self.count * size for size in (self.size, self.size, self.relative_size, 1))


def reference(
    heads: RelativeHeads,
    weights: RelativeWeights,
    own: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def grown(rows: jax.Array, tokens: jax.Array, scale: jax.Array, longest: float) -> jax.Array:
        vectors = _shortened(rows.reshape(-1, *scale.shape) * scale[None].astype(jnp.float32), longest)
        return vectors * (1 + heads.growth * jnp.log(jnp.maximum(tokens / heads.floor, 1)))[..., None]

    def of_heads(queries: jax.Array, keys: jax.Array, tokens: jax.Array) -> jax.Array:
        queries = grown(queries, tokens, weights.query_scale, heads.longest)
        keys = _shortened(keys.reshape(len(keys), -1, heads.size), heads.longest)
        return jnp.concatenate([queries, keys], axis=1).reshape(len(keys), -1)

    def biases_of(relative: jax.Array, tokens: jax.Array) -> jax.Array:
        relative = grown(relative, tokens, weights.relative_scale, heads.longest_relative)
        return _times_table(relative, weights.table.astype(jnp.float32)).reshape(len(relative), -1)

    queries, gates, relative, sinks, _ = jnp.split(own, np.cumsum(heads.widths), axis=-1)
    tokens = (positions[..., None] + 1).astype(jnp.float32)
    projected = jnp.concatenate([on_tokens(of_heads, queries, keys, tokens), values, gates], axis=-1)
    return projected, sinks, on_tokens(biases_of, relative, tokens).reshape(*sinks.shape, heads.reach)


def supports(runtime: Runtime, heads: RelativeHeads, tokens: int) -> bool:
    """For a prompt, XLA is the quicker."""
    return (
        runtime.gpu and tokens <= DECODE_ROWS and heads.size == _GPU_SIZE and heads.relative_size <= _GPU_RELATIVE_SIZE
    )


def relative_heads(
    heads: RelativeHeads,
    weights: RelativeWeights,
    own: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array,
    runtime: Runtime,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes the queries' projection, the keys and the values, all float32 `[batch, tokens, ...]`.

    Returns queries, keys, values and gates side by side for `qkv_to_cache`, and the sinks and biases for `attention`.
    """
    if not supports(runtime, heads, positions.size):
        return reference(heads, weights, own, keys, values, positions)
    width = 2 * (heads.count + heads.kv_heads) * heads.size
    columns = {"projected": (width,), "sinks": (heads.count,), "biases": (heads.count, heads.reach)}
    found = runtime.call(
        "relative_heads",
        inputs={"own": own, "keys": keys, "values": values},
        early={"positions": positions},
        weights=weights._asdict(),
        results={
            name: jax.ShapeDtypeStruct((*positions.shape, *shape), jnp.float32) for name, shape in columns.items()
        },
        longest=float(heads.longest),
        longest_relative=float(heads.longest_relative),
        epsilon=_EPSILON,
        growth=float(heads.growth),
        floor=heads.floor,
    )
    return found["projected"], found["sinks"], found["biases"]


@jax.custom_jvp
def _times_table(relative: jax.Array, table: jax.Array) -> jax.Array:
    """`relative @ table`, term by term, since cuBLAS does not promise a row the same bits in every place."""
    first, *others = (relative[..., index, None] * table[None, None, index] for index in range(len(table)))
    return sum(others, first)


@_times_table.defjvp
def _times_table_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """Gradients take plain products. Those of the terms would each hold an array of the result's size."""
    (relative, table), (d_relative, d_table) = primals, tangents
    product = functools.partial(jnp.matmul, precision="highest")
    return _times_table(relative, table), product(d_relative, table) + product(relative, d_table)


def _shortened(vectors: jax.Array, longest: float) -> jax.Array:
    """The floor under the root keeps a zero vector's gradient finite."""
    length = jnp.sqrt(jnp.maximum((vectors * vectors).sum(axis=-1, keepdims=True), 1e-30))
    return vectors * jnp.minimum(longest / (length + _EPSILON), 1)
