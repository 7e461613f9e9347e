"""A checkpoint's draft layer against transformers' own. A wrong one changes no token, so only its logits show it."""

import functools
import json
import re

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import SMALL_CONFIGS, VOCABULARY, relative_error, update_json
from support.convertible import save
from support.drafting import draft_layer_outputs
from transformers.modeling_layers import MtpModel

from jax_moe_offload import load
from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.planted import PlantedDrafter
from jax_moe_offload.bench.weights import RandomTensors, random_checkpoint
from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.loading.plan import NoRoomError
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.store.formats import Format

FAMILIES = "qwen3_5_moe", "qwen3_next", "qwen4_exp", "glm4_moe", "glm4_moe_lite", "deepseek_v3"
SMALL_QWEN = {
    "model_type": "qwen3_5_moe",
    "vocab_size": VOCABULARY,
    "mtp_num_hidden_layers": 1,
    **SMALL_CONFIGS["qwen3_5_moe"],
}


def save_with_draft_layer(family, folder):
    """The layer has the tensors of the model's last, under its own names, and every value drawn anew."""
    model = save(family, folder)
    config, generator = model.config, torch.Generator().manual_seed(1)
    hidden, layers = config.hidden_size, config.num_hidden_layers
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    prefix = "mtp.layers.0." if family.startswith("qwen") else f"model.layers.{layers}."
    last = re.compile(rf"model\.(language_model\.)?layers\.{layers - 1}\.")
    shapes = {last.sub(prefix, name): tensor.shape for name, tensor in tensors.items() if last.match(name)}
    if family == "qwen4_exp":
        mixer = {name[name.index("hyper") :]: own.shape for name, own in tensors.items() if "connection_mixer" in name}
        shapes |= {f"mtp.{name}": shape for name, shape in mixer.items()}
        shapes |= {f"mtp.fc_{part}.weight": (hidden, hidden) for part in ("embedding", "hidden")}
        shapes |= {"mtp.pre_fc_norm_embedding.weight": (hidden,)}
        shapes |= {"mtp.pre_fc_norm_hidden.weight": (config.hc_count * hidden,)}
    else:
        names = [f"{prefix}{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        if family.startswith("qwen"):
            names = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        shapes |= {f"{name}.weight": (hidden,) for name in names} | {f"{names[0]}.weight": (hidden, 2 * hidden)}
    for name, shape in shapes.items():
        mean, spread = (0, shape[-1] ** -0.5) if len(shape) > 1 else ("norm" in name, 0.3)
        tensors[name] = mean + spread * torch.randn(shape, generator=generator)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    count = "mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers"
    update_json(folder / "config.json", **{count: int(family != "qwen3_next")})  # whose published config has none

    config.name_or_path, config.num_mtp_layers, config.mtp_mlp_layer_types = str(folder), 1, ["sparse"]
    config.dtype = torch.float32
    config.mtp_layer_types = getattr(config, "layer_types", None) and config.layer_types[-1:]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\." if family.startswith("qwen") else f"layers.{layers}"]
    return model, MtpModel.from_pretrained(model).eval()


@torch.no_grad()
def reference_draft(draft, token_ids, hidden):
    """The logits after each token, from the hidden state before it, and the layer's own hidden states."""
    streams = []
    with draft.layers[0].mtp_block.register_forward_hook(lambda *call: streams.append(call[2])):
        positions, ids = torch.arange(len(token_ids))[None], torch.tensor(token_ids)[None]
        normed = draft.forward_layer(0, hidden[None], positions, None, input_ids=ids)[0]
    return draft.shared_head(normed).numpy(), normed if normed.shape == hidden.shape else streams[0][0]


@torch.no_grad()
def hidden_before(model, token_ids):
    streams = []
    with model.model.layers[-1].register_forward_hook(lambda *call: streams.append(call[2])):
        normed = model.model(torch.tensor(token_ids)[None]).last_hidden_state[0]
    hidden = normed if normed.shape == streams[0][0].shape else streams[0][0]
    return torch.cat([torch.zeros_like(hidden[:1]), hidden[:-1]])


def setup_of(path, drafts="auto", **options):
    return Setup.of(path, None, "float32", 256, None, 1, {"resident": 1, **options}, drafts=drafts)


@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits_from_safetensors_and_its_tensors_from_a_gguf(family, convert, tmp_path):
    reference, draft = save_with_draft_layer(family, tmp_path)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=40)
    hidden, setup = hidden_before(reference, ids), setup_of(tmp_path, device=jax.devices("cpu")[0])
    decoder, layer = setup.decoder, setup.decoder.draft
    found, model = draft_layer_outputs(setup, ids, hidden.numpy())
    for actual, expected in zip(found, reference_draft(draft, ids, hidden), strict=True):
        assert relative_error(actual, np.asarray(expected)) < 1e-4
    without = setup_of(tmp_path, drafts=0).plan
    assert setup.plan.pool.experts == without.pool.experts + layer.mlp.experts
    assert setup.plan.dense_bytes == without.dense_bytes + sum(a.nbytes for a in jax.tree.leaves(model.draft_weights))

    if family == "deepseek_v3":  # The converter drops its layer. GLM-4.7-Flash's GGUF has the same architecture.
        return
    (folder := tmp_path / "gguf").mkdir()
    apart = family == "qwen3_5_moe"
    path = convert(tmp_path, folder / "m.gguf", *["--no-mtp"] * apart, pre="qwen2")
    if apart:
        assert setup_of(path).decoder.draft is None
        convert(tmp_path, folder / "mtp-m.gguf", "--mtp", pre="qwen2")
    converted = setup_of(path)
    sources = converted.checkpoint.tensors, setup.checkpoint.tensors
    assert converted.decoder.draft.layer == layer.layer
    for weight in jax.tree.leaves(decoder.draft_weights()):
        np.testing.assert_allclose(*(weight.read(source, model.dtype) for source in sources), 0, 1e-6, weight.name)
    for actual, expected in zip(*(layer.mlp.expert_tensors(source)[:3] for source in sources), strict=True):
        np.testing.assert_array_equal(np.array(actual), np.array(expected))


