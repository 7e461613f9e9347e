"""A tiny model for each file, a client for the `url` at which that file serves it, and a brake for its engine."""

import threading

import pytest
from support.probes import wait_for
from support.serving import BODIES, client_of, endless, load_tiny, metric, write_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def llm(folder):
    with load_tiny(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def http(url):
    with client_of(url) as client:
        yield client


class Brake:
    """On the CPU, the engine's own thread calls a pool's observers after each step. This one holds it there."""

    def __init__(self):
        self.released, self.steps = threading.Event(), 0

    def __call__(self, usage):
        self.steps += 1
        assert self.released.wait(60)


@pytest.fixture
def unfitted_brake():
    """For a test that loads a model of its own."""
    return Brake()


@pytest.fixture
def brake(llm, http):
    """Holds `llm` after its next step, until `brake.released` is set."""
    for route in BODIES:  # A request waits for the engine if it needs a program compiled.
        http.post(route, json=endless(route) | BODIES[route]).raise_for_status()
    llm.pool.observers.append(brake := Brake())
    yield brake
    brake.released.set()
    wait_for(lambda: metric(http, "jmo_requests_open") == 0)
    llm.pool.observers.remove(brake)
