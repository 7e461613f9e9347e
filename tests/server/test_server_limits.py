"""The limits on bodies, connections and open requests, and what becomes of a client that stalls or leaves."""

import concurrent.futures
import contextlib
import json
import socket
import time

import pytest
from support.probes import wait_for
from support.serving import (
    BODIES,
    CHAT,
    COMPLETIONS,
    COUNT,
    KEY,
    MESSAGES,
    PLACES,
    RESPONSES,
    client_of,
    connected,
    endless,
    metric,
    refusal,
    sent,
    serving,
)

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.conversation.template import ChatTemplate
from jax_moe_offload.server.settings import LARGE_BODY_BYTES, MOST_BODY_BYTES


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, api_key=KEY, max_requests=PLACES, ping_seconds=0.05) as server:
        yield server.url


def test_a_body_is_refused_once_it_is_too_large_or_too_slow(http, url, llm):
    with sent(url, CHAT, {}, length=MOST_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert "limit" in refusal(http.post(MESSAGES, content=iter([b" " * MOST_BODY_BYTES, b"{}"])), 413)
    with serving(llm, body_seconds=0.05) as server, sent(server.url, CHAT, {}, length=3) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_a_429_and_clients_that_leave_are_cancelled(http, url, llm, brake, stream):
    left = metric(http, "jmo_requests_total", status="499")
    with contextlib.ExitStack() as clients:
        for route in BODIES:
            clients.enter_context(sent(url, route, endless(route, stream=stream)))
            wait_for(lambda: brake.steps)  # Or the others might share the first one's span.
        wait_for(lambda: sum(llm.activity()) == PLACES)
        assert metric(http, "jmo_requests_waiting") == PLACES - 1
        assert "--max_requests" in refusal(response := http.post(MESSAGES, json=BODIES[MESSAGES]), 429)
        assert response.headers["retry-after"]
    wait_for(lambda: metric(http, "jmo_requests_total", status="499") == left + PLACES)
    brake.released.set()
    wait_for(lambda: sum(llm.activity()) == 0)
    assert brake.steps <= 3


def test_many_choices_take_turns_and_leave_places_for_others(llm, brake):
    rows = llm.plan.layout.rows
    with (
        serving(llm, max_requests=rows + 1) as server,
        client_of(server.url) as http,
        concurrent.futures.ThreadPoolExecutor() as clients,
    ):
        many = clients.submit(http.post, CHAT, json=BODIES[CHAT] | {"n": rows + 1})
        wait_for(lambda: sum(llm.activity()) >= rows)
        other = clients.submit(http.post, CHAT, json=BODIES[CHAT])
        wait_for(lambda: other.done() or sum(llm.activity()) > rows)
        brake.released.set()
        assert other.result().status_code == 200
        assert [choice["index"] for choice in many.result().json()["choices"]] == list(range(rows + 1))


def test_prompts_are_not_scored_for_a_client_that_has_left(http, url, llm, brake):
    left, prompt = metric(http, "jmo_requests_total", status="499"), [1] * 16
    scoring = {"model": "any", "prompt": [prompt] * (PLACES - 1), "echo": True, "logprobs": 0, "max_tokens": 0}
    llm.stream(prompt, 1, logprobs=0).close()  # It compiles what the server asks for before it scores.
    with sent(url, CHAT, endless(CHAT)):
        wait_for(lambda: brake.steps)
        before = llm.pool.stats()
        with sent(url, COMPLETIONS, scoring):
            wait_for(lambda: sum(llm.activity()) == PLACES)
    wait_for(lambda: metric(http, "jmo_requests_total", status="499") == left + 2)
    brake.released.set()
    wait_for(lambda: sum(llm.activity()) == 0)
    computed = llm.pool.stats() - before
    assert computed.hits + computed.misses < len(prompt)


@pytest.mark.parametrize(
    ("route", "ping"), [(CHAT, ": ping"), (RESPONSES, "event: response.in_progress"), (MESSAGES, "event: ping")]
)
def test_a_stream_pings_while_its_prompt_is_read(http, brake, route, ping):
    with http.stream("POST", route, json=endless(route, stream=True)) as response:
        lines, pings = response.iter_lines(), 0
        while pings < 3:
            pings += next(lines) == ping
        brake.released.set()
        rest = list(lines)
    deltas = [line for line in rest if "Sure" in line and '"delta"' in line]
    assert "".join(deltas).count("Sure") == 100 > len(deltas)  # Tokens that come together are written together.


def test_a_request_that_outlasts_the_drain_gets_an_error(llm, brake):
    with serving(llm, drain_seconds=0.05) as server, sent(server.url, CHAT, endless(CHAT)) as connection:
        wait_for(lambda: brake.steps)
        server.stop()
        server.wait()
        assert connection.recv(12) == b"HTTP/1.1 503"


@pytest.mark.parametrize(
    "first_bytes", [b"", b"POST /v1/chat/comp", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET"]
)
def test_a_connection_that_drips_its_headers_is_closed(llm, first_bytes):
    with serving(llm, header_seconds=0.2) as server, connected(server.url) as connection:
        connection.sendall(first_bytes)
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                time.sleep(0.02)
                connection.sendall(b"x")


def test_silent_connections_and_slow_bodies_give_way_to_a_client_that_asks(llm, monkeypatch):
    monkeypatch.setattr("jax_moe_offload.server.connection.SPARE_CONNECTIONS", 3)
    with serving(llm, max_requests=1) as server, contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connected(server.url)) for _ in range(4)]
        for _ in range(4):
            stack.enter_context(sent(server.url, CHAT, {}, length=99))
        assert [connection.recv(1) for connection in silent] == [b""] * 4
        with client_of(server.url) as http:
            assert http.post(CHAT, json=BODIES[CHAT]).status_code == 200


