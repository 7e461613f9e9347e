"""The page at `/`: its guards, its Markdown, and its use in a real browser."""

import base64
import json
import os
import re
import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.probes import wait_for
from support.serving import (
    BODIES,
    CHAT,
    CONTEXT,
    IDS,
    KEY,
    client_of,
    endless,
    load_tiny,
    metric,
    refusal,
    saying,
    serving,
)

from jax_moe_offload.conversation.pictures import Picture
from jax_moe_offload.server.exchange import frame
from jax_moe_offload.server.page.markdown import blocks
from jax_moe_offload.server.page.routes import FILES
from jax_moe_offload.server.server import Server
from jax_moe_offload.server.settings import LARGE_BODY_BYTES, ServerSettings

STATE, MARKDOWN = "/page/state", "/page/markdown"
UNTRUSTED = """<script>window.ran = 1</script><img src="/fetched" onerror="window.ran = 1">

![picture](/fetched) [link](javascript:window.ran=1) $\\text{<img src=/fetched>}\\href{javascript:1}{x}$

```"><img src=/fetched>
</code><img src=/fetched>
```"""


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm, api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    return server.url


def test_only_the_pages_files_need_no_key(http):
    for path in FILES:
        response = http.get(path, headers={"x-api-key": ""})
        assert response.status_code == 200 and "default-src 'none'" in response.headers["content-security-policy"]
        assert "Host" in refusal(http.get(path, headers={"host": "rebound.example"}), 403)
    for method, path in (("GET", STATE), ("POST", MARKDOWN)):
        assert "API key" in refusal(http.request(method, path, headers={"x-api-key": ""}), 401)
        assert "origin" in refusal(http.request(method, path, headers={"origin": "http://127.0.0.1:1"}), 403)
    assert "not a route" in refusal(http.get("/page/routes.py"), 404)


def test_the_state_is_the_pools(http, llm):
    before = http.get(STATE).json()
    written = http.post(CHAT, json=endless(CHAT) | BODIES[CHAT]).json()["usage"]["completion_tokens"]
    state, stats = http.get(f"{STATE}?pool").json(), llm.pool.stats()
    assert before["pool"] is None and state["written"] == before["written"] + written and not state["requests"]
    uses, places = np.divmod(np.frombuffer(base64.b64decode(state["pool"]["experts"]), "<u4"), 4)
    assert (uses == stats.usage.ravel()).all() and (places == np.where(stats.placement.ravel(), 1, 2)).all()
    assert state["pool"]["counters"]["hits"] == stats.hits > 0
    assert state["pool"]["memory"] == llm.memory()._asdict()


def test_the_state_tells_ram_from_disk(folder):
    with load_tiny(folder, host="disk") as llm:
        memory = llm.pool.plan.host_bytes + 2 * llm.pool.plan.record_bytes
    with (
        load_tiny(folder, host="disk", host_memory=memory) as llm,
        serving(llm) as server,
        client_of(server.url) as http,
    ):
        places = np.frombuffer(base64.b64decode(http.get(f"{STATE}?pool").json()["pool"]["experts"]), "<u4") % 4
        assert {2, 3} <= set(places) and np.array_equal(places == 2, llm.pool.cached().ravel())


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("```python\nif a < b: pass\n```", '<span class="k">if</span>'),
        ("```unknown\na < b\n```", "a &lt; b"),
        ("| a |\n|--:|\n| 1 |", '<td class="right">1</td>'),
        ("[a](https://example.com)", 'rel="noopener noreferrer"'),
        ("![a](https://example.com/a.png)", '<a href="https://example.com/a.png"'),
        ("<b>bold</b>", "&lt;b&gt;bold&lt;/b&gt;"),
        ("$x^2$", "<msup><mi>x</mi><mn>2</mn></msup>"),
        ("So:\n\\[\na < b\n\\]", '<math display="block"><mrow><mi>a</mi><mo>&lt;</mo>'),
        ("$x^$", "$x^$"),
        ("$5 or $6, $HOME/$USER, `$a$` and \\[1\\]", "$5 or $6, $HOME/$USER, <code>$a$</code> and [1]"),
    ],
)
def test_markdown_is_rendered(text, part):
    ((_, html),) = blocks(text)
    assert part in html


