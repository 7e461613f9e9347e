"""Images and files that cannot be used, in each protocol. An agent must be able to go on after one."""

import pytest
from PIL import Image
from support.seeing import data_url, noise, saved
from support.serving import BODIES, CHAT, MESSAGES, RESPONSES, refusal, serving

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.checkpoint.vision import VisionFiles
from jax_moe_offload.conversation.album import MOST_IMAGES, UNSEEN
from jax_moe_offload.conversation.messages import UNREAD_FILE
from jax_moe_offload.models.vision.qwen import QwenTower

pytestmark = pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])

PNG = saved(noise(24, 16))
FILE_ID = "file_1"


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm) as server:
        yield server.url


@pytest.fixture
def sees(llm, monkeypatch):
    """The model checks images as Qwen does. It has no encoder, so a request with one that passes cannot run."""
    monkeypatch.setattr(llm, "_tower", QwenTower.of(VisionFiles(Config({}), Config({}), Config({}), None), 8, 32))
    monkeypatch.setattr(QwenTower, "spellings", ("Hmm", "Sure", " thing"))  # tokens that this model has
    monkeypatch.setattr(llm, "_prompter", None)


@pytest.fixture
def prompts(llm, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, prepare = [], llm.prepare_reply

    def prepare_reply(request, limit):
        seen.append(llm.tokenizer.decode(request.prompt))
        return prepare(request, limit)

    monkeypatch.setattr(llm, "prepare_reply", prepare_reply)
    return seen


def image(route, given):
    if route == CHAT:
        return {"type": "image_url", "image_url": {"url": given}}
    if route == RESPONSES:
        return {"type": "input_image", "file_id" if given == FILE_ID else "image_url": given}
    if given.startswith("data:"):
        return {"type": "image", "source": {"type": "base64", "data": given.partition(",")[2]}}
    source = {"type": "file", "file_id": given} if given == FILE_ID else {"type": "url", "url": given}
    return {"type": "image", "source": source}


def from_user(route, parts):
    return BODIES[route] | {"input" if route == RESPONSES else "messages": [{"role": "user", "content": parts}]}


def from_tool(route, parts):
    function = {"name": "f", "arguments": "{}"}
    turns = {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": parts},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "a", **function},
            {"type": "function_call_output", "call_id": "a", "output": parts},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]},
        ],
    }
    name = "input" if route == RESPONSES else "messages"
    return BODIES[route] | {name: [{"role": "user", "content": "Look"}, *turns[route]]}


def test_an_unusable_image_is_refused_from_a_user_and_is_a_note_from_a_tool(http, url, sees, prompts, route):
    for given, cause in (
        (data_url(PNG[:-200]), "is a damaged image"),  # Its header is whole.
        (data_url(b"<svg/>"), "is no image of a known format"),
        (data_url(saved(Image.new("1", (70_000, 1)))), "has 70000 by 1 pixels"),
        ("data:image/png;base64,!", "has data that is not base64"),
        (f"{url}/page/icon.svg", "is not a data URL"),
        (FILE_ID, "is not a data URL"),
    ):
        assert cause in refusal(http.post(route, json=from_user(route, [image(route, given)])), 400)
        response = http.post(route, json=from_tool(route, [image(route, given)]))
        assert response.status_code == 200, response.text
        assert f"tool:[An image was left out here, because it {cause}" in prompts.pop()


def test_too_many_images_from_a_user_tell_the_client_to_shorten_its_history(http, sees, route):
    response = http.post(route, json=from_user(route, [image(route, data_url(PNG))] * (MOST_IMAGES + 1)))
    assert refusal(response, 400).startswith("prompt is too long") and f"limit of {MOST_IMAGES} images" in response.text
    assert route == MESSAGES or response.json()["error"]["code"] == "context_length_exceeded"


def test_a_model_that_cannot_see_takes_an_agents_large_screenshots(http, prompts, route):
    screenshot = image(route, data_url(bytes(3 << 20)))
    assert http.post(route, json=from_tool(route, [screenshot] * 3)).status_code == 200
    assert prompts.pop().count(UNSEEN) == 3


def test_a_file_is_refused_from_a_user_and_is_a_note_from_a_tool(http, prompts, route):
    pdf = {
        CHAT: {"type": "file", "file": {"file_data": "JVBERi0="}},
        RESPONSES: {"type": "input_file", "file_data": "JVBERi0="},
        MESSAGES: {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}},
    }[route]
    assert pdf["type"] in refusal(http.post(route, json=from_user(route, [pdf])), 400)
    assert http.post(route, json=from_tool(route, [pdf])).status_code == 200
    assert f"tool:{UNREAD_FILE}" in prompts.pop()
    if route == MESSAGES:
        plain = {"type": "document", "source": {"type": "text", "data": "Its text"}}
        assert http.post(route, json=from_tool(route, [plain])).status_code == 200
        assert "tool:Its text" in prompts.pop()
