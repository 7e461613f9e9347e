"""Times the server beside `bench`'s own loop, on one loaded model with the same requests and routing.

    python -m jax_moe_offload.bench.serving --model=qwen3.5-35b-a3b --resident=0.5

The model gets a made-up tokenizer with one word for each token, so a config.json is all that it needs.
"""

import concurrent.futures
import dataclasses
import json
import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from absl import app, flags, logging

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.http_client import Timing, time_clients
from jax_moe_offload.bench.rows import Meter, Pausable
from jax_moe_offload.bench.settings import CONTEXT, open_model
from jax_moe_offload.bench.stack import SCORED_REQUESTS
from jax_moe_offload.bench.workload import SHORT_PROMPT, Workload
from jax_moe_offload.checkpoint import Checkpoint, Tokenizer
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.generation import LLM
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.placement import make_policy
from jax_moe_offload.server.server import Server
from jax_moe_offload.server.settings import ServerSettings
from jax_moe_offload.stand_ins import NAMES
from jax_moe_offload.store.quantize import QUANTIZE

MODEL = flags.DEFINE_string("model", NAMES[0], "As for bench: a checkpoint, a config.json or a name.")
RESIDENT = flags.DEFINE_float("resident", 0.5, "The share of experts to keep resident.")
PACKING = flags.DEFINE_enum("quantize", None, QUANTIZE, "Pack the experts.")
THREADS = flags.DEFINE_integer("threads", None, "CPU workers. By default they follow the cores.")
TOKENS = flags.DEFINE_integer("tokens", 256, "Decode tokens of each request.", lower_bound=1)
CLIENTS = flags.DEFINE_multi_integer("clients", [4, 16], "How many at once, after one alone.", lower_bound=2)

_REQUESTS_ALONE, _REQUESTS_EACH = 5, 2


class _Replaying(LLM):
    """A prompt brings its routing, which HTTP has no field for."""

    def expect(self, requests: Sequence[Request]) -> None:
        self._routing = {request.prompt.tobytes(): request.choices for request in requests}

    def _submission(self, prompt: Any, max_new_tokens: Any, sampling: Any, choices: Any = None, **fields: Any) -> Any:
        choices = self._routing[np.asarray(prompt, np.int32).tobytes()]
        return super()._submission(prompt, max_new_tokens, sampling, choices, **fields)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    started, policy = time.perf_counter(), Pausable(make_policy("adaptive"))
    checkpoint = open_model(MODEL.value, PACKING.value)
    options = {"resident": RESIDENT.value, "policy": policy, "host": "all", "threads": THREADS.value}
    # These answers repeat themselves, so drafts would make the server look quicker than the loop, which has none.
    setup = Setup.of(checkpoint, None, None, CONTEXT, PACKING.value, max(CLIENTS.value), options, drafts=0)
    work = Workload.of(checkpoint, None, _REQUESTS_ALONE, TOKENS.value, text=False)
    alone, crowds = work.decode(), [work.prompts(SHORT_PROMPT, n * _REQUESTS_EACH, work.tokens) for n in CLIENTS.value]
    model = setup.load(_silent)
    print(f"{setup.plan}; loaded in {time.perf_counter() - started:.1f} s", flush=True)

    with (
        tempfile.TemporaryDirectory() as folder,
        _Replaying(model, _with_words(checkpoint, setup.decoder.vocabulary, Path(folder)), setup.plan, _silent) as llm,
        Server(ServerSettings(MODEL.value, port=0)) as server,
        # In a process of their own, the clients do not take the engine's GIL.
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):

        def served(
            requests: Sequence[Request], clients: int, tokens: int = work.tokens, page: bool = False
        ) -> list[Timing]:
            llm.expect(requests)
            prompts = [[_words(request.prompt) for request in requests[i::clients]] for i in range(clients)]
            timings = process.submit(time_clients, server.url, prompts, tokens + 1, page).result()
            return [one for own in timings for one in own]

        def forget() -> None:
            """The policy has seen the very requests that come next."""
            model.pool.wait()
            policy.reset(model.pool.layers, model.pool.shape.experts, None)

        started, meter = time.perf_counter(), Meter(model, setup.plan, Driver(model, setup.plan.layout), policy)
        meter.driver.compile([alone[:1]], _silent)
        llm.expect(largest := max(crowds, key=len))
        llm.generate([request.prompt for request in largest], min(2, work.tokens + 1))
        server.offer(llm)
        served(largest, max(CLIENTS.value), min(32, work.tokens))  # The first run of a program is slow.
        print(f"compiled and warmed up in {time.perf_counter() - started:.1f} s", flush=True)

        forget()
        before = meter.decode(alone)["ms_per_token"]
        forget()
        single = served(alone, 1)[-SCORED_REQUESTS:]
        forget()
        watched = served(alone, 1, page=True)[-SCORED_REQUESTS:]
        forget()
        after = meter.decode(alone)["ms_per_token"]
        excess = _ms_per_token(single) / np.mean([before, after]) - 1
        print(f"ms a token: bench {before:.3f}, server {_ms_per_token(single):.3f}, bench again {after:.3f}", end="")
        print(f"; the server takes {excess:+.1%} over their mean")
        print(f"with the requests of an open page: {_ms_per_token(watched):.3f}")
        print("clients  tokens/s in all  ms a token  first token, median ms  longest ms")
        _print_row(1, single)
        for clients, requests in zip(CLIENTS.value, crowds, strict=True):
            forget()
            _print_row(clients, served(requests, clients))


def _with_words(checkpoint: Checkpoint, vocabulary: int, folder: Path) -> Checkpoint:
    """Its template adds nothing and no token stops it, so a chat request is exactly one of `bench`'s."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({_words([i]): i for i in range(vocabulary)}, _words([0])))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"), pretty=False)
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return dataclasses.replace(checkpoint, tokenizer=Tokenizer(folder / "tokenizer.json"), stop_ids=frozenset())


def _words(token_ids: Sequence[int] | np.ndarray) -> str:
    return " ".join(f"t{token}" for token in token_ids)


def _ms_per_token(timings: Sequence[Timing]) -> float:
    return 1e3 * sum(one.last_token - one.first_token for one in timings) / sum(one.tokens - 1 for one in timings)


def _print_row(clients: int, timings: Sequence[Timing]) -> None:
    """The total counts the time of the prompts too."""
    seconds = max(one.last_token for one in timings) - min(one.sent for one in timings)
    speed, waits = sum(one.tokens for one in timings) / seconds, [1e3 * (t.first_token - t.sent) for t in timings]
    row = f"{clients:7}{speed:17.1f}{_ms_per_token(timings):12.2f}{np.median(waits):24.0f}{max(waits):12.0f}"
    print(row, flush=True)


def _silent(stage: str, done: int, total: int) -> None:
    pass


if __name__ == "__main__":
    app.run(main)
