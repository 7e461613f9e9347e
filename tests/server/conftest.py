"""A tiny model for each file, and a client for the `url` at which that file serves it."""

import pytest
from support.serving import client_of, load_tiny, write_tiny_model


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
