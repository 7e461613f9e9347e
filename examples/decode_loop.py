"""A decode loop of your own around offloaded experts: one jitted step, dispatched ahead, and `pool.step()` between.

    python examples/decode_loop.py --resident=0.25

The model is small and random, so nothing is downloaded. Its tokens are the same at any share resident.
"""

import collections
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

import jax_moe_offload as jmo

RESIDENT = flags.DEFINE_float("resident", 0.5, "The share of experts that have a slot.")
TOKENS = flags.DEFINE_integer("tokens", 256, "How many tokens to decode.", lower_bound=1)

VOCABULARY, HIDDEN, WIDTH, LAYERS, EXPERTS, TOP_K = 1000, 256, 128, 4, 32, 4
STEPS_AHEAD = 2


class Model(nnx.Module):
    """A running average of the embeddings stands in for attention and its cache."""

    def __init__(self, pool: jmo.ExpertPool, rngs: nnx.Rngs) -> None:
        random = np.random.default_rng(0)

        def matrices(outputs: int, inputs: int) -> np.ndarray:
            return random.standard_normal((EXPERTS, outputs, inputs), np.float32) * inputs**-0.5

        layers = [
            pool.add_layer(matrices(WIDTH, HIDDEN), matrices(WIDTH, HIDDEN), matrices(HIDDEN, WIDTH), layout="out_in")
            for _ in range(LAYERS)
        ]
        self.blocks = nnx.List([jmo.MoE(pool, layer, top_k=TOP_K, rngs=rngs) for layer in layers])
        self.embed = nnx.Embed(VOCABULARY, HIDDEN, rngs=rngs)
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, VOCABULARY, rngs=rngs)

    def __call__(self, token: jax.Array, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        memory = 0.8 * memory + self.embed(token)
        x = self.norm(memory)
        for block in self.blocks:
            x = self.norm(x + block(x))
        return self.head(x), memory


def decode(model: Model, pool: jmo.ExpertPool, count: int) -> tuple[list[int], float]:
    """Returns the tokens, and the seconds that they took."""
    # Flat leaves dispatch over a hundred times faster than `nnx.jit` on a large model.
    leaves, structure = jax.tree.flatten(model)

    def step(leaves: list[jax.Array], token: jax.Array, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, memory = jax.tree.unflatten(structure, leaves)(token, memory)
        return logits.argmax(axis=-1), memory  # The token stays on the device, and feeds the next step.

    token, memory = jnp.zeros(1, jnp.int32), jnp.zeros((1, HIDDEN))
    compiled = jax.jit(step, donate_argnames="memory").lower(leaves, token, memory).compile()

    started = time.perf_counter()
    tokens: list[int] = []
    in_flight: collections.deque[jax.Array] = collections.deque()
    while len(tokens) < count:
        while len(in_flight) <= STEPS_AHEAD and len(tokens) + len(in_flight) < count:
            token, memory = compiled(leaves, token, memory)
            in_flight.append(token)
        oldest = in_flight.popleft()
        # The device works on the later steps while this waits and calls `pool.step()`, which publishes finished swaps
        # and starts new ones. It raises if the pool has failed, whose NaN argmax would pass off as a token.
        pool.step_until(oldest)
        tokens.append(oldest.item())
    return tokens, time.perf_counter() - started


def main(_: list[str]) -> None:
    with jmo.ExpertPool(resident=RESIDENT.value, layers=LAYERS) as pool:
        tokens, seconds = decode(Model(pool, nnx.Rngs(0)), pool, TOKENS.value)
        pool.wait()
        stats = pool.stats()
    print("last tokens:", *tokens[-16:])
    print(f"{len(tokens) / seconds:.0f} tokens/s; hit rate {stats.hit_rate:.1%}; {stats.swaps} swaps")


if __name__ == "__main__":
    app.run(main)
