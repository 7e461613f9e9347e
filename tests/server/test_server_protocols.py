"""The server's protocols, through their SDKs, with a tiny random model whose words the requests dictate."""

import copy
import json

import anthropic
import jax
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response
from support.checkpoints import JSON_VALUES
from support.prefixes import whole_pages
from support.serving import (
    BODIES,
    CALL,
    CHAT,
    COMPLETIONS,
    CONTEXT,
    HELLO,
    IDS,
    KEY,
    MESSAGES,
    RESPONSES,
    endless,
    events,
    metric,
    refusal,
    saying,
    serving,
    user,
)

from jax_moe_offload.server.response_store import ResponseStore

THINK_AND_CALL = "Hmm", "</think>", "Sure", " thing", *CALL, "<|end|>"
PARAMETERS = {
    "type": "object",
    "properties": {"at": {"enum": ["sky"]}},
    "required": ["at"],
    "additionalProperties": False,
}
FUNCTION = {"name": "look", "parameters": PARAMETERS}


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, api_key=KEY) as server:
        yield server.url


@pytest.fixture(scope="module")
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def prompts(llm, monkeypatch):
    """The messages that reach the library."""
    seen, real = [], llm.respond_streams
    monkeypatch.setattr(llm, "respond_streams", lambda n, *given, **kw: seen.append(given[0]) or real(n, *given, **kw))
    return seen


@pytest.mark.parametrize("stream", [False, True])
def test_chat_gives_reasoning_content_and_a_call(gpt, stream):
    request = dict(model="any", messages=HELLO, tools=[{"type": "function", "function": FUNCTION}])
    request |= dict(reasoning_effort="high", extra_body=saying(*THINK_AND_CALL))
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        chunks = list(gpt.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
        assert len({chunk.id for chunk in chunks}) == 1 and chunks[-1].choices == []
        for chunk in chunks:
            state.handle_chunk(chunk)
    answer = state.get_final_completion() if stream else gpt.chat.completions.create(**request)
    (choice,) = answer.choices
    (call,) = choice.message.tool_calls
    assert choice.message.reasoning == choice.message.reasoning_content == "Hmm"
    assert (choice.message.content, choice.finish_reason) == ("Sure thing", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"at": "sky"})
    assert answer.usage.completion_tokens == len(THINK_AND_CALL)


@pytest.mark.parametrize("stream", [False, True])
def test_responses_gives_items_that_come_back_as_one_turn(gpt, prompts, stream):
    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}, {"type": "namespace", "name": "n", "tools": []}]
    request = dict(model="any", input=HELLO, tools=tools, reasoning={"effort": "low"})
    if stream:
        with gpt.responses.stream(**request, extra_body=saying(*THINK_AND_CALL)) as events:
            seen, answer = list(events), events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert "".join(event.delta for event in seen if event.type == "response.output_text.delta") == "Sure thing"
    else:
        answer = gpt.responses.create(**request, extra_body=saying(*THINK_AND_CALL))
    reasoning, _, call = answer.output
    assert (reasoning.content[0].text, answer.output_text, answer.status) == ("Hmm", "Sure thing", "completed")
    assert answer.usage.output_tokens_details.reasoning_tokens == 1

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "blue"}
    gpt.responses.create(**request | {"input": [*HELLO, *answer.output, result]}, max_output_tokens=1)
    turn, tool = prompts[-1][1:]
    assert (turn["reasoning"], turn["content"]) == ("Hmm", "Sure thing")
    assert json.loads(turn["tool_calls"][0]["function"]["arguments"]) == {"at": "sky"}
    assert tool == {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "blue"}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
