"""Finds the command that the arguments name, runs it, and turns its errors into one line and an exit status."""

import contextlib
import importlib
import os
import shlex
import sys
import textwrap
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from absl import flags as absl_flags

from jax_moe_offload.cli import COMMANDS, PROGRAM
from jax_moe_offload.cli.output import printable
from jax_moe_offload.interrupts import is_interrupt
from jax_moe_offload.loading.plan import NoRoomError

_HELP = ("-h", "-help", "--help")

Scope = Callable[[], contextlib.AbstractContextManager[None]]


def run(arguments: list[str], running: Scope = contextlib.nullcontext) -> int:
    """The command runs inside `running()`, once it has been imported. Only an interrupt is raised."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report(f"warning: {message}")
            _dispatch(arguments, running)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes stdout once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except absl_flags.Error as error:
        report(f"{str(error).rstrip('.')}; --help lists the flags")
        return 2
    except NoRoomError as error:
        report(f"{error}: {_command_line(arguments, error.changes)}" if error.changes else str(error))
        return 1
    except Exception as error:
        if is_interrupt(error):
            raise KeyboardInterrupt from error
        if not isinstance(error, ValueError | OSError | MemoryError | FloatingPointError | RuntimeError):
            raise
        report(str(error))
        return 1
    return 0


def _command_line(arguments: list[str], changes: dict[str, Any]) -> str:
    """The same command with these flags changed. One given as `--name value` stays, and the later one overrides it."""
    kept = [argument for argument in arguments if not argument.startswith(tuple(f"--{name}=" for name in changes))]
    return shlex.join([PROGRAM, *kept, *(f"--{name}={value}" for name, value in changes.items())])


def _dispatch(arguments: list[str], running: Scope) -> None:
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
    with running():
        command.run(flags)


def _import(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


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


def report(message: str) -> None:
    print(f"{PROGRAM}: {' '.join(printable(message).split())}", file=sys.stderr)
