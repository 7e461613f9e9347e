"""Keeps compiled programs on disk, so that a second start is quick."""

import os
from pathlib import Path

import jax


def use_disk_cache() -> None:
    """Gives JAX's compilation cache a folder, unless the user has chosen one or turned the cache off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax-moe-offload"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # With no home to write to, every start compiles.
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
