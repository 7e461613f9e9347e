"""Reading and replacing a user's files, with errors that say which file and why."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jax_moe_offload.sizes import format_size

PathLike = str | os.PathLike[str]


def open_input(kind: str, path: PathLike, max_bytes: int) -> BinaryIO:
    """Opens a regular file of at most `max_bytes`. `kind` names it in errors."""
    source = _expand(kind, path)
    try:
        status = source.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for a writer.
            raise ValueError(f"the {kind} {path} is not a regular file; give the path of a saved {kind}")
        if status.st_size > max_bytes:
            raise ValueError(
                f"the {kind} {path} has {format_size(status.st_size)}, above the limit of {format_size(max_bytes)}; "
                f"check that it is a {kind}"
            )
        return source.open("rb")
    except OSError as error:
        raise type(error)(f"cannot read the {kind} {path}: {error.strerror}; check the path") from error


@contextlib.contextmanager
def replacing(kind: str, path: PathLike) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and on disk. A failure leaves `path` alone."""
    target = Path(os.path.realpath(_expand(kind, path)))  # Writes through a symbolic link.
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save the {kind} to {path}, which is not a regular file; give a file name")
    temporary = target.with_name(f".{kind}-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        fix = "check that its folder exists, is writable and has room (any earlier file is unchanged)"
        failure = type(error)(f"cannot save the {kind} to {path}: {error.strerror or error}; {fix}")
        failure.errno = error.errno
        raise failure from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _expand(kind: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{path!r} is not a path; give the {kind}'s file name as a string or a Path")
    return Path(os.path.expanduser(path))
