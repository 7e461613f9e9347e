"""The models that `plan` and `bench` know by name."""

import json

import pytest
from support import ggufs

from jax_moe_offload.bench.settings import open_model
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.cli import main
from jax_moe_offload.models import build_decoder, checkpoint_decoder
from jax_moe_offload.stand_ins import CONFIGS

CONTEXTS = {
    "qwen3-30b-a3b": 40960,
    "gpt-oss-20b": 131072,
    "deepseek-v2-lite": 163840,
    "deepseek-v4-flash": 1048576,
    "glm-4.7-flash": 202752,
    "glm-5.3-flash": 1048576,
    "minimax-m2": 196608,
}


def test_each_has_its_models_trained_context():
    found = {name: build_decoder(Config(config)).trained_context for name, config in CONFIGS.items()}
    assert found == dict.fromkeys(CONFIGS, 262144) | CONTEXTS


@pytest.mark.parametrize(
    ("name", "experts", "dense"),
    [
        ("deepseek-v4-flash:Q2", "iq2_xxs q2_k", "q8_0"),
        ("qwen3.5-35b-a3b:ud-q4_k_m", "q4_k q5_k q6_k", "q8_0 q6_k"),
        ("qwen3.5-35b-a3b:UD-IQ3_XXS", "iq2_s iq3_xxs iq4_xs", "q6_k"),
        ("qwen3.8-flash-next:UD-IQ4_XS", "iq3_s iq4_xs iq4_nl q8_0", "q8_0 q6_k"),
        ("qwen3.8-flash-next:IQ3_S", "iq2_s iq3_xxs iq3_s iq4_xs iq4_nl q2_0", "q4_k q5_k q6_k iq4_xs iq4_nl q8_0"),
        ("qwen3.8-flash-next:Q2_0", "q2_0", "q2_0 q3_k q4_k q5_k q6_k iq4_xs iq4_nl q4_0 q5_0 q8_0"),
    ],
)
def test_a_mixture_is_planned_and_timed_in_its_files_types(tmp_path, name, experts, dense):
    assert main(["plan", f"--model={name}", "--gpu_memory=22GiB", "--ram=128GiB", f"--json={tmp_path}/plan.json"]) == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert set(plan["expert_format"].split("+")) == set(experts.split())
    assert set(plan["dense_format"].split("+")) == set(dense.split())
    assert checkpoint_decoder(open_model(name, None)).packing == plan["expert_format"]


def test_value_heads_stay_in_the_files_order_only_where_a_block_is_wider_than_a_head():
    name = "model.layers.0.linear_attn.out_proj.weight"
    assert open_model("qwen3.5-35b-a3b:UD-Q4_K_M", None).tensors.input_order(name) is None
    assert open_model("qwen3.5-35b-a3b:UD-IQ3_XXS", None).tensors.input_order(name)[:3] == (0, 2, 4)


def test_an_unknown_mixture_lists_the_known_ones(capsys):
    assert main(["plan", "--model=gpt-oss-20b:UD-Q4_K_M"]) == 1
    assert "give gpt-oss-20b, or one of qwen3.5-35b-a3b:UD-Q4_K_M, " in capsys.readouterr().err


@pytest.mark.parametrize("model", ["Qwen3-30B-A3B", "Qwen3-30B-A3B:F32"])
def test_a_folder_of_weights_comes_before_the_stand_in_of_its_name(tmp_path, monkeypatch, capsys, model):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "Qwen3-30B-A3B").mkdir()
    assert open_model(folder.name, None).config.text("model_type") == "qwen3_moe"
    ggufs.write(folder / "model-F32.gguf", *ggufs.tiny_mixtral())
    assert main(["plan", f"--model={model}", "--gpu_memory=22GiB", "--ram=128GiB"]) == 0
    assert capsys.readouterr().out.startswith("2 of 2 experts")
