"""A stand-in for training."""

import jax.numpy as jnp
import numpy as np
from flax import nnx


def randomize(model, seed=0):
    """A new adapter adds nothing, and so would hide every mistake."""
    rng = np.random.default_rng(seed)
    for _, module in nnx.iter_graph(model):
        if isinstance(module, nnx.LoRA):
            module.lora_b[...] = jnp.asarray(rng.normal(0, 0.05, module.lora_b.shape).astype(np.float32))
    return model
