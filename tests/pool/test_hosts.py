"""A pool over two real processes, each with two CPU devices, joined by gloo."""

import json
import os
import subprocess
import sys

import pytest
from support import TESTS
from support.checkpoints import small_model
from support.hosts import TIMEOUT

ISOLATED = "unshare", "--map-root-user", "--net", "--uts"


def test_two_processes_share_a_pool_and_its_failures(tmp_path):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace of its own")
    small_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [*ISOLATED, sys.executable, "-m", "support.hosts", tmp_path]
    job = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    lines = (json.loads(line) for report in tmp_path.glob("report-*") for line in report.read_text().splitlines())
    found = {(process, name): value for process, name, value in lines}

    for process, own in enumerate([[0, 1, 4, 5], [2, 3, 6]]):
        same_bits, gradient_error, held, records = found[process, "moe"]
        assert same_bits and gradient_error < 1e-5 and held == own and records == len(own)
        gradient_error, records = found[process, "module"]
        assert gradient_error < 1e-4 and records == len(own)
        assert "generation runs in one process" in found[process, "generate"][0]
    assert "a fault" in found[1, "fault"][0]
    message, seconds = found[0, "fault"]
    assert "in process 1, a fault" in message and seconds < TIMEOUT
    message, seconds = found[0, "death"]
    assert "process 1 has been silent" in message and seconds < 2 * TIMEOUT
