"""The routes."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from jax_moe_offload.errors import PoolError
from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.exchange import Exchange
from jax_moe_offload.server.guards import BrowserGuard, KeyGuard
from jax_moe_offload.server.handler import RequestHandler
from jax_moe_offload.server.log import RequestLog
from jax_moe_offload.server.page import routes as page
from jax_moe_offload.server.protocols.chat import ChatCompletion
from jax_moe_offload.server.protocols.completions import Completion
from jax_moe_offload.server.protocols.messages import AnthropicMessage, TokenCount
from jax_moe_offload.server.protocols.responses import ModelResponse
from jax_moe_offload.server.service import Service

PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": ModelResponse,
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
}
_POLLED = "/health", "/metrics", *page.PATHS


def create_app(service: Service) -> FastAPI:
    app, settings, started = FastAPI(openapi_url=None, redirect_slashes=False), service.settings, time.time()

    for path, protocol in PROTOCOLS.items():
        app.add_route(path, _endpoint(service, protocol), ["POST"])
    page.add_page(app, service)

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.ready_model()
        return {"status": "ready"}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        name = settings.model
        return {"object": "list", "data": [await model()], "has_more": False, "first_id": name, "last_id": name}

    @app.get("/v1/models/{name:path}")
    async def model() -> dict[str, Any]:
        """It has OpenAI's fields and Anthropic's. Every name means the one model, as it does in a request."""
        context, name = service.ready_model().llm.plan.max_context, settings.model
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
        openai = {"object": "model", "created": int(started), "owned_by": "jax-moe-offload", "max_model_len": context}
        anthropic = {"type": "model", "created_at": date, "display_name": name, "max_input_tokens": context}
        return {"id": name} | openai | anthropic

    for kind in (ApiError, PoolError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    # The last one added runs first. A browser's preflight carries no key, so CORS answers it before the key's guard.
    if settings.api_key is not None:
        app.add_middleware(KeyGuard, settings.api_key, {"/health", *page.FILES})
    if settings.cors_origins:
        app.add_middleware(CORSMiddleware, settings.cors_origins, ["GET", "POST"], allow_headers=["*"])
    app.add_middleware(BrowserGuard, settings)
    app.add_middleware(RequestLog, {*PROTOCOLS, *_POLLED, "/v1/models"}, _POLLED, settings.progress_seconds)
    return app


def _endpoint(service: Service, protocol: type[Exchange]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        return RequestHandler(service, protocol)

    return answer


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"POST to {', '.join(PROTOCOLS)}, or GET /, /v1/models, /health or /metrics"
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.200} is not a route; {routes}")
    return ApiError.of(error).response(request.scope)
