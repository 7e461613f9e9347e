"""Keeps compiled programs on disk, so that the next start is quick."""

import contextlib
import os
import shutil
import time
import warnings
from pathlib import Path

import jax
from jax._src import compilation_cache

_CHECKED = ".checked"  # Entries older than this file are known to be whole.
_CLOCK_SECONDS = 2  # A file's times can be this coarse.
_LEAST_ROOM = 16 << 20
_FIRST_BYTES = {b"\x78", b"\x28"}  # of zlib and of zstd, which JAX prefers where it is installed


def use_disk_cache() -> None:
    """Gives JAX's compilation cache a folder, unless the user has chosen one or turned the cache off, and mends it."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _choose_folder()
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or not os.access(folder, os.W_OK):
        return
    with contextlib.suppress(OSError):  # The cache only saves time.
        _remove_damaged(Path(folder))
    if shutil.disk_usage(folder).free < _LEAST_ROOM:
        warnings.warn(
            f"the disk that holds {folder} is full, so compiled programs cannot be kept for the next start;"
            " make room, or set JAX_COMPILATION_CACHE_DIR to a folder on another disk",
            RuntimeWarning,
            stacklevel=4,
        )


def _choose_folder() -> None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax-moe-offload"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # With no home to write to, every start compiles.
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _remove_damaged(folder: Path) -> None:
    """Removes entries that a full disk or a kill cut short. JAX writes in place, and never replaces an entry."""
    stamp, now = folder / _CHECKED, time.time() - _CLOCK_SECONDS
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in folder.glob("jit_*-cache"):
        with contextlib.suppress(FileNotFoundError):  # Another process removed it.
            if entry.stat().st_ctime >= checked and _is_damaged(entry.read_bytes()):
                entry.unlink()
    stamp.touch()
    os.utime(stamp, (now, now))


def _is_damaged(entry: bytes) -> bool:
    if entry[:1] in _FIRST_BYTES - {compilation_cache.compress_executable(b"")[:1]}:
        return False  # It belongs to another environment, and this one cannot tell.
    try:
        compilation_cache.decompress_executable(entry)
    except Exception:  # Each compression library has its own.
        return True
    return False
