"""Runs `markdown.py` in a process of its own, since in this one it would take the GIL from the engine."""

import asyncio
import concurrent.futures
import contextlib
import json
import subprocess
import sys
from pathlib import Path

from jax_moe_offload.server.errors import ApiError

_MOST_CPU_SECONDS = 3  # for one text. On some input, a highlighter's patterns backtrack almost for ever.


class Renderer:
    """The process starts at the first text, restarts after a text has killed it, and exits when its stdin closes."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "moe-renderer")  # Only it talks to the process.
        self._process: subprocess.Popen[bytes] | None = None

    async def blocks(self, text: str) -> bytes:
        """What `markdown.blocks` returns, in JSON."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, text)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    def _ask(self, text: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            command = [sys.executable, "-P", str(Path(__file__).with_name("markdown.py")), str(_MOST_CPU_SECONDS)]
            # In a session of its own, it does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(text).encode() + b"\n")
            self._process.stdin.flush()
        if (answer := self._process.stdout.readline()).endswith(b"\n"):
            return answer
        self._end_process()
        raise ApiError(422, "the Markdown took too long to render, or its renderer failed; show it as plain text")

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
