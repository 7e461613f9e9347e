"""The stack that every family shares: an embedding, pre-norm residual layers, and a head."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.layers.linear import linear
from jax_moe_offload.models.blocks.dense_mlp import DenseMlp
from jax_moe_offload.models.blocks.interface import Mixer, Pass
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.residual import Residual
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.weights import Tree, Weight
from jax_moe_offload.pool import ExpertPool, ExpertShape
from jax_moe_offload.store.packed import check_quantize

MAX_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class Layer:
    mixer_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: SparseMlp | DenseMlp
    residual_scale: float = 1.0

    def weights(self) -> Tree:
        norms = {name: Residual.norm_weights(getattr(self, name)) for name in ("mixer_norm", "mlp_norm")}
        return {**norms, "mixer": self.mixer.weights(), "mlp": self.mlp.weights()}

    def __call__(self, weights: Tree, stream: Residual, state: Tree, current: Pass) -> tuple[Residual, Tree]:
        with jax.named_scope("mixer"):
            x, normed = stream.normalize(self.mixer_norm, weights["mixer_norm"], current.pool)
            y, state = self.mixer(weights["mixer"], normed, state, current)
            stream = Residual(x, (y,), self.residual_scale)
        with jax.named_scope("mlp"):
            x, normed = stream.normalize(self.mlp_norm, weights["mlp_norm"], current.pool)
            return Residual(x, self.mlp(weights["mlp"], normed, current), self.residual_scale), state


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model's architecture. It holds no arrays, so a config is enough to size it."""

    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    norm: RmsNorm
    tied: bool  # the head is the embedding
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    packing: str | None = None  # how the checkpoint's experts are packed

    @property
    def sparse_mlps(self) -> list[SparseMlp]:
        """The blocks whose experts go into the pool, in the pool's order."""
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, SparseMlp)]

    def expert_shape(self, dtype: np.dtype, quantize: str | None = None) -> ExpertShape:
        """What the pool will hold once `Model.load` has filled it."""
        check_quantize(quantize)
        if self.packing and quantize:
            raise ValueError(
                f"quantize={quantize!r} cannot apply to experts that are already packed as {self.packing}; leave it out"
            )
        return self.sparse_mlps[0].expert_shape(dtype, self.packing or quantize)

    def weights(self) -> Tree:
        weights = {
            "embedding": Weight.named("model.embed_tokens.weight", self.vocabulary, self.hidden),
            "layers": [layer.weights() for layer in self.layers],
            "norm": self.norm.weights(),
        }
        if not self.tied:
            weights["head"] = Weight.named("lm_head.weight", self.vocabulary, self.hidden)
        return weights

    def state(self, batch: int, max_context: int, dtype: np.dtype) -> Tree:
        """The shapes of what the layers remember of earlier tokens."""
        return [layer.mixer.state(batch, max_context, dtype) for layer in self.layers]

    def scratch_bytes(self, batch: int, tokens: int, context: int, dtype: np.dtype) -> int:
        """An upper bound on the temporaries of a forward pass. Layers run in turn, so they share theirs."""
        mixer = max(layer.mixer.scratch_bytes(batch, tokens, context) for layer in self.layers)
        mlp = max(layer.mlp.scratch_bytes(batch * tokens, dtype) for layer in self.layers)
        return mixer + mlp + 6 * 4 * batch * tokens * self.hidden

    def __call__(self, weights: Tree, token_ids: jax.Array, state: Tree, current: Pass) -> tuple[jax.Array, Tree]:
        """From token ids `[batch, tokens]` to the head's input `[batch, tokens, hidden]` and the new state."""
        x = weights["embedding"].at[token_ids].get(mode="clip").astype(jnp.float32) * self.embedding_scale
        stream, new_state = Residual(x), []
        # Unrolled: a loop would slice stacked weights at every turn, and keep the step out of one CUDA graph.
        for layer, layer_weights, layer_state in zip(self.layers, weights["layers"], state, strict=True):
            stream, layer_state = layer(layer_weights, stream, layer_state, current)
            if x.shape[1] > 1:  # Or XLA may put off every layer's state to the end, and hold what it is made from.
                x, layer_state = jax.lax.optimization_barrier((stream.total(), layer_state))
                stream = Residual(x)
            new_state.append(layer_state)
        return stream.normalize(self.norm, weights["norm"], current.pool)[1], new_state

    def logits(self, weights: Tree, x: jax.Array, pool: ExpertPool) -> jax.Array:
        """From `[..., hidden]` to float32 `[..., vocabulary]`."""
        with jax.named_scope("head"):
            head = weights["embedding" if self.tied else "head"]
            return linear(x, head, pool, dtype=jnp.float32) * self.logit_scale
