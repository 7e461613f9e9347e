"""What goes wrong with a request, and how each protocol says so."""

import json
import logging
from typing import Any, Self

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from jax_moe_offload.errors import PoolError, PromptTooLongError

_MOST_MESSAGE_CHARACTERS = 2000  # A message may quote the request.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_MOST_MESSAGE_CHARACTERS])
        self.status, self.param, self.code = status, param, code or _OPENAI_CODES.get(status)

    @classmethod
    def of(cls, error: Exception) -> Self:
        """The library raises `ValueError` for bad input. Anything unforeseen is logged, and is a 500."""
        if isinstance(error, cls):
            return error
        if isinstance(error, PoolError):
            return cls(503, f"the model has failed, and the server is stopping: {error}")
        if not isinstance(error, ValueError):
            logging.getLogger(__name__).error("a request failed", exc_info=error)
            return cls(500, f"{type(error).__name__}: {error}")
        if isinstance(error, PromptTooLongError):
            # Clients shorten their history when they see Anthropic's words, or OpenAI's code.
            counts = "{} tokens > {} maximum; shorten it, or raise --max_context"
            cause = counts.format(*error.tokens) if error.tokens else error
            return cls(400, f"prompt is too long: {cause}", code="context_length_exceeded")
        return cls(400, str(error))

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}, "request_id": None}

    def response(self, scope: Scope) -> Response:
        is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        body = self.for_anthropic() if is_anthropic else self.for_openai()
        return Response(json.dumps(body), self.status, _HEADERS.get(self.status), "application/json")
