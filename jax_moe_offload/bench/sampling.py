"""Times the choice of a token beside the decode step that it follows, on a model's own logits.

    python -m jax_moe_offload.bench.sampling --model=ibm-granite/granite-3.1-1b-a400m-instruct

Two runs of whole steps differ by more than a sampler costs, so the sampler is timed alone.
"""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.generation import load

MODEL = flags.DEFINE_string("model", "ibm-granite/granite-3.1-1b-a400m-instruct", "A checkpoint with a tokenizer.")
PROMPT = flags.DEFINE_string("prompt", "Here is a short story about a lighthouse.", "Its answer gives the logits.")
TOKENS = flags.DEFINE_integer("tokens", 128, "Decode steps to time.", lower_bound=2)
THREADS = flags.DEFINE_integer("threads", None, "CPU workers. By default they follow the cores.")

_USUAL: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
_SETTINGS: tuple[dict[str, Any], ...] = (
    _USUAL,
    _USUAL | {"repetition_penalty": 1.1},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 1.0},
)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with load(MODEL.value, threads=THREADS.value, drafts=0) as llm:
        if llm.tokenizer is None:
            raise ValueError(f"--model={MODEL.value} has no tokenizer; give one that has")
        llm.stop_ids, prompt = frozenset(), llm.tokenizer.encode(PROMPT.value)
        answer = llm.generate(prompt, TOKENS.value, seed=0, **_USUAL)  # It also compiles, and warms the caches.
        greedy, sampled = (llm.generate(prompt, TOKENS.value, seed=0, **options) for options in ({}, _USUAL))
        logits = llm.logits(prompt + answer.token_ids)[len(prompt) - 1 :]

    step = 1e3 / greedy.tokens_per_second
    print(f"ms a step: greedy {step:.2f}, with the first settings below {1e3 / sampled.tokens_per_second:.2f}")
    print("ms a token  of a greedy step  settings")
    for options in _SETTINGS:
        cost = 1e3 * sampling_seconds(logits, Request(np.array(prompt), 1, Sampling(seed=0, **options)))
        print(f"{cost:10.3f}{cost / step:18.1%}  {', '.join(f'{name}={value}' for name, value in options.items())}")


def sampling_seconds(logits: np.ndarray, request: Request) -> float:
    """The mean, over the rows of `logits`, of the fastest of three calls."""
    vocabulary, choose, seconds = logits.shape[1], jax.jit(sampler.sample_rows), []
    own = jax.tree.map(lambda array: array[None], sampler.RowSampling.of(request, vocabulary))
    for position, row in enumerate(logits):
        arguments = row[None], own, np.zeros((1, vocabulary), np.int32), np.array([position], np.int32)
        arguments, calls = jax.block_until_ready(jax.device_put(arguments)), []
        for _ in range(3):
            started = time.perf_counter()
            choose(*arguments).block_until_ready()
            calls.append(time.perf_counter() - started)
        seconds.append(min(calls))
    return float(np.mean(seconds))


if __name__ == "__main__":
    app.run(main)