def test_a_text_that_stalls_the_renderer_holds_no_later_one_up(llm, monkeypatch):
    monkeypatch.setattr("jax_moe_offload.server.page.renderer._MOST_CPU_SECONDS", 0.2)
    with serving(llm) as server, client_of(server.url) as http:
        assert "limit" in refusal(http.post(MARKDOWN, content=b" " * (LARGE_BODY_BYTES + 1)), 413)
        assert "plain text" in refusal(http.post(MARKDOWN, content="$a$ *a* " * (LARGE_BODY_BYTES // 8)), 422)
        assert http.post(MARKDOWN, content="é\n\n# b").json() == [[0, "<p>é</p>\n"], [2, "<h1>b</h1>\n"]]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, server):
    """Opens the page in a new browser profile. No script may fail, and nothing but the page's routes be fetched."""
    contexts, problems = [], []

    def note_request(request):
        if not re.match(r"http://127.0.0.1:\d+/(page/.*|v1/chat/completions|#.*)?$", request.url):
            problems.append(request.url)

    def visit(url=server.url, key=KEY, **options):
        contexts.append(context := browser.new_context(**{"viewport": {"width": 1280, "height": 720}} | options))
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        context.on("request", note_request)
        if key:
            context.add_init_script(f"if (location.host) sessionStorage['jmo.key'] = '{json.dumps(key)}'")
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def steer(server):
    """Sets the server's defaults, which make the random model write what a test needs."""
    sampling = server._service.model.sampling
    usual = dict(sampling)

    def steer(fields):
        sampling.clear()
        sampling.update(usual | fields | {"logit_bias": {int(k): v for k, v in fields["logit_bias"].items()}})

    yield steer
    sampling.clear()
    sampling.update(usual)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    """Returns the request's body."""
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    with page.expect_request(f"**{CHAT}") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def test_a_conversation_is_edited_regenerated_and_kept(visit, steer):
    page, both = visit(), "article > :is(p.plain, .markdown)"
    steer(saying("Hmm", "</think>", "Sure", " thing", "<|end|>"))
    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Reasoning").select_option("high")
    button(page, "Save").click()
    body = send(page, "<b>Hello</b>")
    assert (body["temperature"], [m["content"] for m in body["messages"]]) == (0, ["Be brief", "<b>Hello</b>"])
    expect(page.locator(both)).to_have_text(["<b>Hello</b>", "Sure thing"])
    expect(page.get_by_text("Hmm")).to_be_hidden()
    page.get_by_text("Reasoned").click()
    expect(page.get_by_text("Hmm")).to_be_visible()
    expect(page.locator("#context")).to_have_text(re.compile(rf"Context \d+ of {CONTEXT}"))

    steer(saying("</think>", "Sure", "<|end|>"))
    button(page, "Regenerate").click()
    expect(page.locator(both)).to_have_text(["<b>Hello</b>", "Sure"])
    expect(button(page, "Send")).to_be_visible()
    page.keyboard.press("ArrowUp")
    page.get_by_label("Edited message").fill("Bye")
    page.keyboard.press("Enter")
    expect(page.locator(both)).to_have_text(["Bye", "Sure"])
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    expect(other_tab.locator(both)).to_have_text(["Bye", "Sure"])
    button(page, "Earlier version").click()
    page.get_by_label("The model").get_by_label("Earlier version").click()
    expect(other_tab.locator(both)).to_have_text(["<b>Hello</b>", "Sure thing"])

    with page.expect_download() as download:
        button(page, "Download the conversation").click()
    answer = {"role": "assistant", "content": "Sure thing", "reasoning_content": "Hmm"}
    assert json.loads(download.value.path().read_text()) == {"messages": [*body["messages"], answer]}
    page.on("dialog", lambda dialog: dialog.accept())
    page.locator("#conversations li").hover()
    button(page, "Delete <b>Hello</b>").click()
    expect(other_tab.locator("#conversations li, article")).to_have_count(0)


def test_an_answer_is_watched_stopped_and_continued(visit, steer, llm, http):
    page, steps, left = visit(), threading.Semaphore(0), metric(http, "jmo_requests_total", status="499")
    steer({"logit_bias": {IDS[" thing"]: 100}})
    llm.pool.observers.append(hold := lambda usage: steps.acquire(timeout=60))
    try:
        send(page, "Go on")
        expect(page.locator(".assistant .progress")).to_contain_text("Reading")
        before = page.locator("#map").screenshot()
        steps.release(6)
        expect(page.locator("#requests")).to_contain_text(re.compile(r"\d tokens, at"))
        expect(page.locator("#speed")).to_have_text(re.compile(r"\d"))
        expect(page.locator(".assistant > .markdown")).to_contain_text("thing thing")
        assert page.locator("#map").screenshot() != before
        page.keyboard.press("Escape")
        wait_for(lambda: metric(http, "jmo_requests_total", status="499") == left + 1)
    finally:
        llm.pool.observers.remove(hold)
        steps.release()
    steer(saying("Sure", "<|end|>"))
    button(page, "Continue").click()
    expect(page.locator(".assistant > .markdown")).to_have_text(re.compile(r"^(thing ?)+Sure\s*$"))

    expect(page.locator("#request-count")).to_have_text("none open")
    stats = llm.pool.stats()
    expect(page.locator("#places .slot")).to_have_text(f"in a slot {stats.placement.sum()}")
    page.get_by_label("Sort by use").uncheck()
    page.get_by_label("Sort by use").check()  # It sorts at once.
    page.locator("#map").press("ArrowRight")
    expect(page.locator("#expert")).to_have_text(
        re.compile(f"Layer 0, expert {stats.usage[0].argmax()}: .*, chosen {stats.usage[0].max():,} times")
    )


def test_a_full_context_drops_old_turns_and_an_error_is_shown(visit, steer):
    page = visit()
    steer(saying("Sure", "<|end|>"))
    for letter in "abc":
        send(page, letter * (CONTEXT // 3))
    expect(page.locator(".assistant").nth(2)).to_contain_text(re.compile("did not see the first 2 messages.*Sure"))
    send(page, "d" * CONTEXT)
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(button(page, "Try again")).to_be_visible()

    page.locator(".user").nth(1).hover()
    button(page, "Edit").nth(1).click()
    with page.expect_request(f"**{CHAT}") as request:
        page.get_by_label("Edited message").press("Enter")
    assert len(request.value.post_data_json["messages"]) == 3  # The first turn fits again.


def test_a_models_text_stays_text_on_a_phone(visit):
    page = visit(viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True, color_scheme="dark")
    text = f"{UNTRUSTED}\n\n```python\nprint({'1' * 200})\n```\n\n{'w' * 200}"
    chunk = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=f"{frame(chunk)}data: [DONE]\n\n"))
    page.get_by_role("textbox", name="Message", exact=True).fill("Hi")
    button(page, "Send").tap()
    expect(page.locator("pre .nb")).to_have_text("print")
    expect(page.locator(".assistant")).to_contain_text("<script>window.ran = 1</script>")
    expect(page.locator(".assistant").locator("script, img, [href^=javascript], [onerror]")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert page.locator("#scroller").evaluate("box => box.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("color-scheme", "dark")
    expect(page.locator("#map")).to_be_hidden()
    button(page, "Experts and memory").tap()
    expect(page.locator("#map")).to_be_in_viewport()


def test_images_are_pasted_shown_and_sent(visit, llm, monkeypatch):
    paste = """(field, sizes) => Promise.all(sizes.map((size) => {
      const canvas = new OffscreenCanvas(...size);
      canvas.getContext("2d").fillRect(0, 0, 20, 20);
      return canvas.convertToBlob();
    })).then((blobs) => {
      const clipboardData = new DataTransfer();
      for (const blob of [...blobs, "text"]) clipboardData.items.add(new File([blob], "a.png", { type: "image/png" }));
      field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    })"""
    page = visit()
    expect(button(page, "Send")).to_be_enabled()
    page.locator("#message").evaluate(paste, [[30, 30]])
    expect(page.get_by_role("alert")).to_have_text("This model cannot see images.")

    monkeypatch.setattr(llm, "sees_images", True)  # The page believes it, and the model then refuses the request.
    expect(button(page, "Add images")).to_be_visible()
    page.locator("#message").evaluate(paste, [[30, 30], [40, 30], [4096, 2048]])
    expect(page.get_by_role("alert")).to_contain_text("a.png is no image")
    button(page, "Remove image 1").click()
    *images, text = send(page, "Look")["messages"][0]["content"]
    sizes = [Picture.of("image", image["image_url"]["url"]).size for image in images]
    assert (sizes, text["text"]) == ([(40, 30), (2897, 1449)], "Look")
    expect(page.locator("#attachments img")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("this model cannot see")
    page.reload()
    expect(page.get_by_role("img", name="Image 1")).to_have_js_property("naturalWidth", 40)


def test_a_growing_text_looks_as_it_will_when_whole(visit):
    text = "Title\n===\n\n1. a\n\n2. b\r\n\n```py\nx\n\ny\n```\nc\n| d |\n|---|\n| e |\n\nend"
    script = """async (text) => {
      const { Markdown } = await import("./page/markdown.js");
      const [growing, whole] = [new Markdown(), new Markdown()];
      for (const cut of text.matchAll(/(?<=\\n.)|$/g)) await growing.show(text.slice(0, cut.index), true);
      await whole.show(text, false);
      return [growing.element.innerHTML, whole.element.innerHTML];
    }"""
    growing, whole = visit().evaluate(script, text)
    assert growing == whole and whole.count("<ol>") == whole.count("<table>") == 1


def test_the_page_asks_for_the_key_and_waits_for_the_model(visit, llm):
    with Server(ServerSettings("tiny", port=0, api_key=KEY)) as server:
        server.show_progress("Loading experts", 1, 4)
        page = visit(server.url, key=None)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not the server's key")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.get_by_role("progressbar", name="Loading experts")).to_have_js_property("position", 0.25)
        expect(button(page, "Send")).to_be_disabled()
        assert KEY not in page.evaluate("JSON.stringify(localStorage)")
        server.offer(llm)
        expect(button(page, "Send")).to_be_enabled()
    expect(page.get_by_role("status")).to_have_text("Offline")
