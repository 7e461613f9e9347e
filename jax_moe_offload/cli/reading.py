"""What commands read: a prompt, or a chat's lines. Files are UTF-8, and stdin is in the locale's encoding."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path

MOST_CHARACTERS = 2**26
_BYTE_ORDER_MARK = "\ufeff"  # Windows programs put it before UTF-8 text.


def read_prompt(path: str) -> str:
    """The whole of a file, or of stdin for "-"."""
    if path == "-":
        with _decoding_stdin():
            text = sys.stdin.read(MOST_CHARACTERS + 1).removeprefix(_BYTE_ORDER_MARK)
    else:
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(MOST_CHARACTERS + 1)
        except (OSError, UnicodeDecodeError) as error:
            raise ValueError(f"--prompt_file={path} cannot be read ({error}); give a UTF-8 text file") from error
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the prompt has more than {MOST_CHARACTERS:,} characters, which is the limit; shorten it")
    return text


def read_line(prompt: str) -> str:
    with _decoding_stdin():
        return input(prompt).removeprefix(_BYTE_ORDER_MARK).strip()


@contextlib.contextmanager
def _decoding_stdin() -> Iterator[None]:
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors != "strict":
        sys.stdin.reconfigure(errors="strict")  # In the C locale, Python would hand the bad bytes on to the tokenizer.
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(
            f"the input is not {error.encoding} text; convert it, or name its encoding, as in PYTHONIOENCODING=latin-1"
        ) from error
