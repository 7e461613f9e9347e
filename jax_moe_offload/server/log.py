"""One line for each request, and progress on a long one. No line holds anything that a client wrote."""

import asyncio
import contextlib
import dataclasses
import http
import itertools
import logging
import re
import time
from collections.abc import Collection, Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax_moe_offload.errors import PoolError
from jax_moe_offload.pool import ExpertPool, Stats
from jax_moe_offload.server.exchange import Choice
from jax_moe_offload.streams import Tally

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it, which no client sees
_ENTRY = "jmo.entry"  # in a request's scope
_METHODS = frozenset(http.HTTPMethod)


@dataclasses.dataclass(eq=False)
class Entry:
    """What is known of a request so far."""

    number: int
    arrived: float = dataclasses.field(default_factory=time.monotonic)
    status: int | None = None  # how it ended, which a stream's headers cannot tell
    outcome: str | None = None  # an error's code, or why its answers ended
    choices: Sequence[Choice] = ()
    prepared_seconds: float = 0.0  # until its choices went to the engine
    pool_before: tuple[ExpertPool, Stats] | None = None

    @staticmethod
    def of(scope: Scope) -> "Entry":
        return scope[_ENTRY]

    def tally(self) -> Tally:
        """The sum over its choices. The times are those of the quickest start and of the fastest answer."""
        each = [choice.tally() for choice in self.choices]
        return Tally(
            prompt=sum(one.prompt for one in each),
            cached=sum(one.cached for one in each),
            read=sum(one.read for one in each),
            written=sum(one.written for one in each),
            has_started=any(one.has_started for one in each),
            prompt_seconds=self.prepared_seconds + min((one.prompt_seconds for one in each if one.written), default=0),
            tokens_per_second=max((one.tokens_per_second for one in each), default=0),
            drafted=sum(one.drafted for one in each),
            accepted=sum(one.accepted for one in each),
        )


class RequestLog:
    """The outermost middleware, so the guards' refusals are logged too. `X-Request-Id` is a request's number here."""

    def __init__(self, app: ASGIApp, routes: Collection[str], polled: Collection[str], progress_seconds: float) -> None:
        """A request to a `polled` route is logged only if it fails, and not while the model loads."""
        self._app, self._routes, self._polled = app, routes, polled
        self._progress_seconds, self._numbers = progress_seconds, itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_polled = scope["path"] in self._polled
        entry = scope[_ENTRY] = Entry(0 if is_polled else next(self._numbers))

        async def send_numbered(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = entry.status or message["status"]
                if entry.number:
                    message["headers"] = [*message["headers"], (b"x-request-id", b"%d" % entry.number)]
            await send(message)

        reporter = asyncio.ensure_future(self._report_progress(entry))
        try:
            await self._app(scope, receive, send_numbered)
        finally:
            reporter.cancel()
            status, seconds = entry.status or 500, time.monotonic() - entry.arrived
            if not (is_polled and status in (200, CLIENT_LEFT, 503)):
                parts = [f"{status} {_outcome(status, entry)} in {seconds:.2f} s", *_tokens(entry), *await _hits(entry)]
                logger.info("#%d %s %s", entry.number or next(self._numbers), self._route(scope), "; ".join(parts))

    def _route(self, scope: Scope) -> str:
        """The method and the route. An unknown path is not shown, since it may be a key pasted into the wrong field."""
        method, path = scope["method"], re.sub(r"^/v1/models/.*", "/v1/models", scope["path"])
        return f"{method if method in _METHODS else '?'} {path if path in self._routes else '(another path)'}"

    async def _report_progress(self, entry: Entry) -> None:
        while True:
            await asyncio.sleep(self._progress_seconds)
            if entry.number:
                logger.info("#%d after %.0f s: %s", entry.number, time.monotonic() - entry.arrived, _progress(entry))


def _outcome(status: int, entry: Entry) -> str:
    """Why the request ended. It is never an error's message, which may quote the request."""
    return "client left" if status == CLIENT_LEFT else entry.outcome or http.HTTPStatus(status).phrase


def _tokens(entry: Entry) -> list[str]:
    if not entry.choices:
        return []
    tally = entry.tally()
    answers = f"{len(entry.choices)} answers, " if len(entry.choices) > 1 else ""
    read = f"read {tally.read:,}, " if tally.read < tally.prompt else ""
    parts = [f"{answers}prompt {tally.prompt:,}, cached {tally.cached:,}, {read}new {tally.written:,}"]
    if tally.written:
        speed = f", {tally.tokens_per_second:.1f} tokens/s" if tally.tokens_per_second else ""
        parts.append(f"first token {tally.prompt_seconds:.2f} s{speed}")
    if tally.drafted:
        parts.append(f"drafts {tally.drafted:,}, accepted {tally.accepted / tally.drafted:.1%}")
    return parts


async def _hits(entry: Entry) -> list[str]:
    """The pool's hits and swaps while the request ran. Requests that run together share these counts."""
    if entry.pool_before is not None:
        pool, before = entry.pool_before
        with contextlib.suppress(PoolError):
            during = await asyncio.to_thread(pool.stats) - before  # It waits for a copy from the GPU.
            if during.hits or during.misses:
                return [f"hits {during.hit_rate:.1%}, swaps {during.swaps:,}"]
    return []


def _progress(entry: Entry) -> str:
    tally = entry.tally()
    if not entry.choices:
        return "receiving and preparing the request"
    if not tally.has_started:
        return "waiting for its turn"
    if not tally.written:
        return f"reading the prompt, {tally.read:,} of {tally.prompt:,} tokens"
    return f"writing, {tally.written:,} tokens at {tally.tokens_per_second:.1f} tokens/s"
