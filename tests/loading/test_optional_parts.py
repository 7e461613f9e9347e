"""With "auto", a draft layer or an image encoder never costs a model its place in the budget."""

import dataclasses

import jax
import pytest
from support.checkpoints import SMALL_CONFIGS, VOCABULARY
from support.seeing import Reference, asking, noise

from jax_moe_offload import load
from jax_moe_offload.bench.weights import RandomTensors, random_checkpoint
from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.cli import main
from jax_moe_offload.engine.image_encoder import KEPT_BYTES
from jax_moe_offload.loading import setup
from jax_moe_offload.loading.plan import NoRoomError
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.store.formats import Format

QWEN = {
    "model_type": "qwen3_5_moe",
    "vocab_size": VOCABULARY,
    "mtp_num_hidden_layers": 1,
    **SMALL_CONFIGS["qwen3_5_moe"],
}


def setup_of(model, budget, max_context, pool_options=None, **options):
    pool_options = {"device": jax.devices("cpu")[0]} | (pool_options or {})
    return Setup.of(model, budget, "float32", max_context, None, 1, pool_options, **options)


def test_a_draft_layer_does_not_shorten_the_default_context():
    checkpoint = random_checkpoint(QWEN | {"max_position_embeddings": 6144}, None)
    enough = setup_of(checkpoint, None, None, {"slots": 0}, drafts=7).plan.least_device_bytes
    roomy, tight = (setup_of(checkpoint, budget, None) for budget in (2 * enough, enough - 2**18))
    assert roomy.decoder.draft is not None and roomy.plan.max_context == 6144
    assert setup_of(checkpoint, enough - 2**18, None, drafts=7).plan.max_context < 6144
    assert tight.decoder.draft is None and tight.plan.max_context == 6144


def test_a_draft_layer_whose_larger_experts_overflow_expert_memory_is_left_out():
    class Source(RandomTensors):
        read_packed = input_order = format = lambda *_: None

        def expert_formats(self, block, *sizes):
            return (Format("int8" if block.startswith("mtp.") else "int4"),) * 3

    checkpoint = Checkpoint(Config(QWEN), Source(None))
    options = {"expert_memory": 2 * setup_of(checkpoint, None, 256, drafts=0).plan.pool.record_bytes}
    with pytest.raises(ValueError, match="cannot hold even the staging"):
        setup_of(checkpoint, None, 256, options, drafts=7)
    assert setup_of(checkpoint, None, 256, options).decoder.draft is None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    Reference("qwen3_5_moe", folder := tmp_path_factory.mktemp("seeing"))
    return folder


def test_an_encoder_that_does_not_fit_is_left_out_unless_it_was_named(folder, monkeypatch):
    budget = 2 * setup_of(folder, None, 256, {"slots": 0}, vision="off").plan.least_device_bytes
    with pytest.warns(RuntimeWarning, match="will not see images.*raise gpu_memory to"):
        found = setup_of(folder, budget, 256)
    assert found.vision is found.decoder.vision is None
    assert found.plan == setup_of(folder, budget, 256, vision="off").plan

    seeing = setup_of(folder, None, 256)
    monkeypatch.setattr(setup, "with_vision", lambda *_: (seeing.decoder, seeing.vision._replace(was_named=True)))
    with pytest.raises(NoRoomError, match="raise gpu_memory to"):
        setup_of(folder, budget, 256)


def test_an_image_is_told_that_the_encoder_did_not_fit(folder):
    with pytest.warns(RuntimeWarning, match="will not see images"):
        llm = load(folder, "10MiB", max_context=256, device=jax.devices("cpu")[0])
    with llm:
        for send in (lambda image: llm.respond(asking(image)), lambda image: llm.chat().send("?", images=[image])):
            with pytest.raises(ValueError, match="its image encoder did not fit"):
                send(noise(64, 64))


def test_the_plan_command_leaves_the_encoder_out_too(folder, capsys):
    assert main(["plan", f"--model={folder}", "--gpu_memory=1GiB", "--ram=256MiB", "--max_context=256"]) == 0
    assert "will not see images" in capsys.readouterr().out


def test_the_plan_counts_the_encoders_weights_and_the_embeddings_that_it_keeps(folder):
    seeing = setup_of(folder, None, 256)
    plan, weights = seeing.plan, seeing.vision.read(seeing.plan.dtype, lambda *_: None)
    without = dataclasses.replace(plan, encoder_bytes=0)
    assert plan.ram_bytes - without.ram_bytes == sum(array.nbytes for array in jax.tree.leaves(weights)) + KEPT_BYTES
