"""Requests to the Hugging Face Hub. Its client is imported late: it is slow to import, and a folder needs none."""

import concurrent.futures
import contextlib
import dataclasses
import glob
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from jax_moe_offload.errors import CheckpointError

_Result = TypeVar("_Result")

_PAUSES = 1.0, 2.0, 4.0  # seconds before each retry
_PASSING_STATUSES = 408, 429, 500, 502, 503, 504
_LISTING_TIMEOUTS = 3  # A listing takes several requests, and has this many times the client's timeout for one.


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """One commit of a repository, and its folder in the Hub's cache, which may hold any part of it.

    Attributes:
        sizes: of every file in the repository, by its path. Empty if the Hub is out of reach.
        failure: why the Hub is out of reach, if it is. Then no further request is made.
    """

    hub_id: str
    path: Path
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict, repr=False)
    failure: CheckpointError | None = None

    @classmethod
    def find(cls, hub_id: str, revision: str | None) -> Self:
        """Downloads no file. If the Hub fails or is silent, this is the commit that the cache last saw."""
        import huggingface_hub.constants
        import huggingface_hub.errors

        seconds = _LISTING_TIMEOUTS * huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        try:
            with _explained(hub_id):
                return cls(hub_id, *_within(seconds, lambda: _retried(lambda: _list(hub_id, revision))))
        except CheckpointError as failure:
            is_gone = isinstance(failure.__cause__, huggingface_hub.errors.RevisionNotFoundError)
            if is_gone or (path := _cached(hub_id, revision)) is None:
                raise
            return cls(hub_id, path, failure=failure)

    def download(self, names: Sequence[str], *, quiet: bool) -> None:
        """Those of the files that the repository has and the cache lacks."""
        import huggingface_hub

        if absent := [glob.escape(name) for name in names if name in self.sizes and not (self.path / name).is_file()]:
            with _explained(self.hub_id):
                huggingface_hub.snapshot_download(
                    self.hub_id, revision=self.path.name, allow_patterns=absent, tqdm_class=_bar(shown=not quiet)
                )

    def read(self, name: str, begin: int, end: int) -> bytes:
        """A part of a file, by a range request. A mirror may answer with the whole file, which is read up to `end`."""
        import huggingface_hub.constants
        import huggingface_hub.utils

        wanted = {"Range": f"bytes={begin}-{end - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(self.hub_id),
            huggingface_hub.utils.http_stream_backoff(
                "GET",
                huggingface_hub.hf_hub_url(self.hub_id, name, revision=self.path.name),
                headers=huggingface_hub.utils.build_hf_headers() | wanted,
                timeout=huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
                max_retries=len(_PAUSES),
                base_wait_time=_PAUSES[0],
            ) as response,
        ):
            huggingface_hub.utils.hf_raise_for_status(response)
            kept, position = bytearray(), begin if response.status_code == 206 else 0
            for piece in response.iter_bytes():
                kept += piece[max(begin - position, 0) : max(end - position, 0)]
                position += len(piece)
                if position > end:  # An exact answer is read to its end, which keeps its connection for the next.
                    break
            return bytes(kept)

    def undownloaded(self, names: Sequence[str]) -> list[str]:
        """Those of the files that the cache lacks, though the last listing that it kept has them."""
        listed = _cached_sizes(self.hub_id, self.path.name) or {}
        return [name for name in names if name in listed and not (self.path / name).is_file()]


def _list(hub_id: str, revision: str | None) -> tuple[Path, dict[str, int]]:
    """`snapshot_download` records the commit and its listing in the cache, but hides a failure behind what is there."""
    import huggingface_hub.constants
    import huggingface_hub.hf_api

    api = huggingface_hub.HfApi()
    api.repo_info(hub_id, revision=revision, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
    log = logging.getLogger(huggingface_hub.snapshot_download.__module__)
    log.addFilter(_is_news)
    try:
        path = Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=[], tqdm_class=_bar()))
    finally:
        log.removeFilter(_is_news)
    if (sizes := _cached_sizes(hub_id, path.name)) is None:
        tree = api.list_repo_tree(hub_id, revision=path.name, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, huggingface_hub.hf_api.RepoFile)}
    return path, sizes


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the warning that no file matches the empty list of patterns, which `_list` passes on purpose."""
    return not record.getMessage().startswith("No files matched allow_patterns=[]")


def _bar(*, shown: bool = False) -> type:
    import huggingface_hub.utils

    class Bar(huggingface_hub.utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | ({} if shown else {"disable": True}))

    return Bar


def _cached(hub_id: str, revision: str | None) -> Path | None:
    import huggingface_hub

    with contextlib.suppress(OSError, ValueError):
        return Path(
            huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=[], local_files_only=True)
        )
    return None


def _cached_sizes(hub_id: str, commit: str) -> dict[str, int] | None:
    import huggingface_hub.errors

    try:
        return {entry.path: entry.size for entry in huggingface_hub.get_cached_repo_tree(hub_id, revision=commit)}
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return None


def _retried(request: Callable[[], _Result]) -> _Result:
    """The client retries its downloads, but not its calls of the Hub's API."""
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            responses = (getattr(raised, "response", None) for raised in (error, error.__cause__))
            if not any(response is not None and response.status_code in _PASSING_STATUSES for response in responses):
                raise
        time.sleep(pause)
    return request()


def _within(seconds: float, request: Callable[[], _Result]) -> _Result:
    """The client lists a repository with no timeout, so that runs in a thread which can be left behind."""
    outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="moe-hub", daemon=True).start()
    if not concurrent.futures.wait([outcome], seconds).done:
        raise TimeoutError(f"it gave no list of files in {seconds:g} s; HF_HUB_ETAG_TIMEOUT lengthens that")
    return outcome.result()


@contextlib.contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    import huggingface_hub.errors

    try:
        yield
    except Exception as error:  # The Hub's client raises its own errors and those of whichever HTTP library it uses.
        reason = f"{type(error).__name__}: {' '.join(str(error).split()):.600}"
        if isinstance(error, huggingface_hub.errors.GatedRepoError):
            raise CheckpointError(
                f"{hub_id} is gated; ask for access at https://huggingface.co/{hub_id}, then run `hf auth login`"
                f" or set HF_TOKEN ({reason})"
            ) from error
        raise CheckpointError(
            f"model={hub_id!r} is not a folder, and fetching it from the Hub failed ({reason}); check the spelling,"
            " the revision and the network, and run `hf auth login` if the model is private or gated"
        ) from error
