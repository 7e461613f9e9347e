"""The activation of a dense MLP, whose gate and up lie side by side among a projection's columns."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.native import core
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.arrays import on_tokens
from jax_moe_offload.store import Activation

UNGATED = "relu2"


def reference(
    projected: jax.Array, activation: str, first: int, width: int, scaled: bool, limit: float = math.inf
) -> jax.Array:
    sides = 1 if activation == UNGATED else 2
    own = projected[..., first : first + sides * width]
    if limit < math.inf:
        own = jnp.concatenate([jnp.minimum(own[..., :width], limit), jnp.clip(own[..., width:], -limit, limit)], -1)
    if activation == "silu":
        inner = jax.nn.silu(own[..., :width]) * own[..., width:]
    elif activation == "gelu":
        inner = on_tokens(lambda rows: jax.nn.gelu(rows[:, :width]) * rows[:, width:], own)
    else:
        inner = jnp.square(jax.nn.relu(own))
    return inner * jax.nn.sigmoid(projected[..., first + sides * width, None]) if scaled else inner


def supports(runtime: Runtime) -> bool:
    return runtime.gpu


def activate(
    projected: jax.Array,
    activation: str,
    first: int,
    width: int,
    scaled: bool,
    dtype: np.dtype,
    runtime: Runtime,
    limit: float = math.inf,
) -> jax.Array:
    """`activation` is "silu", "gelu" (its tanh form), or "relu2", which has no gate.

    The MLP's columns start at `first`. If `scaled`, the sigmoid of the column after them multiplies the result.
    `limit` caps the gate and the magnitude of up.
    """
    if not supports(runtime):
        return reference(projected, activation, first, width, scaled, limit).astype(dtype)
    rows, settings = projected.reshape(-1, projected.shape[-1]), Activation.named(activation)
    return runtime.call(
        "activate",
        inputs={"projected": rows},
        results={"inner": jax.ShapeDtypeStruct((len(rows), width), dtype)},
        first=first,
        scaled=scaled,
        gated=activation != UNGATED,
        function=core.Function[settings.function].value,
        slope=float(settings.slope),
        cubic=float(settings.cubic),
        limit=float(limit),
    )["inner"].reshape(*projected.shape[:-1], width)
