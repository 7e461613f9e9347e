"""What all requests share: the model once it is ready, the places in the queue, and the threads."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Iterator

from jax_moe_offload.engine.sequence import ProgressEvent
from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.exchange import ServedModel
from jax_moe_offload.server.log import Entry
from jax_moe_offload.server.metrics import Metrics
from jax_moe_offload.server.page.renderer import Renderer
from jax_moe_offload.server.preparers import Preparers
from jax_moe_offload.server.settings import LARGE_BODY_BYTES, MOST_LARGE_UPLOADS, ServerSettings


class Service:
    """Only the event loop's thread changes it, except to set `loading` and `model`."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.model: ServedModel | None = None
        self.loading = ProgressEvent("Opening the model", 0, 0)
        self.answering: list[Entry] = []  # the requests that the engine has
        self.written = 0  # tokens generated for the requests that have ended
        self.metrics = Metrics()
        self.renderer = Renderer()
        self.preparers = Preparers(settings.max_requests)
        self.readers = concurrent.futures.ThreadPoolExecutor(settings.max_requests, "moe-reader")
        self.aborted = asyncio.Event()  # It ends every open request with `abort_error`.
        self.abort_error = ApiError(503, "the server is stopping")
        self._places_taken = self._large_uploads = 0

    def ready_model(self) -> ServedModel:
        if self.aborted.is_set():
            raise ApiError(503, str(self.abort_error))
        if self.model is None:
            raise ApiError(503, "the model is still loading; wait until /health answers 200")
        self.model.llm.pool.check()
        return self.model

    def count_ended(self, entry: Entry) -> None:
        if entry in self.answering:
            self.answering.remove(entry)
            self.written += entry.tally().written
            self.metrics.observe((choice.tally() for choice in entry.choices), entry.prepared_seconds)

    async def raise_once_aborted(self) -> None:
        await self.aborted.wait()
        raise ApiError(503, str(self.abort_error))

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Takes places of `max_requests`, or raises a 429.

        Each place has a preparer and a reader thread, so an admitted request never waits for a thread.
        """
        most = self.settings.max_requests
        if self._places_taken + count > most:
            raise ApiError(429, f"the server has its limit of {most} open requests (--max_requests); try again soon")
        self._places_taken += count
        self.metrics.open.inc(count)
        try:
            yield
        finally:
            self._places_taken -= count
            self.metrics.open.dec(count)

    @contextlib.contextmanager
    def large_upload(self) -> Iterator[None]:
        """Counts a large body while it arrives, to bound the memory of uploads.

        An upload does not count towards `max_requests`, or slow senders could keep everyone else out.
        """
        if self._large_uploads == MOST_LARGE_UPLOADS:
            bodies = f"{MOST_LARGE_UPLOADS} bodies of over {LARGE_BODY_BYTES:,} bytes"
            raise ApiError(429, f"the server is receiving its limit of {bodies}; try again soon")
        self._large_uploads += 1
        try:
            yield
        finally:
            self._large_uploads -= 1

    def close(self) -> None:
        self.readers.shutdown(wait=False, cancel_futures=True)
        self.preparers.close()
        self.renderer.close()
