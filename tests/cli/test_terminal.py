"""What the commands do only at a terminal: editing a message, and drawing progress bars."""

import io
import sys
import threading
from types import SimpleNamespace

from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console

from jax_moe_offload.cli import output, reading


def test_a_pasted_block_is_one_message_and_the_history_recalls_it(monkeypatch):
    for name in ("stdin", "stdout"):
        monkeypatch.setattr(sys, name, SimpleNamespace(isatty=lambda: True))
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        messages = reading.chat_messages()
        keys.send_text("\x1b[200~one\rtwo\x1b[201~\r")
        assert next(messages) == "one\ntwo"
        typist = threading.Timer(0.3, keys.send_text, ["\x1b[A\x1b\rthree\r"])  # The history loads once it prompts.
        typist.start()
        assert next(messages) == "one\ntwo\nthree"
        keys.send_text("unsent\x03\x04")
        assert list(messages) == []


def test_a_later_progress_bar_does_not_erase_the_message_above_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    bars = output.ProgressBars(Console(file=screen, force_terminal=True, width=80))
    with bars:
        for stage in ("Loading dense weights", "Loading experts"):
            bars(stage, 0, 1)
    start = screen.tell()
    with bars:
        bars("Compiling", 0, 1)
    later = screen.getvalue()[start:]
    assert "Compiling" in later and later.count("\x1b[1A") == later.count("\n")  # As many lines up as down.