def test_messages_gives_blocks_that_come_back_as_one_turn(claude, prompts, stream, display):
    request = dict(model="any", max_tokens=20, messages=HELLO, tools=[{"name": "look", "input_schema": PARAMETERS}])
    request |= dict(thinking={"type": "adaptive", "display": display}, extra_body=saying(*THINK_AND_CALL))
    if stream:
        with claude.messages.stream(**request) as events:
            answer = events.get_final_message()
    else:
        answer = claude.messages.create(**request)
    thinking, text, call = answer.content
    assert thinking.thinking == ("" if display == "omitted" else "Hmm")
    assert (text.text, call.name, call.input, answer.stop_reason) == ("Sure thing", "look", {"at": "sky"}, "tool_use")
    counted = claude.messages.count_tokens(**{key: request[key] for key in ("model", "messages", "tools", "thinking")})
    assert counted.input_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "blue"}]}
    claude.messages.create(**request | {"messages": [*HELLO, {"role": "assistant", "content": answer.content}, result]})
    turn, tool = prompts[-1][1:]
    assert (turn["reasoning"], turn["content"], turn["tool_calls"][0]["id"]) == ("Hmm", "Sure thing", call.id)
    assert tool == {"role": "tool", "tool_call_id": call.id, "content": "blue"}


def responded(http, stream, **fields):
    """A response that is valid as the SDK's type."""
    response = http.post(RESPONSES, json=fields | {"stream": stream})
    assert response.status_code == 200, response.text
    return Response.model_validate(events(response.text)[-1]["response"] if stream else response.json())


@pytest.mark.parametrize("stream", [False, True])
def test_a_later_response_may_refer_to_an_earlier_one_or_its_items(http, prompts, stream):
    tools = [{"type": "function", **FUNCTION}]
    fields = dict(input="Hello", instructions="Once", tools=tools, think=True) | saying(*THINK_AND_CALL)
    first = responded(http, stream, **fields)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "blue"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    responded(http, stream, input=[*HELLO, *(item.to_dict() for item in first.output), result], max_output_tokens=1)
    responded(http, stream, input=[*HELLO, *references, result], max_output_tokens=1)
    third = responded(http, stream, input=[result], previous_response_id=first.id, **saying("Sure", "<|end|>"))
    assert prompts[1] == prompts[2] == prompts[3] and prompts[1][1]["reasoning"] == "Hmm"

    last = responded(http, stream, input="Go", previous_response_id=third.id, store=False, max_output_tokens=1)
    assert prompts[4] == [*prompts[3], {"role": "assistant", "content": "Sure"}, {"role": "user", "content": "Go"}]
    assert "not found" in refusal(http.post(RESPONSES, json={"input": "Go", "previous_response_id": last.id}), 400)


def test_references_add_up_to_no_more_than_a_body(http):
    first = responded(http, False, input=[HELLO[0] | {"unread": "x" * 2**19}], max_output_tokens=1)
    assert "past the limit" in refusal(http.post(RESPONSES, json={"input": [{"id": first.id}] * 65}), 400)


def test_the_store_drops_what_was_unused_for_longest():
    store = ResponseStore(25_000)
    for name in "abc":
        store.add(name, bytes(10_000))
        store.get("a")
    assert [store.get(name) is not None for name in "abc"] == [True, False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_in_a_namespace_is_called_with_it(http, prompts, stream):
    def group(name):
        return {"type": "namespace", "name": name, "description": "Eyes.", "tools": [{"type": "function", **FUNCTION}]}

    tools = [group("mcp__a"), group("mcp__b"), {"type": "function", **FUNCTION, "name": "mcp__b__look"}]
    calls = []
    for namespace, name in (("mcp__a", "look"), ("mcp__b", "look"), (None, "mcp__b__look")):
        choice = {"type": "function", "namespace": namespace, "name": name}
        (call,) = responded(http, stream, input="Hello", tools=tools, tool_choice=choice, temperature=0).output
        assert (call.namespace, call.name, json.loads(call.arguments)) == (namespace, name, {"at": "sky"})
        calls += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "blue"}]
    responded(http, stream, input=HELLO + calls, tools=tools, max_output_tokens=1)
    shown = [turn["tool_calls"][0]["function"]["name"] for turn in prompts[-1][1::2]]
    assert shown[::2] == ["mcp__a__look", "mcp__b__look"] and len(set(shown)) == 3
    (bare,) = responded(http, stream, input="Hello", tools=tools[:1], **saying(*CALL, "<|end|>")).output
    assert (bare.namespace, bare.name) == ("mcp__a", "look")


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_takes_one_text(http, llm, prompts, stream):
    tools, quote = [{"type": "custom", "name": "patch"}], {str(llm.tokenizer.token_id('"')): 50}
    fields = dict(input="Hello", tools=tools, tool_choice=tools[0], logit_bias=quote, temperature=0)
    (call,) = responded(http, stream, **fields).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "")
    items = [
        call.to_dict() | {"input": "a"},
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": ""},
    ]
    responded(http, stream, input=HELLO + items, tools=tools, max_output_tokens=1)
    assert prompts[-1][1]["tool_calls"][0]["function"] == {"name": "patch", "arguments": '{"input": "a"}'}


