"""The `jax-moe-offload` command.

A command is a module of this package with `define_flags(flags)`, `run(flags)`, and a docstring whose first line is its
help. It reports a user's mistake by raising `ValueError`.
"""

import gc
import io
import sys
from collections.abc import Sequence

from jax_moe_offload import interrupts

PROGRAM = "jax-moe-offload"
COMMANDS = ("generate", "chat", "serve", "plan", "bench", "simulate", "doctor")
_INTERRUPTED = f"{PROGRAM}: interrupted\n"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names, and returns its exit status.

    Without `argv` the process is the command's own: it takes the process's arguments, and Ctrl-C ends the process.
    """
    handler = interrupts.Handler(_INTERRUPTED) if argv is None else None
    if handler:
        gc.disable()  # Imports make many objects and no garbage, so collecting would only slow the start.
    from jax_moe_offload.cli import dispatch  # JAX takes a second to import, so Ctrl-C is taken over first.

    if handler:
        gc.freeze()
        gc.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model writes characters that a terminal's encoding may lack.
    try:
        return dispatch.run(sys.argv[1:], handler.raising) if handler else dispatch.run(list(argv or ()))
    except KeyboardInterrupt:
        if handler:
            interrupts.exit_now(_INTERRUPTED)
        sys.stderr.write(_INTERRUPTED)
        return interrupts.STATUS
