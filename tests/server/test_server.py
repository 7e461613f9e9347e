"""The server's guards and limits, and how its requests and its process end."""

import concurrent.futures
import contextlib
import json
import logging
import math
import os
import re
import signal
import socket
import threading
import time

import httpx
import jax
import numpy as np
import pytest
from support.probes import wait_for
from support.serving import (
    BODIES,
    CHAT,
    COMPLETIONS,
    CONTEXT,
    COUNT,
    HELLO,
    KEY,
    MESSAGES,
    ORIGIN,
    PLACES,
    RESPONSES,
    client_of,
    connected,
    endless,
    events,
    metric,
    refusal,
    sent,
    serving,
    user,
)

from jax_moe_offload.cancellation import cancellation_point
from jax_moe_offload.cli import main, serve
from jax_moe_offload.conversation.template import ChatTemplate
from jax_moe_offload.generation import LLM, load
from jax_moe_offload.placement import Profile
from jax_moe_offload.server.server import Server
from jax_moe_offload.server.settings import LARGE_BODY_BYTES, MOST_BODY_BYTES, MOST_SCHEMA_BYTES, ServerSettings


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, api_key=KEY, cors_origins=(ORIGIN,), max_requests=PLACES, ping_seconds=0.05) as server:
        yield server.url


class Brake:
    """On the CPU, the engine's own thread calls a pool's observers after each step. This one holds it there."""

    def __init__(self):
        self.released, self.steps = threading.Event(), 0

    def __call__(self, usage):
        self.steps += 1
        assert self.released.wait(60)


