"""What commands print and write. Results go to stdout, and progress to stderr."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

# Every control character but tab and newline. An escape sequence is inert without its first byte, however it is split.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drops whatever a terminal would obey instead of showing."""
    return _CONTROL.sub("", text)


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
    output_path("json", str(path)).write_text(text + "\n", encoding="utf-8")


def progress_lines() -> Callable[[str, int, int], None]:
    """Returns `report(stage, done, total)`, which prints a line per stage. No thread draws while a timing runs."""
    stages = [""]

    def report(stage: str, done: int, total: int) -> None:
        if stage != stages[-1]:
            stages.append(stage)
            print(f"{stage}...", file=sys.stderr, flush=True)

    return report


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `report(stage, done, total)`, which draws a bar per stage, or a line per stage off a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            bars.start()  # Not earlier, since a download draws bars of its own.
            tasks[stage] = bars.add_task(stage)
            if bars.disable:
                console.print(f"{stage}...", highlight=False)
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield report
    finally:
        if tasks and not bars.disable:
            bars.stop()
