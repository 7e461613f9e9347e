"""Causal attention over the pages of a KV cache. It reads only those that its queries can see.

Axes: t token, s cached token, h KV head, g query of that head, d column.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.native.runtime import Arrays, Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, precision_for
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.pages import PAGE_TOKENS, Pages, PageTable, describe, operand, read_rows, slots_at

_GPU_SIZES = (64, 64), (128, 128), (192, 128), (256, 256), (320, 256), (512, 512), (576, 512)  # of keys and values
_BIASED_SIZE = 128
_LIST_SIZES = 128, 256, 512
_GPU_BLOCKS, _GPU_BLOCK_QUERIES, _MOST_SPLITS = 256, 64, 128
_LIST_QUERIES = 1152  # the most heads times splits for one token's lists
_UNSPLIT_PAGES, _MOST_PROMPT_SPLITS = 16, 16
_PROMPT_COLUMNS = 2**15  # of a token's sums over all heads and splits: two segments then fill a GPU
_WARPGROUPS = True  # Tests clear it, so that Hopper runs the code of other cards and not wgmma.
_BLOCK_PAGES = 2  # that the reference takes at a time
BLOCK_QUERIES = 256  # that the reference takes at a time without a cache
_HIDDEN = -1e30  # Finite, since a query may see nothing in a block.


class KeyList(NamedTuple):
    """The keys that each token attends to: the first `lengths` `[batch, tokens]` of `slots` `[batch, tokens, most]`."""

    pages: Any
    slots: jax.Array
    lengths: jax.Array


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The settings of one layer's attention.

    A page's first `kv_heads` planes are keys. Values are the first `value_size` columns of its last `kv_heads` planes.
    """

    kv_heads: int
    value_size: int
    scale: float
    window: int | None = None  # how many tokens a query sees, its own included
    softplus_gates: bool = False  # in the place of their sigmoid

    def scratch_bytes(self, tokens: int, heads: int) -> int:
        """For a step's or a chunk's tokens: the reference's scores and sums, or the kernel's splits."""
        in_reference = min(tokens, PAGE_TOKENS) * 3 * (_BLOCK_PAGES * PAGE_TOKENS + self.value_size)
        in_splits = tokens * _splits(self, PAGE_TOKENS, heads) * (self.value_size + 2)
        return max(4 * heads * max(in_reference + tokens * self.value_size, in_splits), self.step_bytes(tokens, heads))

    def step_bytes(self, tokens: int, heads: int) -> int:
        """The kernel's scratch for a step's splits. Zero if there are too many tokens for a step."""
        return 4 * tokens * heads * _splits(self, 1, heads) * (self.value_size + 2) if tokens <= DECODE_ROWS else 0


def reference(
    softmax: Softmax,
    queries: jax.Array,
    pages: Any,
    where: PageTable,
    sinks: jax.Array | None = None,
    gates: jax.Array | None = None,
    biases: jax.Array | None = None,
    *,
    runtime: Runtime,
) -> jax.Array:
    """Blockwise online softmax, one sequence at a time."""
    sinks = None if sinks is None else jnp.broadcast_to(sinks, queries.shape[:3])
    if where.table is None:
        attend = jax.vmap(functools.partial(_attend_uncached, softmax))
        attended = attend(queries, pages, where.positions, sinks, biases)
    else:
        attended = jax.lax.map(lambda row: _attend(softmax, runtime, pages, *row), (queries, where, sinks, biases))
    if gates is None:
        return attended
    return attended * (jax.nn.softplus if softmax.softplus_gates else jax.nn.sigmoid)(gates)


def supports(runtime: Runtime, key_size: int, value_size: int, dtype: np.dtype, biased: bool = False) -> bool:
    if runtime.gpu:
        has_sizes = (key_size, value_size) in _GPU_SIZES and (key_size == _BIASED_SIZE or not biased)
        return has_sizes and dtype != jnp.float32
    return runtime.cpu and key_size % 16 == value_size % 16 == 0


def attention(
    softmax: Softmax,
    queries: jax.Array,
    pages: Any,
    where: PageTable,
    sinks: jax.Array | None = None,
    gates: jax.Array | None = None,
    biases: jax.Array | None = None,
    *,
    dtype: DTypeLike,
    runtime: Runtime,
) -> jax.Array:
    """From queries `[batch, tokens, heads, key_size]` to `[batch, tokens, heads, value_size]` in `dtype`.

    The pages already hold the queries' own tokens. `sinks`, `[heads]` or `[batch, tokens, heads]`, are logits that take
    a share of the softmax and add nothing. The sigmoids of `gates` multiply the result. `biases`
    `[batch, tokens, heads, reach]` are added to the scores of the keys that lie 0, 1 and more tokens before a query.
    """
    _, tokens, heads, key_size = queries.shape
    if not supports(runtime, key_size, softmax.value_size, queries.dtype, biases is not None):
        report_fallback(runtime, f"attention in {queries.dtype} with heads of {key_size} by {softmax.value_size}")
        return reference(softmax, queries, pages, where, sinks, gates, biases, runtime=runtime).astype(dtype)
    splits = _splits(softmax, tokens, heads) if runtime.gpu else 1
    inputs = {"queries": queries, "gates": gates, "slots": None, "biases": biases}
    early = {"table": where.table, "starts": where.positions[:, 0], "counts": where.counts()}
    return _in_kernel(softmax, pages, inputs, early, sinks, splits, dtype, runtime)