@pytest.mark.parametrize("family", ["glm4_moe", pytest.param("qwen4_exp", marks=pytest.mark.gpu)])
def test_the_engine_drafts_from_cached_prompts_accepted_drafts_and_its_own(family, tmp_path, monkeypatch):
    reference, draft = save_with_draft_layer(family, tmp_path)
    seen, choose = [], sampler.draft

    def recording(logits, settings, position):
        jax.debug.callback(lambda *both: seen.append((int(both[0]), np.array(both[1]))), position, logits)
        return choose(logits, settings, position)

    monkeypatch.setattr(sampler, "draft", recording)
    setup, request = setup_of(tmp_path, drafts=3), Request(np.arange(135, dtype=np.int32), 14)
    model = setup.load(lambda *_: None)
    with model.pool:
        driver = Driver(model, setup.plan.layout)
        with driver.start([request]) as run:
            run.finish()
        ids, drafter = [*request.prompt, *run.sequences[0].token_ids], PlantedDrafter(driver.programs, 0.6)
        drafter.expect({request: run.sequences[0].token_ids})
        *_, (sequence, _, _) = driver.in_turn([Request(request.prompt[:70], 1), request], drafter)
    assert sequence.cached_tokens == 64 and [*request.prompt, *sequence.token_ids] == ids
    assert 2 < sequence.accepted_tokens < sequence.drafted_tokens == len(seen)
    verified, errors = hidden_before(reference, ids), []
    tokens = hidden = None
    for position, logits in seen:
        # A pass goes on from the one before it, or starts anew from what the model has verified.
        starts = [(ids[: position + 1], verified[: position + 1])]
        starts += [(tokens, hidden)] * (tokens is not None and len(tokens) == position + 1)
        passes = [(*reference_draft(draft, *start), *start) for start in starts]
        expected, own, tokens, hidden = min(passes, key=lambda one: relative_error(logits, one[0][-1]))
        errors.append(relative_error(logits, expected[-1]))
        tokens, hidden = [*tokens, logits.argmax()], torch.cat([hidden, own[-1:]])
    assert max(errors) < 1e-4


