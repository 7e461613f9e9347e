"""Times a step of LoRA on `llm.module()`, and reports the most device memory that the process has used.

    python -m jax_moe_offload.bench.finetuning --model=qwen3.5-35b-a3b --gpu_memory=17GiB

A step is the loss of random tokens, its gradient, and an update by Adam, which needs optax.
"""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

from jax_moe_offload.bench.settings import open_model
from jax_moe_offload.engine.compiler import GPU_OPTIONS
from jax_moe_offload.generation import load
from jax_moe_offload.native.hardware import describe_machine
from jax_moe_offload.stand_ins import NAMES
from jax_moe_offload.store.quantize import QUANTIZE

MODEL = flags.DEFINE_string("model", NAMES[0], "As for bench: a checkpoint, a config.json or a name.")
GPU_MEMORY = flags.DEFINE_string("gpu_memory", None, "For the model. The step's own memory comes on top.")
PACKING = flags.DEFINE_enum("quantize", None, QUANTIZE, "Pack the experts.")
TOKENS = flags.DEFINE_integer("tokens", 512, "Of the one sequence in a step.", lower_bound=2)
RANK = flags.DEFINE_integer("rank", 16, "Of each adapter.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 3, "How many are timed, after one that is not.", lower_bound=1)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    checkpoint = open_model(MODEL.value, PACKING.value)
    with load(checkpoint, GPU_MEMORY.value, max_context=128, quantize=PACKING.value) as llm:
        model, pool, optimizer = llm.module(remat=True), llm.pool, optax.adam(1e-5)
        model.add_lora(RANK.value, nnx.Rngs(0))
        graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]
        print(f"{llm.plan}; {sum(a.size for a in jax.tree.leaves(adapters)):,} trained weights", flush=True)

        def loss_of(adapters: Any, frozen: Any, ids: jax.Array) -> jax.Array:
            logits = nnx.merge(graph, adapters, frozen)(ids).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

        def step(adapters: Any, moments: Any, frozen: Any, ids: jax.Array) -> tuple[Any, ...]:
            loss, gradients = jax.value_and_grad(loss_of)(adapters, frozen, ids)
            updates, moments = optimizer.update(gradients, moments)
            return loss, optax.apply_updates(adapters, updates), moments

        ids = np.random.default_rng(0).integers(model.vocabulary, size=(1, TOKENS.value), dtype=np.int32)
        state, started = pool.replicate((adapters, optimizer.init(adapters))), time.perf_counter()
        # Autotuning would hold copies of the head's matrix, which would then be the peak.
        compiled = jax.jit(step).lower(*state, frozen, ids).compile(GPU_OPTIONS if pool.binding().gpu else None)
        print(f"compiled in {time.perf_counter() - started:.0f} s", flush=True)
        for index in range(1 + STEPS.value):
            before, started = pool.stats(), time.perf_counter()
            loss, *state = jax.block_until_ready(compiled(*state, frozen, ids))
            seconds = time.perf_counter() - started
            pool.step_until(loss)
            uploaded = (pool.stats() - before).bytes_uploaded / 2**30
            print(f"step {index}: loss {loss:.4f}, {seconds:.3f} s, {uploaded:.1f} GiB uploaded", flush=True)
        if memory := pool.device.memory_stats():
            print(f"peak of JAX's allocator: {memory['peak_bytes_in_use'] / 2**30:.2f} GiB", flush=True)
        print(describe_machine(pool.device, pool.options.threads)[0], flush=True)


if __name__ == "__main__":
    app.run(main)