def supports_lists(runtime: Runtime, size: int, dtype: np.dtype) -> bool:
    return runtime.gpu and size in _LIST_SIZES and dtype != jnp.float32


def list_bytes(tokens: int, heads: int, size: int) -> int:
    """The kernel's scratch for the splits of a step's lists. Zero for a chunk, whose lists are not split."""
    return 4 * tokens * heads * _list_splits(heads) * (size + 2) if tokens <= DECODE_ROWS else 0


def attention_to_lists(
    softmax: Softmax,
    queries: jax.Array,
    pages: Pages,
    slots: jax.Array,
    lengths: jax.Array,
    gates: jax.Array | None,
    runtime: Runtime,
    second: KeyList | None = None,
    *,
    sinks: jax.Array | None = None,
    turns: jax.Array | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Each token attends to the keys of a `KeyList` and, if they are latents of 512 columns, to those of a `second`.

    In a step, it then undoes any `turns` on the result; see `ops.turns`.
    """
    (batch, tokens, heads, size), total, most = queries.shape, lengths, slots.shape[-1]
    if second:
        total, most = total + second.lengths, most + second.slots.shape[-1]
    splits = max(2, min(_list_splits(heads), -(-most // PAGE_TOKENS))) if tokens == 1 else 1
    # To the kernel, each token is a sequence of its own, whose positions count along its lists.
    inputs = {"queries": queries.reshape(-1, 1, heads, size), "gates": gates, "slots": slots, "biases": None}
    early = {"table": None, "starts": jnp.maximum(total - 1, 0), "counts": jnp.minimum(total, 1), "turns": turns}
    early["first_lengths"] = lengths if second else None
    attended = _in_kernel(softmax, pages, inputs, early, sinks, splits, dtype or queries.dtype, runtime, second)
    return attended.reshape(batch, tokens, heads, -1)


def _in_kernel(
    softmax: Softmax,
    pages: Pages,
    inputs: Arrays,
    early: Arrays,
    sinks: jax.Array | None,
    splits: int,
    dtype: DTypeLike,
    runtime: Runtime,
    second: KeyList | None = None,
) -> jax.Array:
    rows = inputs["queries"].shape[:3]
    partial = jax.ShapeDtypeStruct((*rows, splits, softmax.value_size + 2), jnp.float32) if splits > 1 else None
    sinks, token_sinks = (None, sinks) if sinks is not None and sinks.ndim > 1 else (sinks, None)
    return runtime.call(
        "attention",
        inputs={
            **inputs,
            "pages": operand(pages),
            "token_sinks": token_sinks,
            "second_pages": second and operand(second.pages),
            "second_slots": second and second.slots,
        },
        early={"first_lengths": None, "turns": None, **early},
        weights={"sinks": sinks},
        results={"output": jax.ShapeDtypeStruct((*rows, softmax.value_size), dtype), "partial": partial},
        pages=describe(pages),
        second_pages=describe(second.pages if second else pages),
        kv_heads=softmax.kv_heads,
        window=softmax.window or 0,
        splits=splits,
        unsplit_pages=_UNSPLIT_PAGES,
        warpgroups=_WARPGROUPS,
        scale=float(softmax.scale),
        softplus_gates=softmax.softplus_gates,
    )["output"]


def _list_splits(heads: int) -> int:
    return max(2, min(_LIST_QUERIES // heads, _MOST_SPLITS))


def _splits(softmax: Softmax, tokens: int, heads: int) -> int:
    """The most splits of a sequence's keys. It must not depend on the batch, since splitting changes the bits."""
    visible_pages = math.inf if softmax.window is None else softmax.window // PAGE_TOKENS + 1
    if tokens > 1:
        filling = _PROMPT_COLUMNS / (heads * max(softmax.value_size, 256))  # Narrower heads share a multiprocessor.
        return math.ceil(min(filling, visible_pages / _UNSPLIT_PAGES, _MOST_PROMPT_SPLITS))
    blocks = softmax.kv_heads * -(-heads // softmax.kv_heads // _GPU_BLOCK_QUERIES)
    return int(max(1, min(_GPU_BLOCKS // blocks, visible_pages, _MOST_SPLITS)))


def _with_biases(scores: jax.Array, biases: jax.Array | None, distances: jax.Array) -> jax.Array:
    """For one token: scores `[h, g, s]`, biases `[heads, reach]`, and how far each key lies before it."""
    if biases is None:
        return scores
    reaches = (distances >= 0) & (distances < biases.shape[1])
    return scores + jnp.where(reaches[None], biases.take(distances, axis=1, mode="clip"), 0).reshape(scores.shape)


def _attend(
    softmax: Softmax,
    runtime: Runtime,
    pages: Pages,
    queries: jax.Array,
    where: PageTable,
    sinks: jax.Array | None,
    biases: jax.Array | None,
) -> jax.Array:
    tokens, heads, key_size = queries.shape
    kv_heads, dtype, block = softmax.kv_heads, queries.dtype, _BLOCK_PAGES * PAGE_TOKENS
    einsum = functools.partial(jnp.einsum, precision=precision_for(dtype))
    queries = queries.reshape(tokens, kv_heads, -1, key_size).astype(jnp.float32)
    oldest = jnp.maximum(where.positions - softmax.window + 1, 0) if softmax.window else jnp.zeros_like(where.positions)
    end = jnp.where(where.mask[0], where.positions[0] + where.mask.sum(dtype=jnp.int32), 0)

    def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, sums = carry
        cached = index * block + jnp.arange(block)
        # A reused page may hold NaN beyond the sequence's end, which no weight of zero would hide.
        slots = jnp.where((cached >= oldest[0]) & (cached < end), slots_at(where.table, cached), -1)
        entries = read_rows(pages, slots, runtime).swapaxes(0, 1)
        visible = (cached[None] >= oldest[:, None]) & (cached[None] <= where.positions[:, None])
        scores = einsum("thgd,hsd->thgs", queries, entries[:kv_heads]) * softmax.scale
        scores = jax.vmap(_with_biases)(scores, biases, where.positions[:, None] - cached[None])
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        sums = sums * kept + einsum("thgs,hsd->thgd", weights, entries[-kv_heads:, :, : softmax.value_size])
        return new_peak, total * kept + weights.sum(axis=-1, keepdims=True), sums

    # A sink is a key whose value is zero.
    shape = (*queries.shape[:3], 1)
    peak = jnp.full(shape, _HIDDEN, jnp.float32) if sinks is None else sinks.reshape(shape)
    total = jnp.full(shape, sinks is not None, jnp.float32)
    sums = jnp.zeros((*shape[:3], softmax.value_size), jnp.float32)
    _, total, sums = jax.lax.fori_loop(oldest[0] // block, (end + block - 1) // block, add_block, (peak, total, sums))
    return jnp.where(where.mask[:, None, None], (sums / total).reshape(tokens, heads, -1), 0)


def _attend_uncached(
    softmax: Softmax,
    queries: jax.Array,
    entries: jax.Array,
    earlier: jax.Array,
    sinks: jax.Array | None,
    biases: jax.Array | None,
) -> jax.Array:
    """A whole sequence. Its loop has a fixed length, so it can be differentiated, and it keeps no scores for that.

    `earlier` counts the tokens before each one in its document.
    """
    tokens, heads, key_size = queries.shape
    kv_heads, positions = softmax.kv_heads, jnp.arange(tokens)
    einsum = functools.partial(jnp.einsum, precision=precision_for(queries.dtype))
    queries, entries = queries.astype(jnp.float32).reshape(tokens, kv_heads, -1, key_size), entries.astype(jnp.float32)

    def attend(query: jax.Array, position: jax.Array, earlier: jax.Array, sinks: Any, biases: Any) -> jax.Array:
        visible = (positions <= position) & (positions > position - (softmax.window or tokens))
        visible &= positions >= position - earlier
        scores = einsum("hgd,shd->hgs", query, entries[:, :kv_heads]) * softmax.scale
        scores = jnp.where(visible[None, None], _with_biases(scores, biases, position - positions), -jnp.inf)
        if sinks is not None:
            scores = jnp.concatenate([scores, sinks.reshape(kv_heads, -1, 1)], axis=-1)
        weights = jax.nn.softmax(scores)[..., :tokens]
        return einsum("hgs,shd->hgd", weights, entries[:, -kv_heads:, : softmax.value_size])

    rows = queries, positions, earlier, sinks, biases
    attended = jax.lax.map(lambda row: jax.checkpoint(attend)(*row), rows, batch_size=BLOCK_QUERIES)
    return attended.reshape(tokens, heads, -1)
