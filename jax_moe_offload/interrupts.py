"""Handles Ctrl-C during imports, finalizers and exit, where `KeyboardInterrupt` goes wrong. It imports quickly."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

STATUS = 130
_SHOW_CURSOR = "\x1b[?25h"  # A progress bar may have hidden it.


def exit_now(message: str = "") -> NoReturn:
    """Skips the interpreter's shutdown, which aborts the process if a thread is still inside XLA."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # closed, or interrupted in a write
            sys.stdout.flush()
        os.write(2, (_SHOW_CURSOR * os.isatty(2) + message).encode())
    finally:
        os._exit(STATUS)


@contextlib.contextmanager
def exiting_if_interrupted() -> Iterator[None]:
    """For a wait at exit. Python would print the interrupt, and go on to shut down beside the running threads."""
    try:
        yield
    except KeyboardInterrupt:
        exit_now()


def is_interrupt(error: BaseException | None) -> bool:
    """Whether this is a `KeyboardInterrupt`, or was raised because of one."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


class Handler:
    """Takes over Ctrl-C for the rest of a command's process.

    It ends the process at once, except inside `raising`: an extension module that is interrupted as it is imported can
    crash or lose the interrupt.
    """

    def __init__(self, message: str) -> None:
        self._message, self._raises = message, False
        self._report_unraisable: Callable[[Any], object] = sys.unraisablehook
        # A background job ignores Ctrl-C, and must go on doing so.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)
            sys.unraisablehook = self._on_unraisable

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """Ctrl-C raises `KeyboardInterrupt` here. A second one, while the first is cleaned up after, does not wait."""
        self._raises = True
        try:
            yield
        finally:
            self._raises = False

    def _on_signal(self, *_: object) -> None:
        if self._raises and not is_interrupt(sys.exception()):
            raise KeyboardInterrupt
        exit_now(self._message)

    def _on_unraisable(self, unraisable: Any) -> None:
        """Python drops an interrupt that lands in a finalizer or in JAX's garbage collection hook. Send it again."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        else:
            self._report_unraisable(unraisable)
