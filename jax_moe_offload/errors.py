"""The library's own exceptions. Bad arguments raise the built-in `ValueError` and `TypeError`."""


class PoolError(RuntimeError):
    """A pool has failed or is closed, so its layers return NaN."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that the library does not run."""


class PromptTooLongError(ValueError):
    """A prompt is past a limit, so that a shorter one would do."""

    def __init__(self, message: str, tokens: tuple[int, int] | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens  # if that limit is the context: how many the prompt has, and how many fit
