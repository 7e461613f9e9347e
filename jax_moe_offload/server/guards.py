"""Who may use the server. Both guards run before any route, so no route can forget them."""

import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.settings import ServerSettings, is_loopback

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?")


class BrowserGuard:
    """Checks Origin and Host, since any web page can call loopback, or point its own name there (DNS rebinding)."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._origins = app, settings.cors_origins
        self._checks_host = is_loopback(settings.bind)  # Any other address has names of its own, and a key.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        app = self._app if refusal is None else ApiError(403, refusal).response(scope)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _HOST.fullmatch(host)
        if self._checks_host and not (name and is_loopback(name[1] or name[2])):
            return f"the Host header is {host!r}; call this server localhost or 127.0.0.1"
        is_own_page = origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not is_own_page and origin not in self._origins and "*" not in self._origins:
            return f"the origin {origin!r} is not allowed; name it in --cors_origins"
        return None


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str]) -> None:
        self._app, self._key, self._open_paths = app, key.encode(), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in self._open_paths and not self._has_key(Headers(scope=scope)):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            app = ApiError(401, message).response(scope)
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.encode(), self._key) for key in offered)
