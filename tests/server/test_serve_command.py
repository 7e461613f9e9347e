"""The `serve` command: its flags, its saved profile, and how its process ends."""

import concurrent.futures
import contextlib
import os
import re
import signal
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
    RESPONSES,
    client_of,
    endless,
    events,
    refusal,
    sent,
    serving,
)

from jax_moe_offload.cli import main, serve
from jax_moe_offload.generation import LLM, load
from jax_moe_offload.placement import Profile
from jax_moe_offload.server.server import Server


@pytest.fixture
def command(folder, unfitted_brake, monkeypatch):
    """Runs `serve` in this thread, and `client(http, llm, brake)` in another. Gives the status and a future."""
    servers, warmed, brake = [], concurrent.futures.Future(), unfitted_brake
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