@torch.no_grad()
def test_glm_5s_has_llama_cpps_definition(convert, tmp_path):
    """transformers has none. The model's last layer lends its blocks, and the files keep only the draft's copy."""
    model, ids = save("glm5_next", tmp_path), np.random.default_rng(0).integers(VOCABULARY, size=40)
    config, text, given = model.config.text_config, model.model.language_model, {}
    size, last, tensors = (
        config.hidden_size,
        text.layers[-1],
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
    )
    prefix = next(name for name in tensors if ".layers.1." in name).partition("1.")[0]
    for name in [name for name in tensors if name.startswith(f"{prefix}1.") and "hc" not in name]:
        tensors[name.replace(".layers.1.", ".layers.2.")], tensors[name] = (
            tensors[name],
            torch.zeros_like(tensors[name]),
        )
    tensors[f"{prefix}2.eh_proj.weight"] = projection = torch.randn(size, 2 * size) * size**-0.5

    def norm(name, x):
        scale = tensors[f"{prefix}2.{name}.weight"] = 1 + 0.3 * torch.randn(size)
        return torch.nn.functional.rms_norm(x, [size], scale, config.rms_norm_eps)

    with last.self_attn.register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
        hidden = text(torch.tensor(ids)[None], use_cache=False).last_hidden_state
    x = torch.cat([norm("enorm", text.embed_tokens.weight[ids][None]), norm("hnorm", hidden)], -1) @ projection.T
    x = x + last.self_attn(**given | {"hidden_states": last.input_layernorm(x)})[0]
    expected = model.lm_head(norm("shared_head.norm", x + last.mlp(last.post_attention_layernorm(x))))[0]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    saved = json.loads((tmp_path / "config.json").read_text())["text_config"]
    update_json(tmp_path / "config.json", text_config=saved | {"num_nextn_predict_layers": 1})
    for source in (tmp_path, convert(tmp_path, tmp_path / "m.gguf", pre="glm4")):
        (logits, _), _ = draft_layer_outputs(setup_of(source, activations="float"), ids, hidden[0].numpy())
        assert relative_error(logits, expected.numpy()) < 1e-4


def test_packed_experts_of_a_draft_would_change_the_bits_of_plain_ones_and_are_left_out():
    class Source(RandomTensors):
        read_packed = input_order = format = lambda *_: None

        def expert_formats(self, block, *sizes):
            return (Format("q8_0"),) * 3 if block.startswith("mtp.") else None

    with pytest.warns(RuntimeWarning, match="packed as .*q8_0, and the model's own are not"):
        assert setup_of(Checkpoint(Config(SMALL_QWEN), Source(None))).decoder.draft is None


def test_auto_does_without_a_layer_that_would_not_fit():
    checkpoint = random_checkpoint(SMALL_QWEN, None)
    least = Setup.of(checkpoint, None, None, 256, None, 1, {"slots": 0}, drafts=7).plan.least_device_bytes
    fit = functools.partial(
        Setup.of, checkpoint, dtype=None, max_context=256, quantize=None, max_batch=1, pool_options={}
    )
    assert fit(2 * least).decoder.draft is not None
    budget = next(size for size in range(least, 0, -4096) if fit(size).decoder.draft is None)
    with pytest.raises(NoRoomError):
        fit(budget, drafts=7)


def test_a_damaged_layer_is_left_out_and_a_profile_serves_either_way(tmp_path):
    save_with_draft_layer("glm4_moe", tmp_path)
    profile = tmp_path / "profile.json"
    for drafts, options in (("auto", {}), (0, {"profile": profile}), ("auto", {"profile": profile})):
        with load(tmp_path, resident=0.5, drafts=drafts, **options) as llm:
            assert llm.pool.draft_layers == bool(drafts)
            llm.pool.save_profile(profile)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "eh_proj" not in name}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    with pytest.warns(RuntimeWarning, match="draft layer will not be used.*eh_proj"):
        llm = load(Checkpoint.open(tmp_path), resident=0.5)
    with llm:
        assert not llm.pool.draft_layers
