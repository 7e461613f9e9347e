"""The indexer of sparse attention in DeepSeek-V4 and GLM-5.3: it chooses the groups of tokens that a query sees.

Each earlier group has one pooled key. Its score is the sum over the indexer's heads of `weight * relu(query @ key)`.

Axes: h head, n group, d column.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import precision_for
from jax_moe_offload.ops.fallback import report_fallback
from jax_moe_offload.ops.key_lists import TOKENS_AT_ONCE, Groups, Read, turns_for, with_readers
from jax_moe_offload.ops.pages import PAGE_TOKENS, PageTable, describe, operand

_GROUPS = 512  # that the reference scores at a time
SCORED_AT_ONCE = 256  # tokens whose scores the kernels hold
_MOST_GPU_SIZE, _MOST_GPU_COUNT = 256, 2048


@dataclasses.dataclass(frozen=True)
class Choice:
    """An indexer's sizes, and what it lists."""

    heads: int
    size: int
    groups: Groups
    count: int  # of the groups that are chosen
    of_tokens: bool = False  # It lists their tokens and those of the unfinished group, instead of the groups' own rows.

    @property
    def most_listed(self) -> int:
        return (self.count + 1) * self.groups.size - 1 if self.of_tokens else self.count

    def lengths(self, where: PageTable) -> jax.Array:
        """How many of each token's listed slots are real."""
        chosen = jnp.minimum(self.groups.whole(where), self.count)
        if not self.of_tokens:
            return chosen
        return jnp.where(where.mask, chosen * self.groups.size + (where.positions + 1) % self.groups.size, 0)

    def scratch_bytes(self, tokens: int, max_context: int) -> int:
        in_reference = min(tokens, TOKENS_AT_ONCE) * (_GROUPS * (2 * self.heads + 2 * self.size + 6) + 6 * self.count)
        in_kernels = min(tokens, SCORED_AT_ONCE) * ((max_context + PAGE_TOKENS) // self.groups.size + 1)
        return 4 * (max(in_reference, in_kernels) + 3 * tokens * self.most_listed)


def reference(
    choice: Choice, queries: jax.Array, weights: jax.Array, pooled: Any, where: PageTable, runtime: Runtime
) -> jax.Array:
    """Keeps a running top k over a sequence's groups, and stops at its last. Ties go to the earlier group."""
    groups, most, precision = choice.groups, choice.groups.most(where), precision_for(queries.dtype)

    def choose_for_sequence(table: Any, reads: list[Read], *by_token: jax.Array) -> jax.Array:
        def choose(query: jax.Array, weight: jax.Array, first: jax.Array, whole: jax.Array) -> jax.Array:
            def add_groups(turn: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                numbers = turn * _GROUPS + jnp.arange(_GROUPS, dtype=jnp.int32)
                keys = reads[0](jnp.where(numbers < by_token[3].max(), groups.slots_of(table, first, numbers), -1))
                by_head = jax.nn.relu(jnp.einsum("hd,nd->hn", query.astype(jnp.float32), keys, precision=precision))
                scores = jnp.where(numbers < whole, (by_head * weight[:, None]).sum(axis=0), -jnp.inf)
                scores, places = jax.lax.top_k(jnp.concatenate([best[0], scores]), choice.count)
                return scores, jnp.concatenate([best[1], numbers])[places]

            none = jnp.full(choice.count, -jnp.inf, jnp.float32), jnp.zeros(choice.count, jnp.int32)
            return jax.lax.fori_loop(0, turns_for(table, by_token[3], most, _GROUPS), add_groups, none)[1]

        return jax.lax.map(lambda own: choose(*own), by_token, batch_size=min(TOKENS_AT_ONCE, len(by_token[0])))

    queries, weights = jax.lax.stop_gradient((queries, weights))
    source, whole = jax.lax.stop_gradient(pooled) if where.table is None else pooled, groups.whole(where)
    best = with_readers(choose_for_sequence, [source], where, runtime, queries, weights, groups.firsts(where), whole)
    if not choice.of_tokens:
        return groups.slots(where, best)
    places = jnp.arange(choice.most_listed, dtype=jnp.int32)[None, None]
    numbers = jnp.pad(best, ((0, 0), (0, 0), (0, 1))).repeat(groups.size, axis=2)[..., :-1]
    numbers = jnp.where(places // groups.size < jnp.minimum(whole, choice.count)[..., None], numbers, whole[..., None])
    return Groups(1).slots(where, numbers * groups.size + places % groups.size)


def kernels_choose(size: int, count: int) -> bool:
    return size % 32 == 0 and size <= _MOST_GPU_SIZE and count <= _MOST_GPU_COUNT


def supports(runtime: Runtime, choice: Choice, dtype: np.dtype) -> bool:
    return runtime.gpu and dtype != jnp.float32 and kernels_choose(choice.size, choice.count)


def best_groups(
    choice: Choice,
    queries: jax.Array,
    projected: jax.Array,
    first: int,
    pooled: Any,
    where: PageTable,
    runtime: Runtime,
) -> jax.Array:
    """From queries `[batch, tokens, heads, size]` to slots, of which each token's first `choice.lengths` count.

    The heads' weights are the columns of `projected` from `first`.
    """
    if not supports(runtime, choice, queries.dtype):
        report_fallback(runtime, f"an indexer in {queries.dtype} that chooses {choice.count} keys of {choice.size}")
        return reference(choice, queries, projected[..., first : first + choice.heads], pooled, where, runtime)
    scores = min(where.positions.size, SCORED_AT_ONCE), choice.groups.most(where)
    return runtime.call(
        "best_groups",
        inputs={"queries": queries, "projected": projected, "pooled": operand(pooled)},
        early={"table": where.table, "starts": where.positions[:, 0], "counts": where.counts()},
        results={
            "slots": jax.ShapeDtypeStruct((*where.positions.shape, choice.most_listed), jnp.int32),
            "scores": jax.ShapeDtypeStruct(scores, jnp.uint32),
        },
        pooled=describe(pooled),
        first=first,
        group=choice.groups.size,
        top_groups=choice.count,
        of_tokens=choice.of_tokens,
    )["slots"]
