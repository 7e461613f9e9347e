"""`llm.module()`: its outputs and gradients against transformers', and adapters from training to generation."""

import gc
import itertools
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx
from jax.sharding import AxisType
from support.checkpoints import PROMPT, VOCABULARY, families, relative_error, small_model
from support.reference import mesh_of

import jax_moe_offload as jmo
from jax_moe_offload.models.families import FAMILIES
from jax_moe_offload.ops import sequences

# The second row has padding on both sides, with an id that no vocabulary has.
REAL = slice(5, 45)
IDS = np.stack([PROMPT, np.pad(PROMPT[:40], (5, 45), constant_values=-100)])
MASK = IDS >= 0


def loss_of(logits, ids):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), ids[1:, None], axis=-1).sum()


def outputs_and_gradients(model, ids=IDS):
    graph, parameters, others = nnx.split(model, nnx.Param, ...)

    def loss(parameters, others, ids):
        outputs = nnx.merge(graph, parameters, others)(ids, ids >= 0)
        logits = jax.sharding.reshard(outputs.logits, jax.P()) if jax.typeof(ids).sharding.spec[0] else outputs.logits
        return loss_of(logits[0], IDS[0]) + loss_of(logits[1, REAL], IDS[1, REAL]), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(parameters, others, ids)
    return jax.device_get((outputs, nnx.merge(graph, gradients, others).tensors()))


@pytest.mark.parametrize("family", families("inkling2_loop"))
def test_outputs_and_gradients_match_transformers(family, device, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "STRETCH", 128)  # so that gradients pass from one stretch to the one before
    reference = small_model(family)
    reference.save_pretrained(tmp_path / "weights")
    with jmo.load(tmp_path / "weights", resident=0.25, max_context=128, device=device) as llm:
        found, gradients = outputs_and_gradients(llm.module(remat=FAMILIES.index(family) % 2 == 1))
        stats = llm.pool.stats()
        layers = len(llm._decoder.pool_layers)
        assert stats.hits + stats.misses == MASK.sum() * layers * 3, "padding and remat count for nothing"

    for row, real in enumerate(MASK):
        ids = torch.tensor(IDS[row, real])
        expected = reference(ids[None], output_hidden_states=True, use_cache=False)
        torch.nn.functional.cross_entropy(expected.logits[0, :-1], ids[1:], reduction="sum").backward()
        pairs = zip((found.logits, *found.hidden_states), (expected.logits, *expected.hidden_states), strict=True)
        for ours, theirs in itertools.islice(pairs, 1 if family == "inkling2_loop" else None):  # Ours has every slot.
            assert relative_error(ours[row, real], theirs[0].flatten(1).detach().numpy()) < 1e-4

    # Saved as weights, transformers' gradients get the checkpoint's names. What is frozen stays itself on both sides.
    for parameter in (parameter for parameter in reference.parameters() if parameter.requires_grad):
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    reference.save_pretrained(tmp_path / "gradients")
    saved = safetensors.numpy.load_file(tmp_path / "gradients/model.safetensors")
    expected = {name: saved[name] for name in gradients}
    dense = (
        tensor
        for name, tensor in reference.state_dict().items()
        if not re.search(r"\.experts\.|ple_embedding|visual", name)
    )
    text = reference.config.get_text_config()
    padding = (text.vocab_size - found.logits.shape[-1]) * text.hidden_size  # of a saved head
    assert sum(gradient.size for gradient in gradients.values()) == padding + sum(
        {t.data_ptr(): t.numel() for t in dense}.values()
    )
    noise = 1e-6 * max(abs(gradient).max() for gradient in expected.values())  # A key's bias has no true gradient.
    for name, theirs in expected.items():
        assert abs(gradients[name] - theirs).max() < 2e-4 * abs(theirs).max() + noise, name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    small_model("qwen3_5_moe").save_pretrained(folder)
    return folder


def test_router_logits_are_transformers_and_reach_the_router(folder):
    with torch.no_grad():
        expected = small_model("qwen3_5_moe")(torch.tensor(PROMPT[None, :9]), output_router_logits=True).router_logits
    with jmo.load(folder) as llm:
        model = llm.module()
        run = nnx.remat(lambda model: model(PROMPT[None, :9]).router_logits)
        gradients, found = nnx.jit(nnx.grad(lambda model: ((y := run(model))[1].sum(), y), has_aux=True))(model)
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours[0], theirs.numpy()) < 1e-4
    assert gradients["layers"][1]["mlp"]["inputs"]["matrix"][:7].all() and not gradients["head"][...].any()


