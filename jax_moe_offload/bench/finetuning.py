"""Times what LoRA costs: decode with an adapter and without, `llm.update`, and a training step with its peak of memory.

    python -m jax_moe_offload.bench.finetuning --model=qwen3.5-35b-a3b --quantize=int4 --quantize_dense=int8 \\
        --gpu_memory=22GiB --tokens=16384

A step is the loss of random tokens, its gradient, and an update by Adam, which needs optax.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

from jax_moe_offload.bench.settings import open_model
from jax_moe_offload.engine.compiler import GPU_OPTIONS
from jax_moe_offload.generation import LLM, load
from jax_moe_offload.models.module import CausalLM
from jax_moe_offload.native.hardware import describe_machine
from jax_moe_offload.sizes import format_size
from jax_moe_offload.stand_ins import NAMES
from jax_moe_offload.store.quantize import QUANTIZE

MODEL = flags.DEFINE_string("model", NAMES[0], "As for bench: a checkpoint, a config.json or a name.")
GPU_MEMORY = flags.DEFINE_string("gpu_memory", None, "For the model and the step together.")
PACKING = flags.DEFINE_enum("quantize", None, QUANTIZE, "Pack the experts.")
DENSE_PACKING = flags.DEFINE_enum("quantize_dense", None, ["int8"], "Pack the dense matrices.")
TOKENS = flags.DEFINE_integer("tokens", 512, "Of the one sequence in a step.", lower_bound=2)
RANK = flags.DEFINE_integer("rank", 16, "Of each adapter.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 1, "How many are timed, after one that is not. 0 trains none.", lower_bound=0)
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 256, "In each timed answer.", lower_bound=1)
SEQUENCES = flags.DEFINE_integer("sequences", 1, "How many decode side by side.", lower_bound=1)

_PROMPT_TOKENS, _REPEATS = 8, 5


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def median_ms(function: Callable[..., Any], *arguments: Any) -> float:
    """After a call that is not timed."""
    return 1e3 * statistics.median([seconds_of(function, *arguments) for _ in range(1 + _REPEATS)][1:])


def time_generation(llm: LLM, model: CausalLM) -> None:
    """A new adapter adds zeros, so the answers and their routing are the same with it."""
    prompts = np.random.default_rng(0).integers(model.vocabulary, size=(SEQUENCES.value, _PROMPT_TOKENS)).tolist()

    def decode_ms() -> float:
        long, short = (median_ms(llm.generate, prompts, 2 + tokens) for tokens in (NEW_TOKENS.value, 0))
        return (long - short) / NEW_TOKENS.value

    def update_and_answer() -> None:
        llm.update(model)
        llm.generate(prompts, 2)

    bare = decode_ms()
    llm.update(model)
    adapted = decode_ms()
    print(f"decode: {bare:.3f} ms a step, and {adapted:.3f} with the adapter ({adapted / bare - 1:+.1%})", flush=True)
    delay = median_ms(update_and_answer) - median_ms(llm.generate, prompts, 2)
    print(f"update: {median_ms(llm.update, model):.1f} ms; it delays an answer by {delay:.1f}", flush=True)


def time_training(llm: LLM, model: CausalLM) -> None:
    pool, optimizer = llm.pool, optax.adam(1e-5)
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]

    def loss_of(adapters: Any, frozen: Any, ids: jax.Array) -> jax.Array:
        return -nnx.merge(graph, adapters, frozen).log_probs(ids).mean()

    def step(adapters: Any, moments: Any, frozen: Any, ids: jax.Array) -> tuple[Any, ...]:
        loss, gradients = jax.value_and_grad(loss_of)(adapters, frozen, ids)
        updates, moments = optimizer.update(gradients, moments)
        return loss, optax.apply_updates(adapters, updates), moments

    ids = np.random.default_rng(0).integers(model.vocabulary, size=(1, TOKENS.value), dtype=np.int32)
    state, started = pool.replicate((adapters, optimizer.init(adapters))), time.perf_counter()
    compiled = jax.jit(step).lower(*state, frozen, ids).compile(GPU_OPTIONS if pool.binding().gpu else None)
    memory: Any = compiled.memory_analysis()
    print(
        f"{sum(array.size for array in jax.tree.leaves(adapters)):,} trained weights;"
        f" compiled in {time.perf_counter() - started:.0f} s,"
        f" with {format_size(memory.temp_size_in_bytes)} of temporaries",
        flush=True,
    )
    for index in range(1 + STEPS.value):
        before, started = pool.stats(), time.perf_counter()
        loss, *state = jax.block_until_ready(compiled(*state, frozen, ids))
        seconds = time.perf_counter() - started
        pool.step_until(loss)
        uploaded = format_size((pool.stats() - before).bytes_uploaded)
        print(f"step {index}: loss {loss:.4f}, {seconds:.3f} s, {uploaded} uploaded", flush=True)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    checkpoint = open_model(MODEL.value, PACKING.value)
    context, packing = _PROMPT_TOKENS + 2 + NEW_TOKENS.value, PACKING.value
    options: dict[str, Any] = {"quantize_dense": DENSE_PACKING.value, "max_batch": SEQUENCES.value}
    with load(checkpoint, GPU_MEMORY.value, max_context=context, quantize=packing, drafts=0, **options) as llm:
        print(llm.plan, flush=True)
        llm.stop_ids, llm.reuse_prefixes = frozenset(), False
        model = llm.module(remat=True)
        model.add_lora(RANK.value, nnx.Rngs(0))
        time_generation(llm, model)
        if STEPS.value:
            with llm.pool.lending(size := model.step_bytes(1, TOKENS.value)):
                print(f"lent {format_size(size)}; {llm.pool.placement().mean():.0%} stay resident", flush=True)
                time_training(llm, model)
        if memory := llm.pool.device.memory_stats():
            print(f"peak of JAX's allocator: {format_size(memory['peak_bytes_in_use'])}", flush=True)
        print(describe_machine(llm.pool.device, llm.pool.options.threads)[0], flush=True)


if __name__ == "__main__":
    app.run(main)
