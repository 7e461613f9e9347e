"""Each mixer gives the same outputs and state however a batch is cut into chunks, steps and padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checkpoints import SMALL_CONFIGS, families, relative_error
from support.operations import normal
from support.pages import allocate
from support.reference import assert_same_bits

from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.engine.layout import nbytes
from jax_moe_offload.engine.programs import Key, Programs
from jax_moe_offload.engine.scratch import Scratch
from jax_moe_offload.loading.setup import Setup
from jax_moe_offload.models import build_decoder
from jax_moe_offload.models.adapters import NO_ADAPTERS
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.indexed_attention import IndexedAttention
from jax_moe_offload.models.blocks.interface import CacheSize, Pass
from jax_moe_offload.models.blocks.latent_attention import LatentAttention
from jax_moe_offload.native.runtime import Runtime

FLOAT32 = np.dtype(np.float32)
TOKENS, CONTEXT = 150, 160
REAL_DELTA = dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=128, linear_value_head_dim=128)
MIXERS = {  # family, layer, changes to its small config
    "delta net": ("qwen3_5_moe", 0, {}),
    "delta net with heads of real size": ("qwen3_5_moe", 0, REAL_DELTA),
    "gated attention with heads of real size": ("qwen3_5_moe", 1, dict(head_dim=256, num_attention_heads=16)),
    "window and sinks": ("gpt_oss", 0, {}),
    "latent attention": ("deepseek_v3", 0, {}),
    "Mamba": ("nemotron_h", 0, {}),
    "indexed attention": ("qwen4_exp", 1, {}),
}


def jitted(mixer, runtime, decode):
    def call(weights, handle, cache, x, *where, continues=None):
        current = Pass(Runtime(runtime.gpu, handle), None, decode, *where, None, continues=continues)
        return mixer(weights, x, cache, current)

    return jax.jit(call, donate_argnums=2)


def on_rows(call):
    """For a chunk. As the engine does, it gives each segment its sequence's row, and keeps that of the last."""

    def chunk(weights, handle, cache, x, positions, mask, rows, pages):
        continues = np.append(False, rows[1:] == rows[:-1])
        own = cache._replace(rows=jax.tree.map(lambda array: array[rows], cache.rows))
        places = np.where(rows < 0, -1, np.arange(len(rows), dtype=np.int32))
        y, own = call(weights, handle, own, x, positions, mask, places, pages, continues=continues)
        last = (rows >= 0) & ~np.append(continues[1:], False)
        return y, own._replace(rows=jax.tree.map(lambda a, b: a.at[rows[last]].set(b[last]), cache.rows, own.rows))

    return chunk


@pytest.mark.parametrize(("family", "layer", "changes"), MIXERS.values(), ids=MIXERS)
def test_chunks_steps_and_padding_agree(family, layer, changes, runtime):
    mixer = build_decoder(Config({"model_type": family, **SMALL_CONFIGS[family], **changes})).layers[layer].mixer
    random = np.random.default_rng(0)

    def draw(weight):
        return jnp.asarray(random.normal(size=weight.shape) * weight.shape[-1] ** -0.5, jnp.float32)

    weights = jax.tree.map(draw, mixer.weights())
    if "heads" in weights:  # a memory longer than a block
        weights["heads"] = weights["heads"]._replace(log_rate=weights["heads"].log_rate - 4)
    x = random.normal(size=(2, TOKENS, 48)).astype(np.float32)
    rows, pages = np.array([2, 0], np.int32), np.array([[5, 0, 3], [1, 4, 2]], np.int32)

    def run(size, schedule, kv_dtype=None):
        """Each item of `schedule` names the sequences of a call of `size` tokens, and how many of those are real."""
        call, lengths, outputs = jitted(mixer, runtime, size == 1), np.zeros(2, np.int32), np.zeros_like(x)
        call = call if size == 1 else on_rows(call)
        cache, memories = allocate(mixer.cache(CacheSize(6, 3, CONTEXT, kv_dtype), FLOAT32), fill=0)
        for sequences, counts in (map(np.array, item) for item in schedule):
            starts = lengths[sequences] + size * np.array([0, sequences[0] == sequences[1]], np.int32)
            positions = (starts * (size == 1 or counts > 0))[:, None] + np.arange(size, dtype=np.int32)
            mask, own = np.arange(size) < counts[:, None], np.broadcast_to(sequences[:, None], positions.shape)
            inputs = np.where(mask[..., None], x[own, positions % TOKENS], np.nan)
            where = positions, mask, np.where(counts > 0, rows[sequences], -1), pages[sequences]
            y, cache = call(weights, runtime.handle, cache, inputs, *where)
            outputs[own[mask], positions[mask]] = np.asarray(y)[mask]
            np.add.at(lengths, sequences, counts)
        assert (lengths == TOKENS).all()
        states = (np.asarray(leaf).view(np.float32) for leaf in jax.tree.leaves(cache.rows))
        return [outputs, *states, *(memory.entries(cache) for memory in memories)]

    in_steps = [((0, 1), counts) for counts in [(1, 1)] * 20 + [(0, 1)] * 5 + [(1, 1)] * (TOKENS - 25) + [(1, 0)] * 5]
    in_chunks = [((0, 1), (64, 0)), ((1, 1), (64, 64)), ((0, 1), (64, 22)), ((0, 1), (22, 0))]
    steps = run(1, in_steps)
    for actual, expected in zip(run(64, in_chunks), steps, strict=True):
        assert relative_error(actual, expected) < 1e-5
    if isinstance(mixer, Attention | LatentAttention | IndexedAttention):
        for int8 in run(1, in_steps, "int8"), run(64, in_chunks, "int8"):
            assert 1e-4 < relative_error(int8[0], steps[0]) < 0.02


