"""Runs `bench` on a tiny model, and returns its results."""

import json

import pytest
from support.checkpoints import SMALL_CONFIGS

from jax_moe_offload.cli import main


@pytest.fixture
def bench(tmp_path):
    aligned = {"intermediate_size": 32}  # as the default kernel of transformers needs
    config = {"model_type": "granitemoe", "vocab_size": 256, **SMALL_CONFIGS["granitemoe"], **aligned}
    (tmp_path / "tiny.json").write_text(json.dumps(config))

    def run(*flags, status=0):
        common = f"--model={tmp_path}/tiny.json", f"--json={tmp_path}/out.json", "--tokens=8"
        assert main(["bench", *common, *flags]) == status
        return json.loads((tmp_path / "out.json").read_text())

    return run
