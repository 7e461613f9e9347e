"""Compiles `driver.cc` against the user's llama.cpp, and talks to it."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_moe_offload.bench.llama_cpp import LLAMA_CPP, program_error, run_program

_SOURCE = Path(__file__).with_name("driver.cc")


class Build(NamedTuple):
    checkout: Path
    libraries: Path
    compiler: list[str]

    def compile_driver(self, program: Path) -> None:
        headers = [f"-I{self.checkout / folder}" for folder in ("include", "ggml/include")]
        # An RPATH, unlike a RUNPATH, also finds the libraries' own dependencies in a build that has been moved.
        linking = [f"-L{self.libraries}", "-Xlinker", f"-rpath={self.libraries}", "-Wl,--disable-new-dtags"]
        command = [*self.compiler, "-std=c++17", "-O1", "-w", *headers, str(_SOURCE), "-o", str(program), *linking]
        run_program(f"compiling {_SOURCE.name}", [*command, "-lllama", "-lggml", "-lggml-base"])


def find_build(where: str | Path) -> Build:
    """`where` is a build folder inside a checkout, its `bin`, or a checkout with a `build` in it."""
    path = Path(where).expanduser().absolute()
    folders = path, path / "bin", path / "build" / "bin"
    libraries = next((folder for folder in folders if (folder / "libllama.so").exists()), None)
    if libraries is None:
        raise ValueError(f"--llama_cpp={where} has no libllama.so; give the folder of a build with shared libraries")
    checkout = next((folder for folder in libraries.parents[:3] if (folder / "include/llama.h").exists()), None)
    if checkout is None:
        raise ValueError(f"--llama_cpp={where} has no include/llama.h above it; give a build inside its checkout")
    if "moe_cache_cpu_share" not in (checkout / "include/llama.h").read_text(errors="replace"):
        raise ValueError(f"the {LLAMA_CPP} in {checkout} has no moe_cache_cpu_share in llama.h; build a newer one")
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(compiler[0]):
        raise ValueError(f"{compiler[0]} was not found, and {LLAMA_CPP}'s driver needs it; name a C++ compiler in CXX")
    return Build(checkout, libraries, compiler)


class Tokens(NamedTuple):
    """A request. The first `prompt` ids are its prompt, and each of the others is a decode step."""

    ids: np.ndarray
    prompt: int

    @property
    def steps(self) -> int:
        return len(self.ids) - self.prompt


class Timing(NamedTuple):
    prompt_ms: float
    decode_ms: float  # of all the steps


class DriverProcess:
    """One loaded model. If llama.cpp crashes, the call raises RuntimeError, and the next context loads it again."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[str] | None = None
        self._open = contextlib.ExitStack()

    def new_context(self, cache_bytes: int, cpu_share: float, positions: int, batch: int, threads: int) -> int:
        """Replaces the last one, so the MoE cache starts empty. Returns the bytes that llama.cpp now has on the GPU."""
        if self._process is None:
            self._errors = self._open.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
            environment = os.environ | {"GGML_NO_BACKTRACE": "1"}  # A backtrace would bury the reason for a crash.
            pipe = subprocess.PIPE
            self._process = self._open.enter_context(
                subprocess.Popen(
                    self._command, stdin=pipe, stdout=pipe, stderr=self._errors, text=True, env=environment
                )
            )
        return int(self._ask("context", cache_bytes, cpu_share, positions, batch, threads))

    def time(self, request: Tokens) -> Timing:
        """The KV cache starts empty."""
        return Timing(*map(float, self._ask("request", request.prompt, *request.ids.tolist()).split()))

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process = None
        with contextlib.suppress(BrokenPipeError):
            self._open.close()

    def _ask(self, *words: object) -> str:
        process = self._process
        assert process and process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # Its exit status and its errors say more.
            print(" ".join(map(str, words)), file=process.stdin, flush=True)
        if answer := process.stdout.readline():
            return answer
        status = process.wait()
        self._errors.seek(0)
        error = program_error(LLAMA_CPP, status, self._errors.read())
        self.close()
        raise error
