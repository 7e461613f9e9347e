"""The library's own exceptions. Bad arguments raise the built-in `ValueError` and `TypeError`."""


class PoolError(RuntimeError):
    """A pool has failed or is closed, so its layers return NaN."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that the library does not run."""