def test_allowed_tools_narrow_the_choice(http):
    tools = [{"type": "function", **FUNCTION, "name": name} for name in ("other", "look")]

    def respond(given, mode, **fields):
        choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "look"}]}
        return responded(http, False, input="Hello", tools=given, tool_choice=choice, **fields)

    assert respond(tools, "required", parallel_tool_calls=False, temperature=0).output[0].name == "look"
    assert len({respond(given, "auto", max_output_tokens=1).usage.input_tokens for given in (tools, tools[1:])}) == 1


def written(http, route, **fields):
    """The answer's content, and the length of its prompt."""
    response = http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 200, response.text
    body, usage = response.json(), response.json()["usage"]
    if route in (CHAT, COMPLETIONS):
        (choice,) = body["choices"]
        return choice["message"]["content"] if route == CHAT else choice["text"], usage["prompt_tokens"]
    parts = body["content"] if route == MESSAGES else [part for item in body["output"] for part in item["content"]]
    text = "".join(part["text"] for part in parts if part["type"] in ("text", "output_text"))
    return text, usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_last_message_from_the_assistant_is_continued(http, route):
    last = {"input" if route == RESPONSES else "messages": [*HELLO, {"role": "assistant", "content": "One"}]}
    _, opening = written(http, route)
    assert written(http, route, **last, **saying(" thing", "<|end|>")) == (" thing", opening + len("One"))
    assert written(http, route, **last, **saying(" thing", "<|end|>"), enable_thinking=True)[0] == " thing"
    if route == CHAT:
        assert written(http, route, **last, continue_final_message=False)[1] == opening + len("One_assistant:")


@pytest.mark.parametrize("route", BODIES)
def test_other_servers_names_work_and_what_is_off_is_ignored(http, route):
    idle = {"model": None, "cache_prompt": True, "keep_alive": "5m", "safeguards": [{}], "repeat_last_n": -1}
    idle |= {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "dry_multiplier": 0, "dry_base": 1.75, "top_k": 0}
    idle |= {"temperature": 0, "seed": -1, "xtc_probability": 0, "xtc_threshold": 0.1}
    idle |= {"penalize_nl": False, "parse_tool_calls": True, "spaces_between_special_tokens": True, "mcp_servers": []}
    biases = [[IDS["Sure"], 100], [IDS[" thing"], 90], [IDS["Hmm"], 80], [IDS["<|end|>"], False]]
    unlimited = {name: -1 for name in BODIES[route] if name.startswith("max_")}
    assert (
        written(http, route, **idle, **unlimited, logit_bias=biases, repeat_penalty=9, stop=["", "Hmm"])[0]
        == "Sure thing"
    )
    assert written(http, route, logit_bias=biases, repeat_penalty=9, repeat_last_n=0, temperature=0)[0] == "Sure" * 4
    if route == CHAT:
        asked = {"max_tokens": None, "n_predict": -2, "include_reasoning": True}
        assert written(http, route, **asked, **saying("Sure", "<|end|>"))[0] == "Sure"


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_each_way_to_ask_for_reasoning_works_on_each_route(http, route):
    on = {"enable_thinking": True}, {"think": True}, {"thinking": {"type": "between_tools"}}
    on += (
        {"reasoning_effort": "max"},
        {"reasoning": {"enabled": True}},
        {"chat_template_kwargs": {"enable_thinking": True}},
    )
    off = {"enable_thinking": False, "reasoning_effort": "high"}, {"reasoning_budget": 0}, {"think": "none"}
    _, plain = written(http, route)
    assert [written(http, route, **fields)[1] - plain for fields in on + off] == [1] * len(on) + [0] * len(off)


def test_a_checkpoint_that_names_no_sampling_is_sampled_by_the_server_and_not_by_the_library(http, llm):
    assert len({written(http, CHAT, max_tokens=16)[0] for _ in range(3)}) > 1
    assert llm.chat().sampling.temperature == 0


