"""A model's routing in one kernel: from its router's logits to the ids that reach the pool, and their weights."""

import jax
import jax.numpy as jnp

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops import top_k
from jax_moe_offload.ops.arrays import like, on_fixed_rows
from jax_moe_offload.ops.router import SCORINGS, Routing

OWN_CHOICE = -2  # in `choices`: keep the expert that the router chose
_MOST_GROUPS = 32
_SCORINGS = "softmax of the chosen", *SCORINGS  # as the kernel numbers them


def reference(
    routing: Routing,
    logits: jax.Array,
    choice_bias: jax.Array | None,
    choices: jax.Array,
    expert_scales: jax.Array | None = None,
    looked_up: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    if looked_up is None:
        ids, weights = on_fixed_rows(lambda rows: routing(rows, choice_bias), logits)
    else:
        ids, weights = looked_up, on_fixed_rows(routing.weights_of, logits, looked_up)
    ids = jnp.where(choices == OWN_CHOICE, ids, choices)
    return ids, weights if expert_scales is None else weights * expert_scales[ids]


def supports(runtime: Runtime, routing: Routing, experts: int) -> bool:
    return runtime.gpu and top_k.supports(experts, routing.top_k) and routing.groups <= _MOST_GROUPS


def route(
    routing: Routing,
    experts: int,
    projected: jax.Array,
    choice_bias: jax.Array | None,
    choices: jax.Array,
    layer: int | jax.Array,
    runtime: Runtime,
    expert_scales: jax.Array | None = None,
    looked_up: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The logits are the first `experts` columns of `projected` `[rows, ...]`. Both results are `[rows, top_k]`.

    `choices` `[rows, layers, top_k]` force the ids, but not the weights. They are -1 for padding, and `OWN_CHOICE`
    where nothing is forced. Each of the float32 `expert_scales` multiplies its expert's weight.

    `looked_up` `[rows, top_k]` are ids from a table, which take the place of the top k and get their own logits'
    weights. They must be in range, since the kernel does not check them. `ExpertTable` does, as the table loads.
    """
    if not supports(runtime, routing, experts):
        return reference(routing, projected[:, :experts], choice_bias, choices[:, layer], expert_scales, looked_up)
    if not isinstance(layer, int):
        choices, layer = choices[:, layer][:, None], 0
    ids = jax.ShapeDtypeStruct((len(projected), routing.top_k), jnp.int32)
    routing.check(experts)
    of_chosen = routing.is_top_k_softmax and choice_bias is None and looked_up is None
    found = runtime.call(
        "route",
        inputs={"projected": projected, "choices": choices, "looked_up": looked_up},
        weights={
            "choice_bias": None if choice_bias is None else choice_bias.astype(jnp.float32),
            "expert_scales": expert_scales,
        },
        results={"ids": ids, "weights": like(ids, jnp.float32)},
        experts=experts,
        layer=layer,
        scoring=0 if of_chosen else _SCORINGS.index(routing.scoring),
        renormalize=bool(routing.renormalize),
        scale=float(routing.scale),
        groups=routing.groups,
        top_groups=routing.top_groups,
        group_best=routing.group_best,
    )
    return found["ids"], found["weights"]
