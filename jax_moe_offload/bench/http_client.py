"""The clients of the server's benchmarks. They need only the standard library."""

import concurrent.futures
import contextlib
import http.client
import itertools
import json
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

TIMEOUT_SECONDS = 300
_CODE = b"```python\n" + b"squares = [x * x for x in range(10) if x % 2]\n" * 20


class Timing(NamedTuple):
    """One streamed answer, by its client's clock."""

    sent: float
    first_token: float
    last_token: float
    tokens: int


class StatusError(RuntimeError):
    def __init__(self, response: http.client.HTTPResponse) -> None:
        super().__init__(f"the server answered {response.status}: {response.read().decode()}")
        self.status = response.status


@contextlib.contextmanager
def request(url: str, route: str, body: bytes | None = None) -> Iterator[http.client.HTTPConnection]:
    """Sends a POST, or without a body a GET. Leaving the block hangs up."""
    address = urllib.parse.urlsplit(url).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET" if body is None else "POST", route, body, {"content-type": "application/json"})
        yield connection


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """The JSON of each server-sent event."""
    return (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


def time_clients(url: str, prompts: Sequence[Sequence[str]], max_tokens: int, page: bool) -> list[list[Timing]]:
    """All clients start at once, and each sends its own prompts one after another. `page` adds the web page's load."""
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as threads:
        clients = [threads.submit(lambda own: [time_chat(url, one, max_tokens) for one in own], p) for p in prompts]
        if page:
            _ask_as_the_page(url, clients)
        return [client.result() for client in clients]


def _ask_as_the_page(url: str, until: Sequence[concurrent.futures.Future]) -> None:
    """The web page's heaviest load, while code streams: ten renderings a second, and five reads of the state."""
    for turn in itertools.count():
        for route, body in (("/page/markdown", _CODE), ("/page/state?pool", None))[: 1 + turn % 2]:
            with request(url, route, body) as connection:
                _checked_response(connection).read()
        if not concurrent.futures.wait(until, timeout=0.1).not_done:
            return


def _checked_response(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise StatusError(response)
    return response


def time_chat(url: str, prompt: str, max_tokens: int) -> Timing:
    body = {"model": "any", "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    sent, arrivals, tokens = time.perf_counter(), [], 0
    with request(url, "/v1/chat/completions", json.dumps(body).encode()) as connection:
        for event in events(_checked_response(connection)):
            if "error" in event:
                raise RuntimeError(f"the server's stream failed: {event['error']['message']}")
            if "usage" in event:
                tokens = event["usage"]["completion_tokens"]
            elif event["choices"][0]["delta"].get("content"):
                arrivals.append(time.perf_counter())
    return Timing(sent, arrivals[0], arrivals[-1], tokens)