def test_half_a_call_is_never_done(http):
    body = BODIES[RESPONSES] | saying(*CALL) | {"tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 2}
    seen = events(http.post(RESPONSES, json=body | {"stream": True}).text)
    kinds = [event["type"] for event in seen]
    assert "response.output_item.added" in kinds and "response.output_item.done" not in kinds
    assert (kinds[-1], seen[-1]["response"]["output"]) == ("response.incomplete", [])


def test_each_protocol_enforces_a_schema_and_a_named_tool(gpt, claude):
    schema, common = {"type": "json_schema", "schema": PARAMETERS}, {"model": "any", "messages": HELLO}
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": PARAMETERS}}
    chat = gpt.chat.completions.create(**common, response_format=response_format).choices[0].message.content
    response = gpt.responses.create(model="any", input="Hello", text={"format": schema | {"name": "n"}}).output_text
    message = claude.messages.create(**common, max_tokens=99, output_config={"format": schema}).content[0].text
    named = {"type": "function", "name": "look"}
    call = gpt.responses.create(model="any", input="Hello", tools=[named | FUNCTION], tool_choice=named).output[-1]
    tools, choice = [{"name": "look", "input_schema": PARAMETERS}], {"type": "tool", "name": "look"}
    use = claude.messages.create(**common, max_tokens=99, tools=tools, tool_choice=choice).content[-1]
    assert [*map(json.loads, (chat, response, message, call.arguments)), use.input] == [{"at": "sky"}] * 5


@pytest.mark.parametrize("strict", [False, True])
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(http, strict):
    held = {"name": "n", "schema": {"type": "array", "uniqueItems": True}, "strict": strict}
    for route, body in (
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": held}}),
        (RESPONSES, {"input": "Hello", "text": {"format": {"type": "json_schema", **held}}}),
    ):
        answer = http.post(route, json=body | {"max_tokens": 2})
        assert answer.status_code == (400 if strict else 200) and ("it has uniqueItems" in answer.text) == strict


def test_messages_says_why_it_stopped(http):
    def ending(**fields):
        answer = http.post(MESSAGES, json=BODIES[MESSAGES] | saying("Sure", " thing", "<|end|>") | fields).json()
        return answer["content"][0]["text"], answer["stop_reason"], answer["stop_sequence"]

    assert ending() == ("Sure thing", "end_turn", None)
    assert ending(max_tokens=1) == ("Sure", "max_tokens", None)
    assert ending(stop_sequences=["ing"]) == ("Sure th", "stop_sequence", "ing")
    full = [{"role": "user", "content": "x" * (CONTEXT - len("user:_assistant:"))}]
    assert ending(messages=full) == ("Sure", "model_context_window_exceeded", None)


def test_the_prefix_survives_a_new_billing_block_a_late_system_message_and_a_side_request(http):
    def usage(billing, messages):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {billing};", "Rules. " * 9)]
        return http.post(MESSAGES, json=BODIES[MESSAGES] | {"system": system, "messages": messages}).json()["usage"]

    first = usage("cch=1", HELLO)
    http.post(CHAT, json=endless(CHAT, max_tokens=None, stop="Sure")).raise_for_status()
    later = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "It is late."}]
    assert usage("cch=2", later)["cache_read_input_tokens"] >= whole_pages(first["input_tokens"]) > 0