@pytest.mark.batch_invariance
@pytest.mark.parametrize("name", ["gated attention with heads of real size", "latent attention"])
def test_in_int8_a_sequence_keeps_its_bits_beside_one_of_nan(name, runtime):
    family, layer, changes = MIXERS[name]
    mixer = build_decoder(Config({"model_type": family, **SMALL_CONFIGS[family], **changes})).layers[layer].mixer
    dtype = jnp.dtype("bfloat16") if runtime.gpu else FLOAT32  # which shows every bit, but has no GPU kernel
    random = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda weight: (normal(random, *weight.shape) / 8).astype(weight.dtype(dtype)), mixer.weights()
    )
    x = normal(random, 70, 2, 1, 48, dtype=dtype)
    x[3:, 1] = np.nan

    def run(batch):
        call, rows, outputs = jitted(mixer, runtime, True), np.arange(batch, dtype=np.int32), []
        cache, _memories = allocate(mixer.cache(CacheSize(4, 2, CONTEXT, "int8"), dtype))
        for position, own in enumerate(x[:, :batch]):
            where = np.full((batch, 1), position, np.int32), np.ones((batch, 1), bool), rows, rows[:, None] + [[0, 2]]
            y, cache = call(weights, runtime.handle, cache, own, *where)
            outputs.append(np.asarray(y))
        return np.stack(outputs)

    together = run(2)
    assert np.isfinite(together[:, 0]).all() and np.isnan(together[3:, 1]).all()
    assert_same_bits(together[:, :1], run(1))


def test_a_window_keeps_only_its_own_tokens():
    windowed, full = (layer.mixer for layer in build_decoder(Config({"model_type": "gpt_oss"})).layers[:2])
    size, dtype = CacheSize(2048, 1, 131072), jnp.dtype("bfloat16")
    assert nbytes(windowed.cache(size, dtype)) == full.cache(size, dtype).paged.page_bytes * (128 // 64 + 1)


@pytest.mark.parametrize("segments", [1, 8])
@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("qwen3_5_moe", 0),
        ("qwen3_5_moe", 3),
        ("gpt_oss", 0),
        ("deepseek_v3", 0),
        ("nemotron_h", 0),
        ("qwen4_exp", 3),
        ("deepseek_v4", 3),
        *(("glm5_next", layer) for layer in (0, 3) if "glm5_next" in families()),
    ],
)
def test_scratch_is_bounded_at_full_size(family, layer, segments, runtime):
    """Budgets are planned from the config, so the bound must hold for what XLA then allocates."""
    decoder = build_decoder(Config({"model_type": family}))
    mixer = decoder.layers[layer].mixer
    dtype, size = jnp.dtype("bfloat16"), CacheSize(2048, segments, 131072)
    weights = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype(dtype)), mixer.weights())
    x, cache = jax.ShapeDtypeStruct((segments, 64, decoder.hidden), dtype), mixer.cache(size, dtype)
    mask, pages = np.ones((segments, 64), bool), np.zeros((segments, 2048), np.int32)
    where = mask.astype(np.int32), mask, pages[:, 0], pages
    lowered = jitted(mixer, runtime, False).lower(weights, runtime.handle, cache, x, *where, continues=mask[:, 0])
    library_workspace = 64 * 2**20 if runtime.gpu else 0
    used = lowered.compile().memory_analysis().temp_size_in_bytes
    assert used <= mixer.scratch_bytes(mask.size, size.max_context) + library_workspace


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "qwen4_exp"])
def test_no_program_copies_the_cache_or_passes_the_planned_scratch(family, device):
    config = {"model_type": family, "num_hidden_layers": 4, "num_experts": 8, "vocab_size": 1024}
    config |= {
        "hidden_size": 512,
        "intermediate_size": 512,
        "num_experts_per_tok": 8,
        "ple_layer_ids": [2],
        "eos_token_id": 0,
    }
    setup = Setup.of(random_checkpoint(config, None), None, None, 131072, None, 4, {"resident": 0, "device": device})
    model, layout = setup.load(lambda *_: None), setup.plan.layout
    gpu = device.platform == "gpu"
    with model.pool:
        programs = Programs(model, layout)
        steps = [Key("decode", 1), Key("decode", 16), Key("sample", 16)]
        chunks = [key for key in programs.prefill_keys([layout.span]) if key.name != "allocate"]
        programs.compile(steps + chunks, lambda *_: None)
        used = {key: programs[key].compiled.memory_analysis().temp_size_in_bytes for key in steps + chunks}
    row_bytes = max(nbytes(layer) for layer in programs.snapshot_shapes)
    bound = Scratch(
        model.decoder, model.dtype, layout.max_context, layout.chunk, gpu, NO_ADAPTERS, row_bytes
    ).for_chunk()
    bounds = dict.fromkeys(chunks, bound) | dict.fromkeys(steps, layout.idle_scratch)
    bounds[Key("experts", layout.span)] = model.decoder.experts_scratch_bytes(layout.span, model.dtype)
    workspace = 64 * 2**20 if gpu else 0
    assert not {key: (used[key], bounds[key]) for key in used if used[key] > bounds[key] + workspace}
    assert max(used[key] for key in steps) < layout.pages * layout.page_bytes / 8, used
