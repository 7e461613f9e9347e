"""Adapters travel: to and from the real `peft`, and from llama.cpp's converter."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
from flax import nnx
from support.adapters import randomize
from support.checkpoints import PROMPT, families, reference_logits, relative_error, small_model, update_json
from support.convertible import save

import jax_moe_offload as jmo
from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.cli import main
from jax_moe_offload.models import checkpoint_decoder
from jax_moe_offload.models.adapters import read_adapters
from jax_moe_offload.models.families import FAMILIES

IDS = PROMPT[:16]
WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"


def with_peft(model, folder, without=(), **options):
    """Saves a random adapter on every linear layer that both sides take, and returns the adapted model."""
    without = "lm_head", "kv_b_proj", "mixer.out_proj", "mamba.out_proj", *without
    without += ("sconv.weight_proj",)  # PEFT cannot load what it saved for Inkling's.
    linear = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    targets = [name for name in linear if not name.endswith(without) and "_message_gate." not in name]
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, settings).eval()
    adapted.save_pretrained(folder)
    return adapted


def peft_logits(model, folder):
    return reference_logits(peft.PeftModel.from_pretrained(model, folder), IDS)


@pytest.mark.parametrize("family", families())
def test_adapters_come_from_peft_and_go_back(family, tmp_path):
    (reference := small_model(family)).save_pretrained(tmp_path / "model")
    plain, patterns = (
        reference_logits(reference, IDS),
        dict(rank_pattern={"k(v_a)?_proj.*": 5}, alpha_pattern={"o_proj": 7}),
    )
    adapted = with_peft(reference, tmp_path / "theirs", use_rslora=FAMILIES.index(family) % 2 == 1, **patterns)
    expected = reference_logits(adapted, IDS)
    assert relative_error(plain, expected) > 0.05
    with jmo.load(tmp_path / "model", adapter=tmp_path / "theirs", max_context=16) as llm:
        assert relative_error(llm.logits(IDS), expected) < 1e-4
        llm.module().save_adapter(tmp_path / "ours")
    assert relative_error(peft_logits(small_model(family), tmp_path / "ours"), expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_next", ["in_proj_qkvz", "v_proj", "shared_expert.up_proj"]), ("granitemoe", ["k_proj", "router"])],
)
def test_peft_applies_what_add_lora_made(family, targets, tmp_path):
    (reference := small_model(family)).save_pretrained(tmp_path / "model")
    with jmo.load(tmp_path / "model", max_context=16) as llm:
        model = llm.module()
        model.add_lora(4, nnx.Rngs(0), alpha=6, targets=targets)
        randomize(model).save_adapter(tmp_path / "adapter")
        llm.update(model)
        assert relative_error(llm.logits(IDS), peft_logits(reference, tmp_path / "adapter")) < 1e-4
    settings = json.loads((tmp_path / "adapter" / SETTINGS).read_text())
    assert (settings["r"], settings["lora_alpha"]) == (4, 6)
    assert all(name.endswith(tuple(targets)) for name in settings["target_modules"])


def test_saving_warns_of_what_peft_will_refuse(tmp_path):
    (reference := small_model("nemotron_h")).save_pretrained(tmp_path / "model")
    with jmo.load(tmp_path / "model", max_context=16) as llm, pytest.warns(RuntimeWarning, match="out_proj"):
        (model := llm.module()).add_lora(2, nnx.Rngs(0), targets="out_proj")
        model.save_adapter(tmp_path / "adapter")
    with pytest.raises(ValueError, match="out_proj"):
        peft_logits(reference, tmp_path / "adapter")


# The converter fails on most of these families' adapters, and takes all of Granite 4's layers for Mamba.
@pytest.mark.parametrize(
    "family", sorted(set(families()) - {"deepseek_v4", "glm5_next", "granitemoehybrid", "inkling2_loop", "mistral4"})
)
def test_llama_cpps_adapter_is_the_one_that_it_was_converted_from(family, convert, tmp_path):
    with_peft(save(family, tmp_path), tmp_path / "peft", without=["in_proj_qkvz"])  # The converter fails on that one.
    convert(tmp_path / "peft", tmp_path / "adapter.gguf", f"--base={tmp_path}")
    convert(tmp_path, tmp_path / "model.gguf", pre="qwen2")
    found = []
    for model in map(Checkpoint.open, (tmp_path, tmp_path / "model.gguf")):
        for adapter in ("peft", "adapter.gguf"):
            found.append(read_adapters(tmp_path / adapter, checkpoint_decoder(model), model.config))
    for other in found[1:]:
        np.testing.assert_equal(other, found[0])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (reference := small_model("qwen2_moe")).save_pretrained(folder / "model")
    return folder / "model", folder / "adapter", reference_logits(with_peft(reference, folder / "adapter"), IDS)


@pytest.fixture(scope="module")
def llm(files):
    with jmo.load(files[0], max_context=16) as llm:
        yield llm


def test_a_loaded_adapter_replaces_the_last_and_is_planned_for(llm, files, capsys, monkeypatch):
    folder, adapter, expected = files
    model = llm.module()
    for _ in range(2):
        model.load_adapter(adapter)
    assert relative_error(model(IDS[None]).logits[0], expected) < 1e-4
    with jmo.load(folder, adapter=adapter, max_context=16) as served:
        plan = served.plan
        served.update(served.module())  # which measures the arrays
        assert served.plan.adapter_bytes == plan.adapter_bytes > 0
    assert plan.device_bytes - plan.scratch_bytes == llm.plan.device_bytes - llm.plan.scratch_bytes + plan.adapter_bytes
    assert plan.scratch_bytes > llm.plan.scratch_bytes
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")  # Or the command sets it for the rest of the run.
    assert main(["plan", f"--model={folder}", f"--adapter={adapter}"]) == 0
    assert "adapters" in capsys.readouterr().out


def test_dropout_acts_only_in_training(llm):
    model, x = llm.module(), np.ones((2, 48), np.float32)
    model.add_lora(2, nnx.Rngs(0), targets="all-linear", dropout=0.5)
    inputs = randomize(model).layers[1].mlp.inputs
    first, second = inputs(x), inputs(x)
    assert (first[:, :7] == second[:, :7]).all(), "the router, which is fused with the shared expert, has no adapter"
    assert (first[:, 7:] != second[:, 7:]).all()
    model.eval()
    np.testing.assert_array_equal(inputs(x), inputs(x))


def settings(**changes):
    return lambda folder: update_json(folder / SETTINGS, **changes)


def tensor(name, array=np.ones((3, 48), np.float32)):  # noqa: B008
    def change(folder):
        tensors = safetensors.numpy.load_file(folder / WEIGHTS) | {f"base_model.model.{name}": array}
        safetensors.numpy.save_file({key: own for key, own in tensors.items() if own is not None}, folder / WEIGHTS)

    return change


Q = "model.layers.0.self_attn.q_proj"
REFUSED = {
    "use_dora=True": settings(use_dora=True),
    "peft_type='IA3'": settings(peft_type="IA3"),
    "bias='all'": settings(bias="all"),
    "modules_to_save": settings(modules_to_save=["norm"]),
    "init_lora_weights='pissa'": settings(init_lora_weights="pissa"),
    "alpha_pattern": settings(alpha_pattern={"(": 1}),
    r"experts\.0\.up_proj.*routed experts": tensor("model.layers.1.mlp.experts.0.up_proj.lora_A.weight"),
    "lm_head.*take no adapter": tensor("lm_head.lora_A.weight"),
    r"layers\.9\.": tensor("model.layers.9.self_attn.q_proj.lora_A.weight"),
    r"\[3, 40\] for .*q_proj": tensor(f"{Q}.lora_A.weight", np.ones((3, 40), np.float32)),
    "NaN or infinity for .*q_proj": tensor(f"{Q}.lora_A.weight", np.full((3, 48), np.nan, np.float32)),
    "one of the two factors of .*q_proj": tensor(f"{Q}.lora_A.weight", None),
    f"{WEIGHTS} is missing": lambda folder: (folder / WEIGHTS).unlink(),
    "adapter=.* is missing": shutil.rmtree,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name(message, llm, files, tmp_path):
    REFUSED[message](folder := shutil.copytree(files[1], tmp_path / "adapter"))
    model = llm.module()
    model.load_adapter(files[1])
    before = jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    for call in (lambda: model.load_adapter(folder), lambda: jmo.load(files[0], adapter=folder)):
        with pytest.raises(jmo.CheckpointError, match=message):
            call()
    assert list(map(id, jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))) == list(map(id, before))


def test_a_gguf_must_be_an_adapter_of_this_architecture(files, convert, tmp_path):
    with_peft(save("granitemoe", tmp_path), tmp_path / "peft")
    with pytest.raises(jmo.CheckpointError, match=r"architecture='granitemoe'.*qwen2moe"):
        jmo.load(files[0], adapter=convert(tmp_path / "peft", tmp_path / "adapter.gguf", f"--base={tmp_path}"))
    with pytest.raises(jmo.CheckpointError, match=r"general\.type='model'"):
        jmo.load(tmp_path, adapter=convert(tmp_path, tmp_path / "model.gguf", pre="qwen2"))


def test_bad_arguments_are_refused_by_name(llm, files, tmp_path):
    model = llm.module()
    for options, message in [
        ({"targets": ["q_proj", "experts"]}, "'experts' names no layer.*down_proj"),
        ({"targets": []}, "names no layer"),
        ({"alpha": 0}, "alpha=0"),
        ({"dropout": 1}, "dropout=1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.add_lora(2, nnx.Rngs(0), **options)
    with pytest.raises(ValueError, match="no adapter to save"):
        model.save_adapter(tmp_path)
    model.load_adapter(files[1])
    with pytest.raises(ValueError, match="holds a model"):
        model.save_adapter(files[0])
    model.layers[0].mixer.out = nnx.Sequential(model.layers[0].mixer.out)
    with pytest.raises(ValueError, match=r"o_proj\.weight has an adapter that is not a LoRA"):
        model.save_adapter(tmp_path)
    assert not list(tmp_path.iterdir())
