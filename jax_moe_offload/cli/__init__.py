"""The `jax-moe-offload` command.

A command is a module of this package with `define_flags(flags)`, `run(flags)`, and a docstring whose first line is its
help. It reports a user's mistake by raising `ValueError`.
"""

import importlib
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence
from types import ModuleType

from absl import flags as absl_flags

from jax_moe_offload.cli.output import printable

PROGRAM = "jax-moe-offload"
COMMANDS = ("generate", "chat", "plan", "bench", "simulate", "doctor")
_HELP = ("-h", "-help", "--help")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names (by default the process's arguments), and returns its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report(f"warning: {message}")
            _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        _report("interrupted")
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes stdout once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except absl_flags.Error as error:
        _report(f"{str(error).rstrip('.')}; --help lists the flags")
        return 2
    except (ValueError, OSError, MemoryError, FloatingPointError, RuntimeError) as error:
        _report(str(error))
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in (*_HELP, "help"):
        print(_overview())
        return
    name = arguments[0]
    if name not in COMMANDS:
        raise ValueError(f"{name!r} is not a command; choose from {', '.join(COMMANDS)}")
    command = _import(name)
    flags = absl_flags.FlagValues()
    command.define_flags(flags)
    if any(argument in _HELP for argument in arguments):
        print(_usage(name, command, flags))
        return
    _, *unparsed = flags(arguments)
    if unparsed:
        raise ValueError(
            f"unexpected argument {unparsed[0]!r}; write flags as --name=value, and quote text with spaces"
        )
    command.run(flags)


def _import(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _summary(command: ModuleType) -> str:
    return (command.__doc__ or "").partition("\n")[0]


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{_summary(_import(name))}" for name in COMMANDS)
    return f"usage: {PROGRAM} COMMAND [--flag=value ...]\n\n{commands}\n\n{PROGRAM} COMMAND --help lists its flags."


def _usage(name: str, command: ModuleType, flags: absl_flags.FlagValues) -> str:
    lines = [f"usage: {PROGRAM} {name} [--flag=value ...]", "", _summary(command), ""]
    for flag in (flags[flag_name] for flag_name in flags):
        default = "" if flag.default in (None, []) else f" (default: {flag.default_unparsed})"
        lines += [f"  --{flag.name}", textwrap.indent(textwrap.fill(f"{flag.help}{default}", 94), " " * 6)]
    return "\n".join(lines)


def _report(message: str) -> None:
    print(f"{PROGRAM}: {' '.join(printable(message).split())}", file=sys.stderr)
