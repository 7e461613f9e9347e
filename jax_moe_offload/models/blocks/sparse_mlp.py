"""The Mixture-of-Experts block: a router and perhaps a shared expert on the device, and the experts in a pool."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.checkpoint import ExpertTensors, TensorSource
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.weights import ExpertTable, Tree, Weight
from jax_moe_offload.ops.norm import Term
from jax_moe_offload.ops.route import route
from jax_moe_offload.ops.router import Routing
from jax_moe_offload.pool import Activation, ExpertShape
from jax_moe_offload.store.formats import Formats


@dataclasses.dataclass(frozen=True)
class SparseMlp:
    name: str = dataclasses.field(compare=False)
    layer: int | jax.Array = dataclasses.field(compare=False)  # its index in the pool
    hidden: int
    experts: int
    width: int
    routing: Routing
    router_name: str = "gate"  # under `name`
    activation: str | Activation = "silu"
    biases: bool = False  # on the router and on the experts
    choice_bias: Weight | None = None
    shared: DenseMlp | None = None
    # The linear layer whose sigmoid multiplies the shared expert.
    shared_gate: str | None = dataclasses.field(default=None, compare=False)
    gated: bool = True
    table: ExpertTable | None = None  # for hash routing, in which a token's id decides its experts

    def weights(self) -> Tree:
        shared_down = self.shared and self.shared.down.weights()
        return {"inputs": self._in.weights(), "choice_bias": self.choice_bias, "shared_down": shared_down} | (
            {"table": self.table} if self.table else {}
        )

    def expert_shape(self, dtype: np.dtype, packing: str | Sequence[Formats] | None = None) -> ExpertShape:
        sizes = self.experts, self.hidden, self.width
        return ExpertShape(*sizes, dtype, self.biases, self.activation, packing, self.gated)

    def expert_tensors(self, source: TensorSource) -> ExpertTensors:
        options = {} if self.gated else {"gated": False}  # A source that has only gated experts need not know it.
        tensors = source.experts(self.name, self.experts, self.hidden, self.width, **options)
        if (tensors.down_bias is not None) != self.biases:
            found, implied = ("no biases", "some") if self.biases else ("biases", "none")
            raise CheckpointError(
                f"{self.name}.experts has {found}, but the config implies {implied};"
                " use the config.json that came with these weights"
            )
        return tensors

    def scratch_bytes(self, tokens: int, dtype: np.dtype) -> int:
        """An upper bound on a call's temporaries: the router's scores as they are sorted, and the experts' own."""
        shared = self.shared.scratch_bytes(tokens, dtype) if self.shared else 0
        routed = self.expert_shape(dtype).scratch_bytes(tokens, self.routing.top_k)
        return 4 * 4 * tokens * self.experts + shared + routed

    def __call__(self, weights: Tree, x: jax.Array, current: Pass) -> tuple[Term, ...]:
        """Returns the terms of its output: the routed experts', and the shared one's."""
        projected = self._in.padded(weights["inputs"], x, current.runtime)
        if self.shared is not None:  # Before the routed experts, so that its last product can run beside them.
            inner = self.shared.activate(projected, x.dtype, current.runtime, self.experts, bool(self.shared_gate))
        ids, scores = self.route(weights, projected, current)
        y = self.routed(weights, x, ids, scores, current)
        if self.shared is None:
            return (y,)
        return y, self.shared.down(weights["shared_down"], inner, current.runtime)

    def routed(self, weights: Tree, x: jax.Array, ids: jax.Array, scores: jax.Array, current: Pass) -> jax.Array:
        """The chosen experts' sum. A subclass may keep its experts in `weights` instead of the pool."""
        return current.experts(self.layer, x, ids, scores)

    def route(self, weights: Tree, projected: jax.Array, current: Pass) -> list[jax.Array]:
        """From logits, which are the first columns, to each token's expert ids (-1 for padding) and their weights."""
        if current.router_logits is not None:
            current.router_logits.append(projected[..., : self.experts])
        choices = jnp.where(current.mask[..., None, None], current.choices, -1)
        rows, choices = (array.reshape(-1, *array.shape[2:]) for array in (projected, choices))
        bias, scales = weights.get("choice_bias"), weights.get("expert_scales")
        looked_up = weights["table"].at[current.token_ids.ravel()].get(mode="clip") if self.table else None
        chosen = route(self.routing, self.experts, rows, bias, choices, self.layer, current.runtime, scales, looked_up)
        ids, scores = (array.reshape(*projected.shape[:2], -1) for array in chosen)
        if current.replayed is not None:
            given = current.replayed[:, :, self.layer]
            replays = current.mask[..., None] & (given >= 0).all(axis=-1, keepdims=True)
            given = jnp.where(replays, given, 0)
            own = self.routing.weights_of(projected[..., : self.experts], given)
            ids = jnp.where(replays, jnp.minimum(given, self.experts - 1), ids)
            scores = jnp.where(replays, own if scales is None else own * scales[given], scores)
        if current.routed_ids is not None:
            current.routed_ids.append(ids)
        return [ids, scores]

    @property
    def _in(self) -> Projection:
        """All that reads the block's input: the router, then the shared expert's gate, up and sigmoid gate."""
        router = f"{self.name}.{self.router_name}"
        outputs = {router: self.experts}
        if self.shared:
            outputs.update(self.shared.gate_up.outputs)
        if self.shared_gate:
            outputs[self.shared_gate] = 1
        return Projection(self.hidden, outputs, self.biases, sensitive=(router, self.shared_gate or router))