def test_only_so_many_large_bodies_arrive_at_once(llm, monkeypatch):
    monkeypatch.setattr("jax_moe_offload.server.service.MOST_LARGE_UPLOADS", 1)
    large = BODIES[CHAT] | {"user": "x" * LARGE_BODY_BYTES}
    with serving(llm) as server, client_of(server.url) as http:
        with sent(server.url, CHAT, large, length=MOST_BODY_BYTES):
            wait_for(lambda: server._service._large_uploads)
            assert "bodies of over" in refusal(http.post(CHAT, json=large), 429)
            assert http.post(CHAT, json=BODIES[CHAT]).status_code == 200
        wait_for(lambda: http.post(CHAT, json=large).status_code == 200)


def test_a_stream_that_is_not_read_keeps_one_place_and_is_then_dropped(llm):
    body = endless(CHAT, stream=True, n=4, logprobs=True, top_logprobs=20)
    for seconds, places in ((600, 1), (0.1, 0)):
        with serving(llm, stall_seconds=seconds) as server, client_of(server.url) as http:
            server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Or the kernel would take it all.
            with sent(server.url, CHAT, body) as stalled:
                assert stalled.recv(12) == b"HTTP/1.1 200"
                wait_for(lambda places=places: metric(http, "jmo_requests_open") == places)
                assert metric(http, "jmo_requests_total", status="499") == 1 - places


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, COUNT])
def test_too_many_messages_are_counted_and_not_read(http, route):
    def post(entries):
        name = "input" if route == RESPONSES else "messages"
        return http.post(route, content=f'{{"max_tokens": 1, "{name}": [{",".join(entries)}]}}')

    assert "2,500,002 objects and lists" in refusal(post(["{}"] * 2_500_000), 400)
    assert "has 100,000 entries" in refusal(post(["1"] * 100_000), 400)


def test_a_count_goes_far_past_the_context_and_brackets_in_a_text_are_text(http):
    def count(text):
        return http.post(COUNT, json={"messages": [{"role": "user", "content": text}]}).json()["input_tokens"]

    text = '{"a\\": [[[ ' * 70_000
    assert count(text) - count("") == len(text)


def test_preparing_stops_when_its_client_leaves_and_holds_no_other_up(llm, monkeypatch):
    render, running = ChatTemplate.render, []

    def endless_render(template, messages, *arguments):
        if messages[0]["content"] == "Long":
            running.append(None)
            try:
                while True:
                    cancellation_point()
            finally:
                running.pop()
        return render(template, messages, *arguments)

    monkeypatch.setattr(ChatTemplate, "render", endless_render)
    with serving(llm) as server, client_of(server.url) as http:
        with contextlib.ExitStack() as clients:
            for _ in range(5):
                clients.enter_context(sent(server.url, CHAT, {"messages": [{"role": "user", "content": "Long"}]}))
            wait_for(lambda: len(running) == 5)
            assert http.post(COUNT, json=BODIES[MESSAGES] | {"user": "x" * LARGE_BODY_BYTES}).status_code == 200
        wait_for(lambda: metric(http, "jmo_requests_open") == 0)
        assert not running


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_the_choices_of_a_request_are_prepared_once(http, llm, route, monkeypatch):
    submission, calls = llm._submission, []
    monkeypatch.setattr(llm, "_submission", lambda *given, **named: calls.append(1) or submission(*given, **named))
    body = BODIES[route] | {"n": 3, "json_schema": {"enum": [[1], [2]]}, "max_tokens": 20}
    choices = http.post(route, json=body).json()["choices"]
    texts = [choice["text"] if route == COMPLETIONS else choice["message"]["content"] for choice in choices]
    assert len(calls) == 1 and len(texts) == 3 and all(json.loads(text) in ([1], [2]) for text in texts)
