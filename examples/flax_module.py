"""Takes an ordinary Flax MoE transformer, moves its experts into a pool, and shows that the outputs are the same.

    python examples/flax_module.py --resident=0.25

`offload` is all that a model of your own needs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags, logging
from flax import nnx

import jax_moe_offload as jmo

RESIDENT = flags.DEFINE_float("resident", 0.25, "The share of experts that have a slot.", lower_bound=0, upper_bound=1)

VOCABULARY, HIDDEN, WIDTH, HEADS, LAYERS, EXPERTS, TOP_K = 256, 128, 64, 4, 2, 16, 2


class PlainMoE(nnx.Module):
    """Runs every expert on every token, and keeps the chosen ones."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        draw = nnx.initializers.lecun_normal(batch_axis=0)
        self.router = nnx.Linear(HIDDEN, EXPERTS, use_bias=False, rngs=rngs)
        self.gate = nnx.Param(draw(rngs.params(), (EXPERTS, HIDDEN, WIDTH)))
        self.up = nnx.Param(draw(rngs.params(), (EXPERTS, HIDDEN, WIDTH)))
        self.down = nnx.Param(draw(rngs.params(), (EXPERTS, WIDTH, HIDDEN)))

    def __call__(self, x: jax.Array) -> jax.Array:
        logits, ids = jax.lax.top_k(self.router(x), TOP_K)
        gate, up = (jnp.einsum("...h,ehi->...ei", x, matrix[...]) for matrix in (self.gate, self.up))
        outputs = jnp.einsum("...ei,eih->...eh", jax.nn.silu(gate) * up, self.down[...])
        return jnp.einsum("...k,...kh->...h", jax.nn.softmax(logits), jnp.take_along_axis(outputs, ids[..., None], -2))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, HIDDEN, decode=False, rngs=rngs)
        self.moe_norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.moe: Any = PlainMoE(rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.moe(self.moe_norm(x))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(VOCABULARY, HIDDEN, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.embedding.attend(self.norm(x))


def offload(model: Transformer, pool: jmo.ExpertPool) -> None:
    for block in model.blocks:
        arrays = block.moe.router.kernel[...], block.moe.gate[...], block.moe.up[...], block.moe.down[...]
        block.moe = jmo.MoE.from_arrays(*arrays, layout="in_out", top_k=TOP_K, pool=pool)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_default_matmul_precision", "highest")  # A GPU would round the plain model to TF32.
    model, forward = Transformer(nnx.Rngs(0)), nnx.jit(Transformer.__call__)
    batches = jax.random.randint(jax.random.key(0), (8, 2, 6), 0, VOCABULARY)
    expected = [forward(model, tokens) for tokens in batches]

    with jmo.ExpertPool(resident=RESIDENT.value) as pool:
        offload(model, pool)
        difference = jnp.zeros(())
        for tokens, logits in zip(batches, expected, strict=True):
            difference = jnp.maximum(difference, jnp.abs(forward(model, tokens) - logits).max())
            pool.step_until(difference)
        pool.wait()
        print(pool.stats(), end="\n\n")

    if not difference < 1e-4:
        raise SystemExit(f"The outputs differ: by up to {difference:.1e} in a logit.")
    print(f"The outputs are equal: no logit differs by more than {difference:.1e}.")


if __name__ == "__main__":
    app.run(main)
