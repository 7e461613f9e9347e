"""The page's routes. Its files hold no data and need no key, since a browser cannot send one when it opens a page."""

import json
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from jax_moe_offload.server.handler import read_body
from jax_moe_offload.server.log import CLIENT_LEFT
from jax_moe_offload.server.page.state import state
from jax_moe_offload.server.service import Service
from jax_moe_offload.server.settings import LARGE_BODY_BYTES

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self';"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # A link's host name could carry a conversation's secrets.
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}

FILES = {
    "/" if path.name == "index.html" else f"/page/{path.name}": path
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _TYPES
}
PATHS = (*FILES, "/page/state", "/page/markdown")


def add_page(app: FastAPI, service: Service) -> None:
    async def file(request: Request) -> Response:
        path = FILES[request.scope["path"]]
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])

    async def live_state(request: Request) -> Response:
        body = json.dumps(await state(service, "pool" in request.query_params))
        return Response(body, headers=_HEADERS, media_type="application/json")

    async def markdown(request: Request) -> Response:
        try:
            body = await read_body(request, service, LARGE_BODY_BYTES)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        blocks = await service.renderer.blocks(body.decode(errors="replace"))
        return Response(blocks, headers=_HEADERS, media_type="application/json")

    for route in FILES:
        app.add_route(route, file)
    app.add_route("/page/state", live_state)
    app.add_route("/page/markdown", markdown, ["POST"])
