"""The log's line for each request, and its progress on a long one."""

import logging
import re
import threading

import pytest
from support.probes import wait_for
from support.serving import (
    BODIES,
    CHAT,
    COMPLETIONS,
    KEY,
    client_of,
    endless,
    metric,
    sent,
    serving,
)


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, api_key=KEY) as server:
        yield server.url


@pytest.fixture
def logged(caplog):
    """Waits for a line of the server's log that matches a pattern."""

    def find(pattern):
        return next(filter(None, (re.fullmatch(pattern, line) for line in caplog.messages)), None)

    def logged(pattern):
        wait_for(lambda: find(pattern))
        return find(pattern)

    caplog.set_level(logging.INFO, "jax_moe_offload.server")
    return logged


def test_a_requests_line_has_its_tokens_and_hits(http, llm, logged):
    body = endless(CHAT, messages=[{"role": "user", "content": "Once more, and from the cache. " * 2}], max_tokens=7)
    http.post(CHAT, json=body)
    before, response = llm.pool.stats(), http.post(CHAT, json=body)
    during, usage = llm.pool.stats() - before, response.json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached == 64
    logged(
        rf"#{response.headers['x-request-id']} POST {CHAT} 200 max_new_tokens in [\d.]+ s;"
        rf" prompt {usage['prompt_tokens']}, cached {cached}, new 7; first token [\d.]+ s, [\d.]+ tokens/s;"
        rf" hits {during.hit_rate:.1%}, swaps {during.swaps}"
    )


def test_refusals_are_logged_without_what_the_client_wrote(http, logged, caplog):
    http.get("/health"), http.get("/metrics")
    for response, line in (
        (http.post(CHAT, json=BODIES[CHAT] | {"private": "private"}), f"POST {CHAT} 400 Bad Request"),
        (http.post(COMPLETIONS, json={"prompt": "private" * 99}), f"POST {COMPLETIONS} 400 context_length_exceeded"),
        (http.post(f"{CHAT}?key=private", headers={"x-api-key": "private"}), f"POST {CHAT} 401 Unauthorized"),
        (http.post(CHAT, headers={"origin": "http://private"}), f"POST {CHAT} 403 Forbidden"),
        (http.request("PRIVATE", "/private"), "? (another path) 404 Not Found"),
        (http.get("/v1/models/private"), "GET /v1/models 200 OK"),
    ):
        logged(rf"#{response.headers['x-request-id']} {re.escape(line)} in [\d.]+ s")
    assert not re.search(f"private|{KEY}|health|metrics", "".join(caplog.messages), re.IGNORECASE)


def test_a_long_request_shows_its_progress_and_counts_though_its_client_leaves(llm, brake, logged):
    turns = threading.Semaphore(0)

    def one_step_a_turn(usage):
        for _ in usage.call_tokens:  # The model has one layer, and several steps may be counted at once.
            assert brake.released.is_set() or turns.acquire(timeout=60)

    llm.pool.observers[-1] = one_step_a_turn
    try:
        with serving(llm, progress_seconds=0.02) as server, client_of(server.url) as http:
            with sent(server.url, COMPLETIONS, endless(COMPLETIONS, prompt="Unheard of")):
                logged(r"#1 after \d+ s: reading the prompt, \d+ of 10 tokens")
                with sent(server.url, CHAT, endless(CHAT)):
                    logged(r"#2 after \d+ s: waiting for its turn")
                logged(rf"#2 POST {CHAT} 499 client left in [\d.]+ s; prompt \d+, cached 0, read 0, new 0.*")
                turns.release(5)
                logged(r"#1 after \d+ s: writing, [2-5] tokens at [\d.]+ tokens/s")
            line = logged(rf"#1 POST {COMPLETIONS} 499 client left in .* prompt 10, cached 0, new ([2-5]); .*")
            counts = [metric(http, "jmo_tokens_total", kind=kind) for kind in ("prompt", "generated")]
            assert counts == [10, int(line[1])]
    finally:
        llm.pool.observers[-1] = brake
        brake.released.set()
        turns.release()