@pytest.fixture
def brake(llm, http):
    for route in BODIES:  # A request waits for the engine if it needs a program compiled.
        http.post(route, json=endless(route) | BODIES[route]).raise_for_status()
    llm.pool.observers.append(brake := Brake())
    yield brake
    brake.released.set()
    wait_for(lambda: metric(http, "jmo_requests_open") == 0)
    llm.pool.observers.remove(brake)


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        *((route, {"model": 1}, "model is 1") for route in BODIES),
        *((route, {"top_q": 0}, "top_q is not a field") for route in BODIES),
        *((route, {"repeat_penalty": 1.1, "repeat_last_n": 8}, "repeat_last_n is 8") for route in BODIES),
        *((route, {"mirostat": 2}, "mirostat is not a field") for route in BODIES),
        *((route, {"temperature": -1, "stream": True}, "temperature=-1") for route in BODIES),
        (CHAT, {"temperature": 10**400}, "temperature is too large"),
        (CHAT, {"max_tokens": True}, "max_tokens is true"),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": "data:,"}})}, "image_url"),
        (CHAT, {"messages": user({"type": "text", "text": "x" * CONTEXT}), "stream": True}, "prompt is too long"),
        (CHAT, {"messages": user({"type": "text", "text": "x " * 2**20})}, "prompt is too long"),
        (CHAT, {"messages": user({"type": "text", "text": "\ud800"})}, "not valid JSON"),
        (CHAT, {"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        (CHAT, {"top_p": math.nan}, "not valid JSON"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias has the key 'the'"),
        (CHAT, {"n": PLACES + 1}, "--max_requests"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"modalities": ["audio"]}, "only text"),
        (CHAT, {"tools": [{}] * 257}, "limit is 256"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "json_schema"),
        (COMPLETIONS, {"prompt": [[1, 2], [999]]}, "token id 999"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt is not valid"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'resp_1', which was not found"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id is 'msg_1'"),
        (CHAT, {"samplers": ["temperature"]}, "samplers leaves out"),
        (CHAT, {"max_tokens": -2}, "max_tokens is -2"),
        (RESPONSES, {"input": user({"type": "input_image", "image_url": "data:,"})}, "this model cannot see"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"a": "b" * MOST_SCHEMA_BYTES}}}}, "limit"),
        (RESPONSES, {"text": {"formats": {"type": "json_object"}}}, "text.formats is not a field"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"input": []}, "input is empty"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget": 9}}, "thinking.budget is not a field"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is missing"),
        (
            MESSAGES,
            {"messages": user({"type": "tool_result", "tool_use_id": "", "content": [{"type": "image"}]})},
            "content[0].source.type is missing",
        ),
        (MESSAGES, {"messages": [{"role": "assistant", "content": "I"}]}, "only the assistant's message"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        (MESSAGES, {"system": "x" * CONTEXT}, f"tokens > {CONTEXT} maximum"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(http, route, fields, cause):
    assert cause in refusal(http.post(route, content=json.dumps(BODIES[route] | fields)), 400)


def test_the_key_guards_every_route_but_health(http):
    for route in (*BODIES, COUNT, "/v1/models", "/v1/models/tiny", "/metrics", "/docs", "/health/"):
        for method in ("GET", "POST"):
            assert "API key" in refusal(http.request(method, route, headers={"x-api-key": "wrong"}), 401)
    assert http.get("/health", headers={"x-api-key": ""}).status_code == 200
    assert http.get("/metrics", headers={"x-api-key": "", "authorization": f"bearer {KEY}"}).status_code == 200
    for route, status in {"/docs": 404, "/redoc": 404, "/openapi.json": 404, MESSAGES: 405}.items():
        assert "not a route" in refusal(http.get(route), status)


def test_only_loopback_hosts_and_listed_origins_get_in(http):
    for host in ("localhost:1", "127.0.0.1", "[::1]:8000"):
        assert http.get("/health", headers={"host": host}).status_code == 200
    for host in ("rebound.example", "localhost.example:80", "127.0.0.1.example", "localhost:80@example"):
        assert "Host" in refusal(http.get("/health", headers={"host": host}), 403)
    for origin in ("http://page.example", "null", "http://localhost:3001"):
        assert "--cors_origins" in refusal(http.post(CHAT, json=BODIES[CHAT], headers={"origin": origin}), 403)
    preflight = {"origin": ORIGIN, "x-api-key": "", "access-control-request-method": "POST"}
    for response in (http.options(CHAT, headers=preflight), http.get("/v1/models", headers={"origin": ORIGIN})):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bind": "0.0.0.0"}, "give an api_key"),
        ({"bind": ""}, "give an api_key"),
        ({"api_key": ""}, "not empty"),
        ({"cors_origins": ("*",)}, "every web page"),
        ({"cors_origins": ("localhost:3000/",)}, "origins such as"),
    ],
)
def test_unsafe_settings_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ServerSettings("tiny", **options)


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


