"""Limits on a connection, which uvicorn leaves to a proxy: their number, and how long one may stall."""

import asyncio
import resource
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from jax_moe_offload.server.settings import SPARE_CONNECTIONS, ServerSettings

_LEAST_READ_BYTES = 64 << 10  # by a client that has fallen behind, in each `stall_seconds`


def most_connections(settings: ServerSettings) -> int:
    """The cap on connections. It leaves the model half of the limit on open files, and raises that limit if needed."""
    wanted = settings.max_requests + SPARE_CONNECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 2 * wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(2 * wanted, hard), hard))
    return min(wanted, soft // 2)


class Connection(H11Protocol):
    """uvicorn's connection, with limits. It ends by `abort`, since `close` would wait for the client to read."""

    def __init__(self, settings: ServerSettings, most: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings, self._most = settings, most
        self._heard = time.monotonic()
        self._header_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So `pause_writing` tells of any byte that the kernel would not take.
        self._time_headers()
        if len(self.connections) > self._most:
            # Drops the unserved connection that has been silent longest. Refusing the new one would let idle
            # connections lock everyone out. The new one is unserved too, so the list is never empty.
            unserved = (one for one in self.connections if isinstance(one, Connection) and not one._is_served())
            min(unserved, key=lambda one: one._heard)._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._header_timer, self._stall_timer)):
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        super().data_received(data)
        self._time_headers()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer is not None:
            self._stall_timer.cancel()

    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_served(self) -> bool:
        """Whether a whole request has come, and is not yet answered. `max_requests` bounds these."""
        return self._has_request() and not self.cycle.more_body

    def _time_headers(self) -> None:
        """Starts or stops the deadline for headers. More bytes do not renew it, so a client cannot drip them."""
        if self._has_request() and self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
        elif not self._has_request() and self._header_timer is None:
            self._header_timer = self.loop.call_later(self._settings.header_seconds, self._abort)

    def _time_reading(self) -> None:
        unread = self.transport.get_write_buffer_size()

        def check() -> None:
            if unread - self.transport.get_write_buffer_size() < _LEAST_READ_BYTES:
                self._abort()
            else:
                self._time_reading()

        self._stall_timer = self.loop.call_later(self._settings.stall_seconds, check)

    def _abort(self) -> None:
        self.connections.discard(self)  # At once, so that the next newcomer does not choose it again.
        self.transport.abort()
