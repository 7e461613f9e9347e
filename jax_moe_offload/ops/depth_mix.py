"""Attention over depth: the residual stream keeps sums of layers' outputs in separate slots, side by side.

A block's input is a softmax-weighted sum of those slots. In a later pass through looped layers, a block also attends to
the previous pass's slots. That result is called a message, and a gate mixes it into the input.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import DECODE_ROWS, like, on_tokens
from jax_moe_offload.ops.linear import linear
from jax_moe_offload.ops.norm import Norm, Residual, add_norm

_SLOT_EPSILON = 1e-6  # whatever the decoder's other norms have
_GPU_SOURCES, _GPU_COLUMNS, _GPU_OUTPUTS = 8, 8192, 3


@dataclasses.dataclass(frozen=True)
class SlotUpdate(Residual):
    """A stream whose x has the slots side by side. Its one term is added to `slot`, or `replaces` it."""

    slot: int = 0
    replaces: bool = False

    def total(self) -> jax.Array:
        (term,) = self.terms
        assert isinstance(term, jax.Array)
        hidden = term.shape[-1]
        before, own, after = jnp.split(self.x, [self.slot * hidden, (self.slot + 1) * hidden], axis=-1)
        return jnp.concatenate([before, term.astype(jnp.float32) if self.replaces else own + term, after], axis=-1)


class MixWeights(NamedTuple):
    """Each array has the rows of all the outputs, one after another. The outputs may share `queries` and `norms`."""

    queries: Any  # float32 [outputs, hidden] or [hidden]. Without them, the only source is taken as it is.
    norms: Any  # [outputs * hidden] or [hidden]
    message_queries: Any = None  # float32 [outputs, hidden]
    down: Any = None  # [outputs * rank, 2 * hidden]
    forget: Any = None  # [outputs * hidden, rank], like the next
    admit: Any = None


@dataclasses.dataclass(frozen=True)
class DepthMix:
    hidden: int
    epsilon: float
    sources: tuple[int, ...]  # slots
    messages: tuple[int, ...] = ()  # the last pass's
    outputs: int = 1

    def attend(self, x: jax.Array, queries: jax.Array, slots: tuple[int, ...]) -> list[jax.Array]:
        """For each query, its weighted sum of these slots' norms."""
        queries = queries.reshape(-1, self.hidden)

        def weigh(rows: jax.Array) -> jax.Array:
            own = jnp.stack([self.slot(rows, slot) for slot in slots], axis=1)
            own *= jax.lax.rsqrt(jnp.mean(own * own, axis=-1, keepdims=True) + _SLOT_EPSILON)
            scores = (own[:, None] * queries[None, :, None]).sum(axis=-1) * self.hidden**-0.5
            return (jax.nn.softmax(scores)[..., None] * own[:, None]).sum(axis=2).reshape(len(rows), -1)

        return jnp.split(on_tokens(weigh, x), len(queries), axis=-1)

    def slot(self, x: jax.Array, index: int) -> jax.Array:
        return x[..., index * self.hidden :][..., : self.hidden]


def reference(
    mix: DepthMix, weights: MixWeights, stream: Residual, runtime: Runtime
) -> tuple[jax.Array, list[jax.Array]]:
    x, dtype = stream.total(), weights.norms.dtype
    mixed = [mix.slot(x, mix.sources[0])] if weights.queries is None else mix.attend(x, weights.queries, mix.sources)
    mixed *= mix.outputs // len(mixed)

    def normalize(own: jax.Array, scale: jax.Array) -> jax.Array:
        return add_norm(Residual(own), Norm(scale, mix.epsilon), dtype, runtime)[1]

    def gate(own: jax.Array, message: jax.Array, down: jax.Array, forget: jax.Array, admit: jax.Array) -> jax.Array:
        both = jnp.concatenate([normalize(part, jnp.ones(mix.hidden, dtype)) for part in (own, message)], axis=-1)
        inner = linear(both, down, runtime)
        return on_tokens(_gated, own, message, linear(inner, forget, runtime), linear(inner, admit, runtime))

    if mix.messages:
        matrices = (jnp.split(matrix, mix.outputs) for matrix in (weights.down, weights.forget, weights.admit))
        mixed = list(map(gate, mixed, mix.attend(x, weights.message_queries, mix.messages), *matrices))
    scales = weights.norms.reshape(-1, mix.hidden)
    return x, [normalize(own, scales[index % len(scales)]) for index, own in enumerate(mixed)]


def supports(runtime: Runtime, mix: DepthMix, weights: MixWeights, tokens: int) -> bool:
    """For a prompt, XLA and the tensor cores are the quicker."""
    has_sizes = (
        mix.hidden % 8 == 0 and mix.hidden <= _GPU_COLUMNS and not (mix.messages and weights.forget.shape[1] % 8)
    )
    has_room = max(len(mix.sources), len(mix.messages)) <= _GPU_SOURCES and mix.outputs <= _GPU_OUTPUTS
    return runtime.gpu and tokens <= DECODE_ROWS and has_sizes and has_room


def depth_mix(
    mix: DepthMix, weights: MixWeights, stream: Residual, runtime: Runtime
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the stream's total, and the norm of each output in the model's dtype. Any term is float32."""
    x, leading = stream.x, stream.x.shape[:-1]
    tokens = int(np.prod(leading))
    if not supports(runtime, mix, weights, tokens):
        return reference(mix, weights, stream, runtime)
    update = stream if isinstance(stream, SlotUpdate) else None
    normed, scratch = jax.ShapeDtypeStruct((*leading, mix.hidden), weights.norms.dtype), {}
    if mix.messages:
        pairs = jax.ShapeDtypeStruct((tokens, mix.outputs, 2, mix.hidden), jnp.float32)
        inner = jax.ShapeDtypeStruct((tokens, mix.outputs, weights.forget.shape[1]), normed.dtype)
        scratch = {"pairs": pairs, "normed_pairs": like(pairs, normed.dtype), "inner": inner}
    outputs = [f"output_{index}" for index in range(_GPU_OUTPUTS)]
    found = runtime.call(
        "depth_mix",
        inputs={"x": x, "term": update and update.terms[0]},
        weights=weights._asdict(),
        results=dict.fromkeys((*outputs, "pairs", "normed_pairs", "inner"))
        | dict.fromkeys(outputs[: mix.outputs], normed)
        | scratch
        | {"total": update and like(x)},
        slot=update.slot if update else -1,
        replaces=bool(update and update.replaces),
        slots=np.array([len(mix.sources), *mix.sources, *mix.messages], np.int32),
        epsilon=float(mix.epsilon),
        slot_epsilon=_SLOT_EPSILON,
    )
    return found["total"] if update else x, [found[name] for name in outputs[: mix.outputs]]


def _gated(own: jax.Array, message: jax.Array, forget: jax.Array, admit: jax.Array) -> jax.Array:
    return (1 - jnp.tanh(forget)) * own + jnp.tanh(admit) * message
