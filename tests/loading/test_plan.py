"""What a plan chooses for a budget: the experts' share, the context and the host, or else a refusal that helps."""

import json
import shlex
import warnings

import pytest

from jax_moe_offload import load
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.cli import main

GIB = 2**30
UD_Q4_K_M = "qwen3.5-35b-a3b:UD-Q4_K_M"


@pytest.fixture
def plan_of(tmp_path):
    def plan(model, *flags):
        assert main(["plan", f"--model={model}", "--ram=128GiB", f"--json={tmp_path}/plan.json", *flags]) == 0
        found = json.loads((tmp_path / "plan.json").read_text())
        return found | {"resident": found["pool"]["slots"] / found["pool"]["experts"]}

    return plan


def test_experts_fill_what_the_cache_and_prompts_are_not_using(plan_of):
    short, long = (plan_of(UD_Q4_K_M, "--gpu_memory=11GiB", f"--max_context={tokens}") for tokens in ("4k", "32K"))
    assert long["max_context"] == 32768 and long["resident"] >= 0.42
    assert long["resident_at_full_context"] < long["resident"] == pytest.approx(short["resident"], abs=0.005)
    assert plan_of(UD_Q4_K_M, "--gpu_memory=7GiB", "--max_context=128k")["resident"] >= 0.21
    pool = plan_of("qwen3.8-flash-next:IQ3_S", "--gpu_memory=22GiB")["pool"]
    assert pool["padding_bytes"] < 0.03 * pool["slot_bytes"]


def test_an_int8_cache_makes_room_for_128k_tokens_of_qwen3_coder(plan_of, tmp_path):
    sizes = {"num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 262144}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "dtype": "bfloat16", **sizes}))
    flags = "--quantize=int4", "--quantize_dense=int8", "--gpu_memory=15GiB", "--max_context=128k"
    own, int8 = (plan_of(tmp_path / "config.json", *flags, *more) for more in ([], ["--kv_dtype=int8"]))
    assert int8["resident_at_full_context"] > own["resident_at_full_context"] + 0.3


def test_the_default_context_is_the_trained_one_or_the_most_that_fits(plan_of, capsys):
    assert plan_of(UD_Q4_K_M, "--gpu_memory=11GiB")["max_context"] == 262144
    most = plan_of(UD_Q4_K_M, "--gpu_memory=7GiB")["max_context"]
    assert 131072 < most < 262144 and "--kv_dtype=int8 would allow a context of 262,144" in capsys.readouterr().out
    assert (
        main(["plan", f"--model={UD_Q4_K_M}", "--gpu_memory=7GiB", "--ram=128GiB", f"--max_context={most + 1024}"]) == 1
    )
    assert capsys.readouterr().err.endswith("--kv_dtype=int8\n")


@pytest.mark.parametrize(("ram", "host"), [(128, "all"), (64, "offloaded"), (32, "disk")])
def test_plan_chooses_for_the_targets_ram(tmp_path, capsys, ram, host):
    flags = "--model=qwen3.5-35b-a3b", "--gpu_memory=22GiB", f"--ram={ram}GiB", f"--json={tmp_path}/plan.json"
    assert main(["plan", *flags]) == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["host"] == host and 0.4 * ram * GIB < plan["ram_bytes"] <= 0.9 * ram * GIB
    assert (f'chose host="{host}"' in capsys.readouterr().out) == (host != "all")


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--gpu_memory=22GiB --ram=64GiB --host=all", "--host=offloaded"),
        ("--gpu_memory=22GiB --ram=32GiB --host=all", "--host=offloaded --quantize=int8"),
        ("--gpu_memory=8GiB --ram=128GiB --max_context=262144", "--kv_dtype=int8"),
        ("--gpu_memory=7GiB --ram=128GiB --max_context=262144", "--max_context=65536"),
        ("--gpu_memory=8GiB --ram=128GiB --max_batch=64", "--max_batch=1"),
        ("--gpu_memory=24GiB --ram=128GiB --resident=1", "--quantize=int4"),
        ("--gpu_memory=4.5GiB --ram=128GiB --max_context=256", "--quantize_dense=int8"),
    ],
)
def test_a_refusal_ends_in_a_command_that_works(capsys, flags, change):
    assert main(["plan", "--model=qwen3.5-35b-a3b", *flags.split()]) == 1
    command = capsys.readouterr().err.rpartition(": jax-moe-offload ")[2].strip()
    assert command.endswith(change)
    assert main(shlex.split(command)) == 0


def test_only_a_context_that_was_asked_for_is_compared_with_the_trained_one():
    config = {"model_type": "olmoe", "num_hidden_layers": 1, "num_experts": 8, "max_position_embeddings": 64}
    checkpoint = random_checkpoint(config | {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 50304}, None)
    with warnings.catch_warnings(action="error"):
        load(checkpoint).close()
        load(checkpoint, max_context=64).close()
    with pytest.warns(RuntimeWarning, match="max_context=4096 is past the 64 tokens"):
        load(checkpoint, max_context=4096).close()