def test_choices_differ_and_a_seed_repeats_them_streamed_or_not(gpt):
    request = dict(model="any", messages=HELLO, n=2, temperature=1.5, seed=2**40, max_tokens=8, logprobs=True)
    whole = gpt.chat.completions.create(**request, top_logprobs=2)
    texts, tokens = ["", ""], [[], []]
    for chunk in gpt.chat.completions.create(**request, top_logprobs=2, stream=True):
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content or ""
        tokens[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert texts == [choice.message.content for choice in whole.choices] and texts[0] != texts[1]
    assert [[t.bytes for t in own] for own in tokens] == [[t.bytes for t in c.logprobs.content] for c in whole.choices]
    assert all(len(token.top_logprobs) == 2 for token in tokens[0])
    assert whole.usage.completion_tokens == sum(map(len, tokens))


@pytest.mark.filterwarnings("ignore:deprecated")  # by the SDK, but evaluation harnesses need it
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_batch_of_token_ids(gpt, llm, max_tokens):
    texts = "né à", "abcdef"
    batch = [llm.tokenizer.encode(text) for text in texts]
    request = dict(model="any", prompt=batch, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    answer, chunks = gpt.completions.create(**request), list(gpt.completions.create(**request, stream=True))
    for choice, text, ids, scores in zip(answer.choices, texts, batch, llm.score(batch), strict=True):
        logprobs, best = choice.logprobs, jax.nn.log_softmax(llm.logits(ids)).max(axis=1)[:-1].tolist()
        assert choice.text.startswith(text) and len(logprobs.tokens) == len(ids) + max_tokens
        assert logprobs.token_logprobs[: len(ids)] == [None, *map(pytest.approx, scores.tolist())]
        assert [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]] == pytest.approx(best, abs=1e-4)
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [n for part in own if part.logprobs for n in part.logprobs.text_offset] == logprobs.text_offset
    assert answer.choices[0].logprobs.tokens[:3] == ["n", r"bytes:\xc3", r"bytes:\xa9"]
    assert answer.choices[0].logprobs.text_offset[3] == 2


def test_scoring_is_greedy_unless_it_asks_for_a_temperature(http):
    def texts(**fields):
        body = {"prompt": "ab", "n": 4, "max_tokens": 4, "echo": True, "logprobs": 0, "seed": 0} | fields
        return {choice["text"] for choice in http.post(COMPLETIONS, json=body).json()["choices"]}

    assert texts() == texts(temperature=0)
    assert len(texts(temperature=2)) > 1 and len(texts(echo=False)) > 1


def test_models_and_metrics(http, gpt, claude):
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == ["tiny"]
    assert gpt.models.retrieve("org/any").max_model_len == CONTEXT
    names = "jmo_requests_total", "jmo_time_to_first_token_seconds_count", "jmo_tokens_per_second_count"
    before = [metric(http, name) for name in names]
    http.post(CHAT, json=endless(CHAT))
    assert [metric(http, name) - 1 for name in names] == before
    assert 0 < metric(http, "jmo_expert_hit_rate") <= 1 and metric(http, "jmo_tokens_total", kind="generated") >= 100


def _full_bodies():
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [{"role": "assistant", "reasoning": "r", "tool_calls": [call]}, {"role": "tool", "content": "t"}]
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "t"},
    ]
    use = [
        {"type": "thinking", "signature": "reasoning:"},
        {"type": "tool_use", "id": "c", "name": "look", "input": {}},
    ]
    blocks = [{"role": "assistant", "content": use}, *user({"type": "tool_result", "tool_use_id": "c", "content": "t"})]
    sampling = {"temperature": 1, "top_k": 2, "top_p": 1, "seed": 1, "logit_bias": {"1": 1}, "stream": False}
    full = {
        CHAT: {"messages": HELLO + turns, "tools": [{"type": "function", "function": FUNCTION}], "stop": ["a"]}
        | {"tool_choice": "required", "chat_template_kwargs": {"enable_thinking": True}},
        COMPLETIONS: {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "n": 1},
        RESPONSES: {"input": HELLO + items, "text": {"format": {"type": "json_schema", "schema": PARAMETERS}}},
        MESSAGES: {"messages": HELLO + blocks, "tools": [{"name": "look", "input_schema": PARAMETERS}]}
        | {"tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 9}},
    }
    return {route: BODIES[route] | sampling | fields for route, fields in full.items()}


def _paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, child in children for found in [(*path, key), *_paths(child, (*path, key))]]


FULL_BODIES = _full_bodies()


@pytest.mark.parametrize("route", BODIES)
def test_no_value_in_any_place_gives_a_500(http, route):
    http.post(route, json=FULL_BODIES[route]).raise_for_status()

    @settings(max_examples=100, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from(_paths(FULL_BODIES[route])), JSON_VALUES)
    def check(path, value):
        holder = body = copy.deepcopy(FULL_BODIES[route])
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        if (response := http.post(route, content=json.dumps(body))).status_code != 200:
            refusal(response, 400)

    check()