def test_a_profile_is_saved_between_requests_and_a_failure_only_warns(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_moe_offload.server.profile_saver._SAVE_SECONDS", 0)
    (path := tmp_path / "later" / "profile.json").parent.mkdir()
    with serving(llm, save_profile=path) as server, client_of(server.url) as http:
        server._saver.save_if_due()
        path.parent.rmdir()  # It is still empty.
        http.post(CHAT, json=BODIES[CHAT])
        with pytest.warns(RuntimeWarning, match="cannot save the profile"):
            server._saver.save_if_due()
        path.parent.mkdir()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(server.wait)
            try:
                wait_for(path.exists)
            finally:
                server.stop()
    assert Profile.load(path).scores == pytest.approx(llm.pool.policy.scores(), abs=1e-4)


@pytest.fixture
def command(folder, monkeypatch):
    """Runs `serve` in this thread, and `client(http, llm, brake)` in another. Gives the status and a future."""
    servers, warmed, brake = [], concurrent.futures.Future(), Brake()
    enter, handler = Server.__enter__, signal.getsignal(signal.SIGTERM)

    def warm_up(llm, wait):
        http = httpx.Client(base_url=servers[0].url, timeout=60, trust_env=False)
        assert "loading" in refusal(http.get("/health"), 503)
        llm.generate("Hello", 2, logit_bias={1: 1})
        llm.pool.observers.append(brake)
        warmed.set_result((http, llm))

    def guarded(client):
        http, llm = warmed.result(120)
        try:
            with contextlib.closing(http):
                wait_for(lambda: http.get("/health").status_code == 200)
                return client(http, llm, brake)
        finally:
            brake.released.set()
            servers[0].stop()

    def run(client, model=folder, *flags):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            result = thread.submit(guarded, client)
            sizes = f"--max_context={CONTEXT}", "--max_batch=2"
            return main(["serve", f"--model={model}", "--port=0", *sizes, *flags]), result

    cpu = jax.devices("cpu")[0]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")  # Or the command sets it for the rest of the run.
    monkeypatch.setattr(serve, "load", lambda *args, **options: load(*args, **options, resident=0.5, device=cpu))
    monkeypatch.setattr(Server, "__enter__", lambda server: servers.append(server) or enter(server))
    monkeypatch.setattr(LLM, "warm_up", warm_up)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_a_model_under_the_home_folder_is_served_by_its_own_name(command, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    _, name = command(lambda http, *_: http.get("/v1/models").json()["first_id"], f"~/{folder.name}")
    assert name.result() == folder.name


def test_flags_set_the_name_the_template_and_the_defaults(command, folder, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ 'off' if enable_thinking is false else 'reasoning' }}")

    def client(http, llm, brake):
        brake.released.set()
        asked = {"reasoning": {"effort": "high"}, "temperature": 2, "max_output_tokens": 1}
        return [http.post(RESPONSES, json=endless(RESPONSES) | fields).json() for fields in ({}, asked)]

    flags = "--served_model_name=mine", "--temperature=0.25", "--noreasoning", "--max_new_tokens=3"
    _, answers = command(client, folder, f"--chat_template={template}", *flags)
    seen = [
        (a["model"], a["temperature"], a["usage"]["input_tokens"], a["usage"]["output_tokens"])
        for a in answers.result()
    ]
    assert seen == [("mine", 0.25, len("off"), 3), ("mine", 2, len("reasoning"), 1)]


def test_the_command_logs_and_starts_from_the_profile_that_it_saves(command, folder, llm, tmp_path, capsys):
    scores = np.arange(llm.pool.placement().size, dtype=float).reshape(llm.pool.placement().shape)
    Profile(scores, llm.pool.shape.hidden, llm.pool.shape.width).save(path := tmp_path / "profile.json")

    def client(http, llm, brake):
        brake.released.set()
        http.post(CHAT, json=BODIES[CHAT]).raise_for_status()
        return llm.pool.placement()

    status, placement = command(client, folder, f"--save_profile={path}", "--policy=static")
    assert status == 0 and (placement.result() == (scores >= np.median(scores))).all()
    assert (Profile.load(path).scores != scores).any()
    assert re.search(rf"^[\d-]+ [\d:]+ #1 POST {CHAT} 200 ", capsys.readouterr().err, re.MULTILINE)


def test_sigterm_lets_an_open_request_finish(command):
    def client(http, llm, brake):
        with http.stream("POST", COMPLETIONS, json=endless(COMPLETIONS, stream=True)) as response:
            os.kill(os.getpid(), signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                for _ in range(1000):
                    http.get("/health")
                    time.sleep(0.02)
            brake.released.set()
            return response.read().decode()

    status, text = command(client)
    assert status == 0 and text.result().count("Sure") == 100 and text.result().endswith("data: [DONE]\n\n")


def test_a_failed_pool_ends_open_requests_and_the_process(command, capsys):
    def client(http, llm, brake):
        with (
            http.stream("POST", COMPLETIONS, json=endless(COMPLETIONS, stream=True)) as stream,
            sent(str(http.base_url), COMPLETIONS, endless(COMPLETIONS)) as whole,
        ):
            wait_for(lambda: sum(llm.activity()) == 2)
            llm.pool.binding().owner.pool.fail("a fault")
            return events(stream.read().decode())[-1], whole.recv(12)

    status, endings = command(client)
    event, status_line = endings.result()
    assert "a fault" in event["error"]["message"] and status_line == b"HTTP/1.1 503"
    assert status == 1 and "a fault" in capsys.readouterr().err
