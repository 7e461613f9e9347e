"""From the QKV projection of grouped-query attention to its queries and cache entries: the norms, the clip and RoPE."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import like
from jax_moe_offload.ops.norm import Norm, Residual, add_norm
from jax_moe_offload.ops.pages import BLOCK, PageTable, after_write, block_of, describe, operand, rotate, write_entries
from jax_moe_offload.ops.rope import Rope

Norms = tuple[jax.Array | None, jax.Array | None]  # the scales of queries and keys: as long as one head, or as all
Qkv = tuple[Any, jax.Array, jax.Array | None]  # the pages, and the queries and gates [batch, tokens, heads, size]


@dataclasses.dataclass(frozen=True)
class Heads:
    """A page's planes are each KV head's keys, and then their values."""

    count: int
    kv_heads: int
    size: int
    rope: Rope
    norm_epsilon: float = 0.0
    norm_offset: float = 0.0
    clip: float | None = None  # bounds queries, keys and values, after the norms
    gated: bool = False  # each head's query is followed by as many logits, whose sigmoids multiply its output
    normed_values: str | None = None  # Values are a norm without a scale, of the projected "values" or "keys".
    # The values' size, if it is less than a key's. The cache has zeros in the other columns.
    narrow_values: int | None = None
    value_scale: float = 1.0
    gate_columns: int = 0  # of gates that follow the values: one for each head, or for each of its columns

    @property
    def value_size(self) -> int:
        return self.narrow_values or self.size

    @property
    def widths(self) -> tuple[int, ...]:
        """The projection's columns: queries (with their gates), keys, values unless they are the keys, other gates."""
        values = 0 if self.normed_values == "keys" else self.kv_heads * self.value_size
        widths = (1 + self.gated) * self.count * self.size, self.kv_heads * self.size, values, self.gate_columns
        return tuple(filter(None, widths))


def reference(
    heads: Heads,
    norms: Norms,
    projected: jax.Array,
    pages: Any,
    where: PageTable,
    dtype: np.dtype,
    runtime: Runtime,
) -> Qkv:
    def normalize(x: jax.Array, scale: jax.Array | None, offset: float = heads.norm_offset) -> jax.Array:
        if scale is None:
            return x
        rows = Residual(x.reshape(-1, len(scale)))
        return add_norm(rows, Norm(scale, heads.norm_epsilon, offset), x.dtype, runtime)[1].reshape(x.shape)

    tokens, parts = projected.shape[:2], jnp.split(projected, np.cumsum(heads.widths), axis=2)
    queries, keys = (part.reshape(*tokens, -1, heads.size) for part in parts[:2])
    values = keys if heads.normed_values == "keys" else parts[2].reshape(*tokens, heads.kv_heads, -1)
    if heads.normed_values:
        values = normalize(values, jnp.ones(heads.size, dtype), 0.0)
    queries, gates = (queries[:, :, 0::2], queries[:, :, 1::2]) if heads.gated else (queries, None)
    if heads.gate_columns:
        gates = jnp.broadcast_to(parts[3].reshape(*tokens, heads.count, -1), queries.shape)
    queries, keys = normalize(queries, norms[0]), normalize(keys, norms[1])
    if heads.clip is not None:
        queries, keys, values = (jnp.clip(a, -heads.clip, heads.clip) for a in (queries, keys, values))
    queries, keys = (
        rotate(heads.rope(a, where.positions, where.rope_offsets), block_of(pages)) for a in (queries, keys)
    )
    values = jnp.pad(values * heads.value_scale, [(0, 0)] * 3 + [(0, heads.size - heads.value_size)])
    entries = jnp.concatenate([keys, values], axis=2)
    return write_entries(pages, entries, where, dtype, runtime), queries.astype(dtype), gates


def supports(runtime: Runtime, heads: Heads, block: int = 0) -> bool:
    return runtime.gpu and heads.size % 32 == 0 and heads.size <= 512 and block in (0, BLOCK)


def qkv_to_cache(
    heads: Heads,
    norms: Norms,
    projected: jax.Array,
    pages: Any,
    where: PageTable,
    dtype: np.dtype,
    runtime: Runtime,
) -> Qkv:
    """`projected` is float32 `[batch, tokens, ...]`; see `Heads.widths`. Queries have `dtype`, and gates float32.

    For int8 pages, the queries are rotated as the keys are.
    """
    if not supports(runtime, heads, block_of(pages)):
        return reference(heads, norms, projected, pages, where, dtype, runtime)
    queries = jax.ShapeDtypeStruct((*projected.shape[:2], heads.count, heads.size), dtype)
    found = runtime.call(
        "qkv_to_cache",
        inputs={"projected": projected},
        early={
            "positions": where.positions,
            "slots": where.slots(),
            "frequencies": heads.rope.as_array(),
            "rope_offsets": where.rope_offsets,
        },
        weights={"query_norm": norms[0], "key_norm": norms[1]},
        state={"pages": operand(pages)},
        results={
            "queries": queries,
            "gates": like(queries, jnp.float32) if heads.gated or heads.gate_columns else None,
        },
        pages=describe(pages),
        norms_values=heads.normed_values is not None,
        values_are_keys=heads.normed_values == "keys",
        value_size=heads.value_size,
        value_scale=float(heads.value_scale),
        gate_columns=heads.gate_columns,
        epsilon=float(heads.norm_epsilon),
        offset=float(heads.norm_offset),
        clip=math.inf if heads.clip is None else float(heads.clip),
        magnitude=float(heads.rope.magnitude),
    )
    return after_write(pages, found["pages"]), found["queries"], found["gates"]
