"""llama.cpp on the same GGUF and the same cores, timed by its own llama-bench."""

import json
import shutil
import statistics
from pathlib import Path
from typing import NamedTuple

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP, run_program
from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import CPU_PROMPT, TIMED_PROMPTS, Settings
from jax_moe_offload.bench.stack import SCORED_REQUESTS
from jax_moe_offload.bench.sweep import on_gpu
from jax_moe_offload.bench.workload import SHORT_PROMPT
from jax_moe_offload.checkpoint.gguf.header import is_gguf
from jax_moe_offload.native.machine import default_threads

_PROGRAM = "llama-bench"


class _Timing(NamedTuple):
    milliseconds: list[float]  # of each repetition
    flash_attention: bool
    build: str


def find_llama_bench(where: str) -> Path:
    """`where` is the program, its folder, a build folder, or a checkout with a `build` in it."""
    path = Path(where).expanduser().absolute()
    for candidate in (path, path / _PROGRAM, path / "bin" / _PROGRAM, path / "build" / "bin" / _PROGRAM):
        if shutil.which(candidate):
            return candidate
    raise ValueError(f"--llama_cpp={where} has no {_PROGRAM} that can be run; give that program or its build folder")


def has_gguf(settings: Settings) -> bool:
    return is_gguf(Path(settings.model).expanduser())


def check_comparable(settings: Settings) -> None:
    """Refuses a run in which the two engines would do different work."""
    if settings.trace:
        raise ValueError(f"{LLAMA_CPP} cannot replay --trace={settings.trace} on a GGUF; leave the trace out")


def time_llama_cpp(settings: Settings, program: Path) -> list[Row]:
    """The lengths, the repetitions and the rule for which of them count are those of `Meter.decode` and `.prompt`."""
    if on_gpu():
        raise ValueError(f"{LLAMA_CPP} runs a GGUF on the CPU only; set JAX_PLATFORMS=cpu, or use random weights")
    threads = settings.pool_options.get("threads", default_threads(gpu=False))
    prompt_tokens = settings.prompt_tokens or CPU_PROMPT
    common = {
        "--model": Path(settings.model).expanduser(),
        "--threads": threads,
        "--n-gpu-layers": 0,
        "--device": "none",  # A build with a GPU backend would still send a prompt's products there.
        "--flash-attn": "0,1",  # Which is faster depends on the processor, and differs between decode and prompts.
        "--output": "json",
    }
    decodes = _run(program, common | _test(settings.requests, depth=SHORT_PROMPT, decode=settings.tokens))
    prompts = _run(program, common | _test(TIMED_PROMPTS, prompt=prompt_tokens))
    decode = min(decodes, key=lambda timing: statistics.mean(_scored(timing)))
    prompt = min(prompts, key=lambda timing: statistics.median(timing.milliseconds))
    tokens = settings.tokens * len(_scored(decode))
    row = {
        "peer": LLAMA_CPP,
        "resident": 0.0,
        "ms_per_token": sum(_scored(decode)) / tokens,
        "tokens": tokens,
        "prompt_tokens": prompt_tokens,
        "prompt_ms": statistics.median(prompt.milliseconds),
        "threads": threads,
        "flash_attention": {"decode": decode.flash_attention, "prompt": prompt.flash_attention},
        "build": decode.build,
    }
    return [row]


def _test(repetitions: int, depth: int = 0, prompt: int = 0, decode: int = 0) -> dict[str, int]:
    return {"--repetitions": repetitions, "--n-depth": depth, "--n-prompt": prompt, "--n-gen": decode}


def _scored(decode: _Timing) -> list[float]:
    return decode.milliseconds[1:][-SCORED_REQUESTS:] or decode.milliseconds


def _run(program: Path, options: dict[str, object]) -> list[_Timing]:
    """One timing for each setting of flash attention."""
    command = [str(program), *(str(word) for option in options.items() for word in option)]
    printed = run_program(str(program), command)
    try:
        without, with_flash = (
            _Timing([ns / 1e6 for ns in test["samples_ns"]], bool(test["flash_attn"]), test["build_commit"])
            for test in json.loads(printed)
        )
    except (ValueError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"{program} did not print {_PROGRAM}'s JSON ({type(error).__name__}: {error});"
            f" give the {_PROGRAM} of a recent {LLAMA_CPP}"
        ) from error
    return [without, with_flash]
