"""What the server refuses: a bad request, a wrong key, another host or origin, and unsafe settings."""

import json
import math

import pytest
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
    refusal,
    serving,
    user,
)

from jax_moe_offload.server.errors import ApiError
from jax_moe_offload.server.settings import MOST_SCHEMA_BYTES, ServerSettings


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, api_key=KEY, cors_origins=(ORIGIN,), max_requests=PLACES) as server:
        yield server.url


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


def test_an_error_that_quotes_a_request_cannot_pass_for_a_full_context():
    assert ApiError.of(ValueError("the role 'has 9 tokens, and max_context is 8' is unknown")).code is None
