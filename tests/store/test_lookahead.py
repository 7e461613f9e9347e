"""With host="disk", a decode step guesses each layer's experts a layer early, and starts to read them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import small_model

from jax_moe_offload import load
from jax_moe_offload.engine.programs import Key, Programs
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.models.blocks.interface import Pass
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.norm import Residual
from jax_moe_offload.ops.route import OWN_CHOICE

CPU = {"device": "cpu", "resident": 0.25}


@pytest.mark.parametrize(
    ("family", "quantize_dense"),
    [("gpt_oss", None), ("gemma4", None), ("deepseek_v3", None), ("qwen3_5_moe", "int8")],
    ids=["biases", "norms of its own", "a choice bias and a shared expert", "packed"],
)
def test_on_a_layers_own_input_its_guess_is_the_better_half_of_its_choices(family, quantize_dense, tmp_path):
    small_model(family).save_pretrained(tmp_path)
    model = Setup.of(tmp_path, None, None, 64, None, 1, CPU, quantize_dense=quantize_dense).load(lambda *_: None)
    layer, weights = model.decoder.layers[-1], model.weights["layers"][-1]
    top_k, mask = layer.mlp.routing.top_k, np.array([[True], [True], [True], [False]])
    choices = np.full((4, 1, model.pool.layers, top_k), OWN_CHOICE, np.int32)
    choices[2] = 0  # A replayed trace is not for guessing.

    @jax.jit
    def guessed_and_chosen(weights, handle, x):
        chosen = []
        current = Pass(Runtime(False, handle), None, True, None, mask, None, None, jnp.asarray(choices))
        recording = dataclasses.replace(current, experts=lambda _, x, ids, scores: chosen.append(ids) or x)
        layer.feed_forward(weights, Residual(x), recording)
        return layer.guess_experts(weights, Residual(x), current), chosen[0]

    x = np.random.default_rng(0).standard_normal((4, 1, model.decoder.hidden), np.float32)
    with model.pool:
        guessed, chosen = jax.device_get(guessed_and_chosen(weights, model.pool.binding().new_handle(), x))
    by_token = guessed.reshape(-1, 4).T
    np.testing.assert_array_equal(by_token[:2], chosen[:2, 0, : (top_k + 1) // 2])
    assert (by_token[2:] == -1).all()


def test_every_layer_but_the_last_looks_ahead_and_no_bit_changes(tmp_path):
    # Other layers lie between those with experts, which are too many for the smallest RAM cache.
    small_model("nemotron_h", hybrid_override_pattern="EME*E-", n_routed_experts=96).save_pretrained(tmp_path)
    answers, lookaheads = [], []
    for host in "all", "disk":
        with load(tmp_path, max_context=64, host=host, **CPU) as llm:
            answers.append(llm.generate([3, 1, 4, 1, 5], 16, logprobs=5).logprobs)
        setup = Setup.of(tmp_path, None, None, 64, None, 1, CPU | {"host": host})
        model = setup.load(lambda *_: None)
        with model.pool:
            program = Programs(model, setup.plan.layout)[Key("decode", 1)].compiled.as_text()
        lookaheads.append(program.count('custom_call_target="jmo_hosted_with_lookahead"'))
    sparse = len(model.decoder.sparse_mlps)
    assert answers[0] == answers[1] and lookaheads == [0, sparse - 1] and sparse > 1