@pytest.fixture(scope="module")
def on_one_device(folder):
    with jmo.load(folder, device=jax.devices("cpu")[0]) as llm:
        return *outputs_and_gradients(llm.module()), llm.generate(PROMPT[:9], 8).token_ids


@pytest.mark.parametrize("types", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_gives_what_one_device_does(device, folder, on_one_device, types):
    mesh, (outputs, gradients, tokens) = mesh_of(device, (2, 2), types), on_one_device
    with jmo.load(folder, mesh=mesh, resident=0.5, max_context=128, max_batch=9) as llm:
        if types == AxisType.Explicit:
            answers = llm.generate([PROMPT[:9]] * 9, 8, logprobs=0)  # A full step's report has an empty constant.
            assert [answer.token_ids for answer in answers] == [tokens] * 9
        with jax.set_mesh(mesh):
            found = outputs_and_gradients(
                llm.module(remat=types == AxisType.Explicit), jax.device_put(IDS, jax.P("data"))
            )
    assert relative_error(found[0].logits[MASK], outputs.logits[MASK]) < 1e-4
    assert max(relative_error(found[1][name], gradient) for name, gradient in gradients.items()) < 1e-3


@pytest.mark.parametrize("options", [{}, {"quantize_dense": "int8", "activations": "float"}], ids=["plain", "packed"])
def test_adapters_learn_and_then_generate(device, folder, options):
    ids = PROMPT[None, :12]
    with jmo.load(folder, resident=0.25, max_context=64, device=device, **options) as llm:
        model = llm.module(remat=True)
        model.add_lora(4, nnx.Rngs(0))
        before = llm.logits(ids[0])
        graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

        @jax.jit
        def step(adapters, frozen):
            def loss(adapters):
                logits = nnx.merge(graph, adapters, frozen)(ids).logits[0]
                return loss_of(logits, ids[0]), logits

            gradients, logits = jax.grad(loss, has_aux=True)(adapters)
            return jax.tree.map(lambda a, g: a - 0.01 * jnp.sign(g), adapters, gradients), logits

        adapters = llm.pool.replicate(adapters)
        assert relative_error(step(adapters, frozen)[1], before) < 1e-4
        for _ in range(40):
            adapters, _ = step(adapters, frozen)
        trained = step(adapters, frozen)[1]
        assert loss_of(trained, ids[0]) < loss_of(before, ids[0]) / 2

        arrays = len(llm.pool.binding().owner.arrays)
        llm.update(nnx.merge(graph, adapters, frozen))
        added = len(llm.pool.binding().owner.arrays) - arrays
        assert added == 1 + len(jax.tree.leaves(adapters)), "only the new engine's handle and the adapters are added"
        assert relative_error(llm.logits(ids[0]), trained) < 1e-3
        answer = llm.generate(ids[0, :8], 3).token_ids
        assert answer == llm.logits([*ids[0, :8], *answer[:-1]])[-3:].argmax(axis=-1).tolist()


def test_dropout_in_an_adapter_draws_anew_and_is_not_merged(folder):
    with jmo.load(folder) as llm:
        model = llm.module(remat=True)
        mixer = model.layers[1].mixer
        mixer.out = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mixer.out)
        assert (model(IDS[:1, :4]).logits != model(IDS[:1, :4]).logits).any()
        with pytest.raises(ValueError, match=r"Sequential in place of .*o_proj.* eval\(\)"):
            llm.update(model)
        model.eval()
        name = "model.layers.1.self_attn.o_proj.weight"
        np.testing.assert_allclose(model.tensors()[name], llm.module().tensors()[name], atol=1e-6)


def test_bad_input_is_refused_by_name(folder):
    with jmo.load(folder) as llm, jmo.load(folder) as other:
        model = llm.module()
        for arguments, message in [
            ((PROMPT,), r"int64 \[90\]; it must be integers \[batch, tokens\]"),
            ((IDS * 1.0,), "float64"),
            ((IDS,), "token id.*-100"),
            (([[VOCABULARY]],), f"token id.*{VOCABULARY}"),
            ((IDS, MASK[0]), r"mask has shape \[90\]"),
        ]:
            with pytest.raises(ValueError, match=message):
                model(*arguments)
        assert np.isnan(model(jnp.array([[VOCABULARY]])).logits).all()
        with pytest.raises(ValueError, match="this model's module"):
            other.update(model)
        model.norm[...].delete()
        with pytest.raises(ValueError, match=r"donated.*llm\.update"):
            llm.logits(PROMPT)
    with pytest.raises(jmo.PoolError, match="closed"):
        model(IDS, MASK)
    pool = weakref.ref(llm.pool)
    del llm, model
    gc.collect()
    assert pool() is None
