"""Handles one request to the model: reads its body, takes its place, runs it, and ends it if the client leaves."""

import asyncio
import contextlib
import json
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.exchange import Exchange, ServedModel
from jax_moe_offload.server.fields import Fields
from jax_moe_offload.server.log import CLIENT_LEFT, Entry
from jax_moe_offload.server.relay import Relay
from jax_moe_offload.server.service import Service
from jax_moe_offload.server.settings import LARGE_BODY_BYTES, MOST_BODY_BYTES

_WRITE_SECONDS = 0.025  # A stream writes no more often than this, however quickly its tokens come.
_EVENTS_AT_ONCE = 256  # Other requests get the event loop between two such writes.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RequestHandler(Response):
    """A response that speaks ASGI itself, since Starlette's responses detect a disconnect only while they stream."""

    def __init__(self, service: Service, protocol: Callable[[Fields, ServedModel], Exchange]) -> None:
        super().__init__()
        self._service, self._protocol = service, protocol
        self._streaming: Exchange | None = None  # once its headers are sent
        self._relay: Relay | None = None
        self._places = contextlib.ExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, entry = self._service, Entry.of(scope)
        try:
            model = service.ready_model()
            ending = await _first(self._serve(Request(scope, receive), model, send), service.raise_once_aborted())
        except ClientDisconnect:
            entry.status = CLIENT_LEFT
            return
        except Exception as cause:
            error = ApiError.of(cause)
            entry.status, entry.outcome = error.status, error.code
            ending = self._streaming.fail(error) if self._streaming else error.response(scope)
            traceback.clear_frames(cause.__traceback__)  # The frames hold the body, in a cycle with the error.
        finally:
            # Before the last write, so that a client that sends its next request at once finds its place free.
            if self._relay is None:
                self._places.close()
            else:
                self._relay.close()
                self._relay.after_threads(self._places.close)
            service.metrics.requests.labels(scope["path"], entry.status or 200).inc()
            service.count_ended(entry)
        if isinstance(ending, Response):
            await ending(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": ending.encode()})

    async def _serve(self, request: Request, model: ServedModel, send: Send) -> Response | str:
        body = await read_body(request, self._service, MOST_BODY_BYTES)
        self._places.enter_context(self._service.places(1))
        return await _first(self._answer(body, model, send, Entry.of(request.scope)), _raise_once_gone(request.receive))

    async def _answer(self, body: bytes, model: ServedModel, send: Send, entry: Entry) -> Response | str:
        """Returns the whole response, or the end of its stream."""
        service, prepare = self._service, self._service.preparers.run
        exchange = await prepare(lambda: self._protocol(Fields.parse(body), model), len(body) > LARGE_BODY_BYTES)
        if exchange.choices > (most := service.settings.max_requests):
            message = f"the request asks for {exchange.choices} answers, and the limit is {most} (--max_requests)"
            raise ApiError(400, f"{message}; lower n, or send fewer prompts at once")
        # Choices beyond what the engine can run would only wait in its queue, ahead of every later request.
        at_once = min(exchange.choices, model.llm.plan.layout.rows)
        more_places = self._places.enter_context(contextlib.ExitStack())
        more_places.enter_context(service.places(at_once - 1))
        choices, stats = await prepare(lambda: (exchange.open(), model.llm.pool.stats()))
        if choices:  # A count of tokens has none.
            entry.choices, entry.pool_before = choices, (model.llm.pool, stats)
            entry.prepared_seconds = time.monotonic() - entry.arrived
            service.answering.append(entry)

        relay = self._relay = Relay(choices, service.readers, at_once, exchange.streams, exchange.wants_logprobs)
        relay.after_threads(more_places.close)  # Once its answers are made, a slow reader keeps only one place.
        if exchange.streams:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._streaming = exchange
            await _write(send, exchange.begin(choices[0].prompt_tokens))
            await self._stream(exchange, relay, send)
        await asyncio.shield(relay.made)  # The relay must still be able to wait for its threads.
        results = relay.results
        entry.outcome = ", ".join(sorted({result.finish_reason for result in results} - {"cancelled"}))
        if exchange.streams:
            return exchange.end(results)
        return Response(await prepare(lambda: json.dumps(exchange.whole(results))), media_type="application/json")

    async def _stream(self, exchange: Exchange, relay: Relay, send: Send) -> None:
        ping_seconds = self._service.settings.ping_seconds
        ended, ping_due = False, time.monotonic() + ping_seconds
        while not ended:
            await relay.wait(ping_due - time.monotonic(), for_event=True)
            is_made = relay.made.done()  # Before the events are taken, so that none comes after the last take.
            text = "".join(exchange.write(index, event) for index, event in relay.take(_EVENTS_AT_ONCE))
            ended = is_made and not relay.backlog
            if text or time.monotonic() >= ping_due:
                await _write(send, text or exchange.ping())
                ping_due = time.monotonic() + ping_seconds
            await (asyncio.sleep(0) if relay.backlog > _EVENTS_AT_ONCE or is_made else relay.wait(_WRITE_SECONDS))


async def _first(*rivals: Awaitable[Any]) -> Any:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def read_body(request: Request, service: Service, most_bytes: int) -> bytes:
    too_large = f"the body is over the limit of {most_bytes:,} bytes; send less"
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise ApiError(413, too_large)
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"the body's Content-Encoding is {encoding!r}; send it uncompressed")
    body, seconds = bytearray(), service.settings.body_seconds
    try:
        async with asyncio.timeout(seconds), contextlib.AsyncExitStack() as upload:
            async for chunk in request.stream():
                if len(body) <= LARGE_BODY_BYTES < len(body) + len(chunk):
                    upload.enter_context(service.large_upload())
                body += chunk
                if len(body) > most_bytes:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {seconds:g} s") from None
    return bytes(body)


async def _raise_once_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def _write(send: Send, text: str) -> None:
    if text:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
