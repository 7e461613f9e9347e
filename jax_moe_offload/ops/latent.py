"""The products by head around the softmax of multi-head latent attention (MLA).

Every head's key and value are linear in one short vector for each token, so only that latent and one key with RoPE are
cached. The keys' matrix is absorbed into the queries instead, and the values' matrix is applied after the softmax.

Axes: t token, h head, r column of the latent, k and v columns of a key and a value.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, on_fixed_rows, on_tokens, precision_for
from jax_moe_offload.ops.norm import Norm, Residual, add_norm
from jax_moe_offload.ops.pages import PageTable, after_write, block_of, describe, operand, rotate, write_entries
from jax_moe_offload.ops.rope import Rope


@dataclasses.dataclass(frozen=True)
class LatentHeads:
    """A query and a key are `plain_size` columns, and then `rotated_size` that RoPE turns.

    Their matrix `[count * (plain_size + value_size), rank]` has each head's rows for keys, and then those for values.
    """

    count: int
    rank: int
    plain_size: int
    rotated_size: int
    value_size: int
    rope: Rope
    interleaved: bool  # RoPE pairs neighbouring columns
    growth: float = 0.0  # Queries are multiplied by `1 + growth * log(1 + position // period)`.
    period: int = 1

    def grown(self, queries: jax.Array, positions: jax.Array) -> jax.Array:
        """Multiplies queries `[batch, tokens, columns]` by the factor that `growth` gives for their positions."""
        if not self.growth:
            return queries
        periods = (positions // self.period).astype(jnp.float32)[..., None]
        return on_tokens(lambda own, periods: own * (1 + self.growth * jnp.log1p(periods)), queries, periods)

    def turn(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        if self.interleaved:  # Queries and keys are reordered alike, which leaves their products as they were.
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return self.rope(x, positions)

    def halves(self, matrix: jax.Array, runtime: Runtime) -> list[jax.Array]:
        """The matrix by head, for keys and for values. On a GPU both are all of it, since XLA would copy a slice."""
        by_head = matrix.reshape(self.count, -1, self.rank)
        return [by_head, by_head] if runtime.gpu else jnp.split(by_head, [self.plain_size], axis=1)


def to_cache_reference(
    heads: LatentHeads,
    matrix: jax.Array,
    norm: Norm,
    queries: jax.Array,
    latents: jax.Array,
    pages: Any,
    where: PageTable,
    runtime: Runtime,
) -> tuple[Any, jax.Array]:
    dtype, to_keys, block = matrix.dtype, heads.halves(matrix, runtime)[0], block_of(pages)
    latent, key = jnp.split(latents[:, :, None], [heads.rank], axis=-1)
    entries = add_norm(Residual(latent), norm, dtype, runtime)[1], heads.turn(key, where.positions).astype(dtype)
    queries = heads.grown(queries, where.positions)
    plain, rotated = jnp.split(queries.reshape(*queries.shape[:2], heads.count, -1), [heads.plain_size], axis=-1)
    plain = jnp.pad(plain, [(0, 0)] * 3 + [(0, to_keys.shape[1] - heads.plain_size)])
    absorbed = _by_head("thk,hkr->thr", plain, to_keys, runtime), heads.turn(rotated, where.positions)
    pages = write_entries(pages, rotate(jnp.concatenate(entries, axis=-1), block), where, dtype, runtime)
    return pages, rotate(jnp.concatenate(absorbed, axis=-1), block).astype(dtype)


def values_reference(
    heads: LatentHeads, matrix: jax.Array, attended: jax.Array, block: int, runtime: Runtime
) -> jax.Array:
    values = _by_head("thr,hvr->thv", rotate(attended, block), heads.halves(matrix, runtime)[1], runtime)
    return values[..., -heads.value_size :].reshape(*attended.shape[:2], -1)


def supports(runtime: Runtime, heads: LatentHeads, matrix: jax.Array, tokens: int, block: int = 0) -> bool:
    """For a prompt, cuBLAS is the quicker. With int8 pages (`block`), the kernels need a key with RoPE."""
    rotated_sizes = (64,) if block else (0, 64)
    has_sizes = heads.rank in (256, 512) and heads.rotated_size in rotated_sizes and heads.plain_size <= 256
    return runtime.gpu and tokens <= DECODE_ROWS and has_sizes and matrix.dtype != jnp.float32


def latent_to_cache(
    heads: LatentHeads,
    matrix: jax.Array,
    norm: Norm,
    queries: jax.Array,
    latents: jax.Array,
    pages: Any,
    where: PageTable,
    runtime: Runtime,
) -> tuple[Any, jax.Array]:
    """Takes both projections, `[batch, tokens, ...]`. Returns the pages, and queries as wide as their entries."""
    if not supports(runtime, heads, matrix, where.positions.size, block_of(pages)):
        return to_cache_reference(heads, matrix, norm, queries, latents, pages, where, runtime)
    frequencies = heads.rope.as_array() if heads.rotated_size else None
    found = runtime.call(
        "latent_to_cache",
        inputs={"queries": queries, "latents": latents},
        early={"positions": where.positions, "slots": where.slots(), "frequencies": frequencies},
        weights={"matrix": matrix, "norm": norm.scale},
        state={"pages": operand(pages)},
        results={"absorbed": jax.ShapeDtypeStruct((*latents.shape[:2], heads.count, latents.shape[2]), matrix.dtype)},
        pages=describe(pages),
        norm=norm.numbers(),
        heads=heads.count,
        plain_size=heads.plain_size,
        interleaved=heads.interleaved,
        magnitude=float(heads.rope.magnitude),
        growth=float(heads.growth),
        period=heads.period,
    )
    return after_write(pages, found["pages"]), found["absorbed"]


def latent_values(
    heads: LatentHeads, matrix: jax.Array, attended: jax.Array, block: int, runtime: Runtime
) -> jax.Array:
    """From float32 `[batch, tokens, heads, rank]` to `[batch, tokens, heads * value_size]`. `block` is the pages'."""
    if not supports(runtime, heads, matrix, math.prod(attended.shape[:2]), block):
        return values_reference(heads, matrix, attended, block, runtime)
    return runtime.call(
        "latent_values",
        inputs={"attended": attended},
        weights={"matrix": matrix},
        results={"values": jax.ShapeDtypeStruct((*attended.shape[:2], heads.count * heads.value_size), matrix.dtype)},
        heads=heads.count,
        plain_size=heads.plain_size,
        block=block,
    )["values"]


def _by_head(subscripts: str, x: jax.Array, matrices: jax.Array, runtime: Runtime) -> jax.Array:
    """Multiplies each head by its own matrix. The CPU uses float32, since XLA lacks one of these in bfloat16 there."""
    dtype, precision = matrices.dtype if runtime.gpu else jnp.float32, precision_for(matrices.dtype)

    def multiply(rows: jax.Array) -> jax.Array:
        operands = rows.astype(dtype), matrices.astype(dtype)
        return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=jnp.float32)

    return on_fixed_rows(multiply, x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:3], -1)
