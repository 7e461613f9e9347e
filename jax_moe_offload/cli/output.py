"""What commands print and write. Results go to stdout, and progress to stderr."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

# Every control character but tab and newline. An escape sequence is inert without its first byte, however it is split.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drops whatever a terminal would obey instead of showing."""
    return _CONTROL.sub("", text)


def print_stream(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            print(printable(piece), end="", flush=True)
    finally:
        print(flush=True)


def drafts_note(drafted: int, accepted: int) -> str:
    return f", {accepted} of {drafted} drafts accepted" if drafted else ""


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns: the first to the left, the others to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for first, *others in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())


def output_path(flag: str, value: str) -> Path:
    """Checks that a file can go where `--flag` says, so that a long run does not end in a typing mistake."""
    path = Path(value).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--{flag}={value} cannot be written; name a file in a folder that exists")
    return path


def write_json(path: str | Path, results: object) -> None:
    """Writes results, which may hold NumPy scalars and arrays."""
    text = json.dumps(results, indent=2, default=lambda value: value.tolist())
    try:
        output_path("json", str(path)).write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ValueError(f"--json={path} cannot be written ({error.strerror}); make room, or name another") from error


class ProgressLines:
    """A `Progress` that prints a line for each stage. No thread draws while a timing runs."""

    def __init__(self) -> None:
        self._stage = ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage = stage
            print(f"{stage}...", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stage = ""


class ProgressBars:
    """A `Progress` that draws a bar for each stage, until its `with` block ends. It may be entered again."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = self._new_bars()
        self._tasks: dict[str, TaskID] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage not in self._tasks:
            self._bars.start()  # Not earlier, since a download draws bars of its own.
            self._tasks[stage] = self._bars.add_task(stage)
        self._bars.update(self._tasks[stage], completed=done, total=total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks:
            self._bars.stop()
            # If these were started again, they would erase as many lines of the screen as they last had.
            self._bars, self._tasks = self._new_bars(), {}

    def _new_bars(self) -> Progress:
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        return Progress(*columns, console=self._console, transient=True, redirect_stdout=False)


def progress_bars() -> ProgressBars | ProgressLines:
    """Bars on a terminal, and lines off it."""
    console = Console(stderr=True)
    return ProgressBars(console) if console.is_terminal else ProgressLines()
