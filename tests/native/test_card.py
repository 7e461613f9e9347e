"""A device profile changes no bit, and the build follows the driver."""

import functools
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from support.operations import normal, on_gpu, run
from support.packings import random_packed, random_tiled
from support.reference import assert_same_bits

import jax_moe_offload as jmo
from jax_moe_offload.cli import main
from jax_moe_offload.native import card, core
from jax_moe_offload.ops.linear import linear


def assert_same_bits_under_a_small_cards_profile(monkeypatch, compute):
    monkeypatch.delenv(card.PROFILE_VARIABLE, raising=False)
    try:
        card.apply_profile()
        expected = jax.tree.map(np.asarray, compute())
        monkeypatch.setenv(card.PROFILE_VARIABLE, "rtx3060")
        assert card.device_profile(jax.devices()[0]).multiprocessors == 28
        jax.tree.map(assert_same_bits, jax.tree.map(np.asarray, compute()), expected)
    finally:
        monkeypatch.undo()
        card.apply_profile()


@on_gpu
@pytest.mark.parametrize(
    ("packing", "rows", "columns"), [("int8", 8400, 2048), ("q8_0", 80, 4096), ("q6_k", 48, 16384)]
)
def test_a_profile_changes_no_bit_of_a_dense_layer(runtime, monkeypatch, packing, rows, columns):
    """In turn, these get fewer tiles to a warp, fewer warps, and several cells to each."""
    rng = np.random.default_rng(0)
    matrix, _ = random_tiled(rng, {packing: rows}, columns, "bfloat16", int8_activations=True)
    x = normal(rng, 11, columns, dtype="bfloat16")

    def compute():
        return run(runtime, lambda runtime, x, matrix: [linear(x[:n], matrix, runtime) for n in (1, 11)], x, matrix)

    assert_same_bits_under_a_small_cards_profile(monkeypatch, compute)


@on_gpu
@pytest.mark.parametrize(("packing", "activations"), [("int4", "int8"), ("iq3_s", "int8"), ("q8_0", "float")])
def test_a_profile_changes_no_bit_of_the_experts(device, monkeypatch, packing, activations):
    rng, hidden, width = np.random.default_rng(0), 2560, 512
    parts = [random_packed(rng, packing, 3, *size)[0] for size in ((width, hidden), (width, hidden), (hidden, width))]
    x, ids = normal(rng, 20, hidden), np.tile(np.arange(3, dtype=np.int32), (20, 1))
    calls = [(x[:n], ids[:n], np.ones((n, 3), np.float32)) for n in (1, 5, 16, 20)]

    def compute():
        with jmo.ExpertPool(slots=1, misses="upload", activations=activations) as pool:
            pool.add_layer(*parts, layout="out_in")
            pool.wait()  # Slots go on loan, so that uploads pass through them.
            apply = jax.jit(functools.partial(jmo.apply_experts, pool, 0))
            return [np.asarray(apply(*call)) for call in calls]

    assert_same_bits_under_a_small_cards_profile(monkeypatch, compute)


def test_an_unknown_profile_is_refused(monkeypatch, capsys):
    assert main(["bench", "--device_profile=voodoo"]) != 0
    assert "rtx3090" in capsys.readouterr().err
    monkeypatch.setenv(card.PROFILE_VARIABLE, "voodoo")
    with pytest.raises(ValueError, match=r"JMO_DEVICE_PROFILE='voodoo'.*rtx3090"):
        card.apply_profile()


def test_a_build_that_the_driver_cannot_run_names_the_fix(monkeypatch):
    monkeypatch.setattr(core, "cuda_version", lambda: 13000)
    monkeypatch.setattr(card, "driver_cuda", lambda: (13, 0))
    card.check_driver()
    monkeypatch.setattr(card, "driver_cuda", lambda: (12, 8))
    with pytest.raises(RuntimeError, match=r"built with CUDA 13.*up to 12\.8.*\[cuda12\]"):
        card.check_driver()


@pytest.mark.parametrize(
    ("driver", "nvcc", "extra", "fetched"),
    [
        ("580.65.06", "13.0", "cuda", False),
        ("570.172.08", "12.8", "cuda12", False),
        ("570.172.08", "13.0", "cuda12", True),
    ],
)
def test_make_chooses_by_the_driver(tmp_path, driver, nvcc, extra, fetched):
    if fetched and any(Path("/usr/local").glob("cuda-12*/bin/nvcc")):
        pytest.skip("this machine has the nvcc of CUDA 12")
    for name, output in {"nvidia-smi": driver, "nvcc": f"release {nvcc}"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    command = ["make", "--dry-run", "-C", Path(__file__).parents[2], "install", f"VENV={tmp_path}/venv"]
    steps = subprocess.check_output(command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    assert f"'.[{extra}]'" in steps and "cuda-toolkit" not in steps
    assert ("cuda-nvcc-impl=12" in steps) == fetched
