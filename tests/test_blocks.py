"""Each mixer gives the same outputs and state however a batch is cut into chunks, steps and padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import SMALL_CONFIGS, relative_error

from jax_moe_offload import ExpertPool
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.checkpoint import Config
from jax_moe_offload.generation.loading import Setup
from jax_moe_offload.generation.steps import Program, Steps
from jax_moe_offload.models import build_decoder
from jax_moe_offload.models.blocks import softmax
from jax_moe_offload.models.blocks.delta_chunk import _unit_lower_inverse
from jax_moe_offload.models.blocks.interface import Pass

FLOAT32 = np.dtype(np.float32)
TOKENS, CONTEXT = 150, 160
REAL_DELTA = dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=128, linear_value_head_dim=128)
MIXERS = {  # family, layer, changes to its small config
    "delta net": ("qwen3_5_moe", 0, {}),
    "delta net with heads of real size": ("qwen3_5_moe", 0, REAL_DELTA),
    "gated attention with heads of real size": ("qwen3_5_moe", 1, dict(head_dim=256, num_attention_heads=16)),
    "window and sinks": ("gpt_oss", 0, {}),
    "latent attention": ("deepseek_v3", 0, {}),
}


@pytest.fixture
def pool(device):
    """Dense matrices need a pool only for its device and its workers."""
    with ExpertPool(resident=1.0, device=device) as pool:
        pool.add_layer(*np.zeros((3, 1, 8, 8), np.float32), layout="out_in")
        yield pool


@pytest.mark.parametrize(("family", "layer", "changes"), MIXERS.values(), ids=MIXERS)
def test_chunks_steps_and_padding_agree(family, layer, changes, pool, monkeypatch):
    monkeypatch.setattr(softmax, "_MAX_SCORES", 2**14)  # so that queries attend in several groups
    mixer = build_decoder(Config({"model_type": family, **SMALL_CONFIGS[family], **changes})).layers[layer].mixer
    random = np.random.default_rng(0)

    def draw(weight):
        return jnp.asarray(random.normal(size=weight.shape) * weight.shape[-1] ** -0.5, jnp.float32)

    weights = jax.tree.map(draw, mixer.weights())
    if "log_rate" in weights.get("heads", ()):
        weights["heads"]["log_rate"] -= 4  # a memory longer than a block
    x = random.normal(size=(2, TOKENS, 48)).astype(np.float32)
    empty = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), mixer.state(2, CONTEXT, FLOAT32))

    @jax.jit
    def call(weights, state, x, positions, mask):
        return mixer(weights, x, state, Pass(pool, positions, CONTEXT, mask))

    def run(size, schedule):
        """Each item of `schedule` says how many real tokens of each sequence a call of `size` takes."""
        state, lengths, outputs = empty, np.zeros((2, 1), np.int32), np.zeros_like(x)
        rows, offsets = np.broadcast_arrays(np.arange(2)[:, None], np.arange(size, dtype=np.int32)[None])
        for counts in np.array(schedule, np.int32)[..., None]:
            positions, mask = lengths + offsets, offsets < counts
            inputs = np.where(mask[..., None], x[rows, positions % TOKENS], np.nan)
            y, state = call(weights, state, inputs, positions, mask)
            outputs[rows[mask], positions[mask]] = np.asarray(y)[mask]
            lengths = lengths + counts
        assert (lengths == TOKENS).all()
        return [outputs, *(np.asarray(leaf).view(np.float32) for leaf in jax.tree.leaves(state))]

    steps = run(1, [(1, 1)] * 20 + [(0, 1)] * 5 + [(1, 1)] * (TOKENS - 25) + [(1, 0)] * 5)
    chunks = run(136, [(136, 2), (0, 71), (1, 0), (13, 77)])
    for actual, expected in zip(chunks, steps, strict=True):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize(
    ("family", "layer"), [("qwen3_5_moe", 0), ("qwen3_5_moe", 3), ("gpt_oss", 0), ("deepseek_v3", 0)]
)
def test_scratch_is_bounded_at_full_size(family, layer, tokens, pool):
    """Budgets are planned from the config, so the bound must hold for what XLA then allocates."""
    mixer = build_decoder(Config({"model_type": family})).layers[layer].mixer
    dtype, context = jnp.dtype("bfloat16"), 8192
    weights = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype(dtype)), mixer.weights())
    x = jax.ShapeDtypeStruct((1, tokens, mixer.hidden), dtype)
    positions, mask = np.zeros((1, tokens), np.int32), np.ones((1, tokens), bool)

    def call(weights, state, x, positions, mask):
        return mixer(weights, x, state, Pass(pool, positions, context, mask))

    lowered = jax.jit(call, donate_argnums=1).lower(weights, mixer.state(1, context, dtype), x, positions, mask)
    library_workspace = 64 * 2**20 if pool.device.platform == "gpu" else 0
    used = lowered.compile().memory_analysis().temp_size_in_bytes
    assert used <= mixer.scratch_bytes(1, tokens, context) + library_workspace


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "batch"), [("qwen3_5_moe", 1), ("qwen3_5_moe", 8), ("granitemoe", 1)])
def test_layers_share_their_scratch(family, batch):
    """XLA is free to start a layer's work early or to finish it late, and then scratch grows with the depth."""
    config = {"model_type": family, "num_hidden_layers": 24, "num_experts": 8, "vocab_size": 1024}
    config |= {"hidden_size": 2048, "intermediate_size": 512}
    setup = Setup.of(random_checkpoint(config, None), None, None, 4096, None, batch, {"resident": 0})
    model, chunk = setup.load(lambda *_: None), Program(batch, 4096, 2048 // batch, 2048 // batch)
    with model.pool:
        steps = Steps(model)
        steps.compile([chunk], lambda *_: None)
    used = steps[chunk].func.memory_analysis().temp_size_in_bytes
    assert used <= model.decoder.scratch_bytes(batch, chunk.tokens, chunk.context, model.dtype)


@pytest.mark.parametrize("size", [2, 11, 64])
def test_the_triangular_inverse_survives_repeated_keys(size, device):
    """One key at full strength gives a triangle of ones, whose powers grow too large for a series to be summed."""
    matrices = np.stack([np.ones((size, size)), np.random.default_rng(0).uniform(-0.3, 0.3, (size, size))])
    inverse = jax.jit(functools.partial(_unit_lower_inverse, precision="highest"))(matrices.astype(np.float32))
    np.testing.assert_allclose(inverse, np.linalg.inv(np.tril(matrices, -1) + np.eye(size)), atol=1e-5)
