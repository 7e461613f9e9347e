"""What keeps a decode step cheap to dispatch: buffers that stay put, and few arguments."""

import gc
import weakref
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import SMALL_CONFIGS
from jax_moe_offload.generation.runner import Request, Runner
from jax_moe_offload.generation.sampling import Sampling
from jax_moe_offload.generation.snapshots import STEPS_AHEAD, Snapshots
from jax_moe_offload.layers.addressed import Addressed
from reference import assert_same_bits, pool_of, random_layer

from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.generation.loading import Setup
from jax_moe_offload.models import Model

PROMPT = np.arange(5, dtype=np.int32)
KERNEL_SIZES = dict(hidden_size=192, linear_num_key_heads=1, linear_num_value_heads=2)
KERNEL_SIZES |= dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4)


def quiet(*_):
    pass


def distinct_tensor(name, shape):
    """So that one weight's address cannot stand for another's."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return (noise * (shape[-1] ** -0.5 if len(shape) > 1 else 1)).astype(jnp.bfloat16)


def load_model(family, device):
    checkpoint = random_checkpoint({"model_type": family, **SMALL_CONFIGS[family], **KERNEL_SIZES}, None)
    checkpoint.tensors.read = distinct_tensor
    return Setup.of(checkpoint, None, None, 64, None, 1, {"resident": 0.5, "device": device}).load(quiet)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_no_buffer_of_a_step_moves(device, temperature):
    model = load_model("qwen3_5_moe", device)
    with model.pool:
        runner, places = Runner(model, 64, quiet), set()
        for _ in runner.generate(Request([PROMPT], 12, Sampling(temperature))):
            leaves = jax.block_until_ready(jax.tree.leaves(runner._sequences))
            places.add(tuple(leaf.unsafe_buffer_pointer() for leaf in leaves))
    assert len(places) == 1


def test_snapshots_keep_their_order_in_a_few_buffers(device):
    increment, count = jax.jit(lambda count: count + 1, donate_argnums=0), jax.device_put(np.zeros(2, np.int32), device)
    snapshots, seen, places = Snapshots(count), [], set()
    for _ in range(20):
        snapshots.take(count := increment(count))
        if len(snapshots) > STEPS_AHEAD:
            seen.append(np.array(oldest := snapshots.oldest())[0])
            places.add(oldest.unsafe_buffer_pointer())
    assert seen == list(range(1, 21 - STEPS_AHEAD))
    assert len(places) == STEPS_AHEAD + 1


def test_an_addressed_weight_lives_until_its_pool_is_closed(device):
    with pool_of([random_layer(np.random.default_rng(0))]) as pool:
        array = jnp.ones(8)
        Addressed.of(pool, array)
        alive = weakref.ref(array)
        del array
        gc.collect()
        assert alive() is not None
    gc.collect()
    assert alive() is None


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("family", SMALL_CONFIGS)
def test_addressed_weights_change_no_bit(family, device, monkeypatch):
    def decode():
        runner = Runner(model, 64, quiet)
        return np.array(list(runner.generate(Request([PROMPT], 6)))), np.array(runner._sequences.logits)

    model = load_model(family, device)
    with model.pool:
        arguments, addressed = jax.tree.leaves(model.addressed_weights()), decode()
        monkeypatch.setattr(Model, "addressed_weights", lambda self: self.weights)
        given = decode()
    assert len(arguments) <= len(jax.tree.leaves(model.weights)) - 4 * len(model.decoder.layers)
    np.testing.assert_array_equal(addressed[0], given[0])
    assert_same_bits(addressed[1], given[1])
