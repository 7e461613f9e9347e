"""From a router's logits to each token's experts and their weights."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_moe_offload.checks import check_count
from jax_moe_offload.ops import top_k
from jax_moe_offload.ops.mesh import unsharded
from jax_moe_offload.store.shape import MOST_EXPERTS

SCORINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits) + 1e-36),  # The root has no slope at zero.
}


@dataclasses.dataclass(frozen=True)
class Routing:
    """How a router chooses. The defaults give a softmax over the top k logits. Ties go to the lower id.

    Attributes:
        scoring: "softmax" over all experts, "sigmoid" of each, or "sqrtsoftplus": the root of each one's softplus.
        renormalize: whether the chosen scores are divided by their sum.
        scale: multiplies the weights last.
        groups, top_groups: the experts form `groups` equal runs, and only the `top_groups` best can be chosen from.
        group_best: a group is ranked by the sum of so many of its best scores.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_best: int = 2

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, 1, MOST_EXPERTS)
        check_count("groups", self.groups, 1, MOST_EXPERTS)
        check_count("top_groups", self.top_groups, 1, self.groups)
        check_count("group_best", self.group_best, 1, MOST_EXPERTS)
        if self.scoring not in SCORINGS:
            raise ValueError(f'scoring={self.scoring!r} is unknown; use "softmax", "sigmoid" or "sqrtsoftplus"')
        if self.renormalize not in (True, False):
            raise ValueError(f"renormalize={self.renormalize!r} is not a switch; give True or False")
        if not isinstance(self.scale, numbers.Real) or not math.isfinite(self.scale):
            raise ValueError(f"scale={self.scale!r} cannot multiply the weights; give a finite number")

    def check(self, experts: int) -> None:
        if experts % self.groups:
            raise ValueError(f"groups={self.groups} does not divide the {experts} experts; give a number that does")
        check_count("top_k", self.top_k, 1, experts // self.groups * self.top_groups)

    def __call__(self, logits: jax.Array, choice_bias: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """Returns ids and float32 weights, both [..., top_k]. `choice_bias` [E] sways the choice, not the weights."""
        self.check(logits.shape[-1])
        with jax.named_scope("router"):
            logits = unsharded(logits.astype(jnp.float32), logits.ndim - 1)
            ids, weights = self._choose(logits, None if choice_bias is None else unsharded(choice_bias))
            return ids, weights if self.scale == 1 else weights * float(self.scale)

    def weights_of(self, logits: jax.Array, ids: jax.Array) -> jax.Array:
        """The weights that these experts would have if the router had chosen them. An id past the last gives NaN."""
        if self.scoring == "softmax" and self.renormalize:  # Scores of unlikely experts could all round to zero.
            return jax.nn.softmax(jnp.take_along_axis(logits, ids, axis=-1)) * float(self.scale)
        return self._gather(SCORINGS[self.scoring](logits), ids) * float(self.scale)

    @property
    def is_top_k_softmax(self) -> bool:
        """Whether the weights are simply the softmax of the top k logits, given no choice bias and before the scale."""
        return self.scoring == "softmax" and self.renormalize and self.groups == self.top_groups

    def _choose(self, logits: jax.Array, choice_bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        if self.is_top_k_softmax and choice_bias is None:
            return top_k.top_k_softmax(logits, self.top_k)
        ranking = scores = SCORINGS[self.scoring](logits)
        if choice_bias is not None:
            ranking += jnp.broadcast_to(choice_bias, scores.shape).astype(jnp.float32)
        if self.top_groups < self.groups:
            ranking = self._drop_groups(ranking)
        ids, _ = top_k.top_k_softmax(jax.lax.stop_gradient(ranking), self.top_k)
        return ids, self._gather(scores, ids)

    def _gather(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        weights = jnp.take_along_axis(scores, ids, axis=-1)
        return weights / (weights.sum(axis=-1, keepdims=True) + 1e-20) if self.renormalize else weights

    def _drop_groups(self, ranking: jax.Array) -> jax.Array:
        grouped = ranking.reshape(*ranking.shape[:-1], self.groups, ranking.shape[-1] // self.groups)
        best = jax.lax.top_k(grouped, min(self.group_best, grouped.shape[-1]))[0].sum(axis=-1)
        kept = jax.nn.one_hot(jax.lax.top_k(best, self.top_groups)[1], self.groups, dtype=bool).any(axis=-2)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranking.shape)
