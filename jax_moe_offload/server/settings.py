"""Where a server listens, whom it lets in, its defaults and its limits."""

import dataclasses
import ipaddress
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_moe_offload.checks import check_count

MOST_BODY_BYTES = 32 << 20  # An agent sends all its screenshots in every request, even to a model that cannot see.
LARGE_BODY_BYTES, MOST_LARGE_UPLOADS = 1 << 20, 32
MOST_CONTAINERS = 2**18  # objects and lists in a body, each of which takes 20 times its bytes once it is parsed
MOST_STORED_BYTES = 256 << 20
SPARE_CONNECTIONS = 384  # beyond `max_requests`
MOST_SCHEMA_BYTES = 128 << 10
MOST_LISTED_TOOLS = 256  # in one list; with namespaces, a request may have up to the library's `MOST_TOOLS`


@dataclasses.dataclass(frozen=True)
class ServerSettings:
    model: str  # the name that clients see
    bind: str = "127.0.0.1"
    port: int = 8000  # 0 takes any that is free
    api_key: str | None = dataclasses.field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    max_requests: int = 128  # running or waiting; each choice that a request has under way counts as one
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # defaults, before the checkpoint's
    reasoning: bool = True  # False asks the model for none, unless a request asks for some
    max_new_tokens: int | None = None  # a cap on every answer
    save_profile: Path | None = None
    progress_seconds: float = 10.0  # between the log's lines on an open request
    header_seconds: float = 30.0  # for a request's headers to arrive
    stall_seconds: float = 30.0  # that a client may leave its answer unread
    body_seconds: float = 60.0  # for a request's body to arrive
    ping_seconds: float = 5.0  # the longest that a stream stays silent
    drain_seconds: float = 60.0  # that open requests get after SIGTERM

    def __post_init__(self) -> None:
        check_count("port", self.port, 0, 65535)
        check_count("max_requests", self.max_requests, 1, 1024)
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens, 1)
        if not self.model.strip():
            raise ValueError("served_model_name is empty; give a name, or leave it out")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ValueError("api_key must be printable ASCII without spaces, and not empty; an HTTP header carries it")
        if self.api_key is None and not is_loopback(self.bind):
            raise ValueError(f"bind={self.bind!r} lets other machines in; give an api_key too, or bind 127.0.0.1")
        for origin in self.cors_origins:
            if origin == "*" and self.api_key is None:
                raise ValueError("cors_origins=* lets every web page in; give an api_key too, or name the origins")
            if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ValueError(
                    f"cors_origins has {origin!r}; give origins such as http://localhost:3000, with no path"
                )


def is_loopback(host: str) -> bool:
    """It resolves no name, since whoever owns a name can point it at loopback."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
