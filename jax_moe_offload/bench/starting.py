"""Times servers from the start of their process to the end of their first answer. Any with OpenAI's chat route will do.

    python -m jax_moe_offload.bench.starting "jax-moe-offload serve --model=m.gguf" "llama-server -m m.gguf"

Each command is given a free `--port`. The commands take turns, after one round that warms their caches.
"""

import contextlib
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence

from absl import app, flags

from jax_moe_offload.bench.http_client import TIMEOUT_SECONDS, StatusError, time_chat

REPEATS = flags.DEFINE_integer("repeats", 5, "Timed starts of each command.", lower_bound=1)

_QUESTION, _TOKENS = "Why is the sky blue?", 16
_POLL_SECONDS = 0.1
_STILL_LOADING = 503


def seconds_to_answer(command: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments, started = [*shlex.split(command), "--port", str(port)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and time.perf_counter() - started < TIMEOUT_SECONDS:
                with contextlib.suppress(ConnectionError):
                    try:
                        return time_chat(f"http://127.0.0.1:{port}", _QUESTION, _TOKENS).last_token - started
                    except StatusError as error:
                        if error.status != _STILL_LOADING:
                            raise
                time.sleep(_POLL_SECONDS)
        finally:
            server.kill()
        log.seek(0)
        raise SystemExit(f"{command} gave no answer. It printed:\n{log.read()}")


def main(argv: Sequence[str]) -> None:
    if not (commands := argv[1:]):
        raise app.UsageError("give each server's command, in quotes")
    _, *rounds = (list(map(seconds_to_answer, commands)) for _ in range(1 + REPEATS.value))
    for command, seconds in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{statistics.median(seconds):.1f} s, from {min(seconds):.1f} to {max(seconds):.1f}: {command}")


if __name__ == "__main__":
    app.run(main)
