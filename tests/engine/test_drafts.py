"""Drafts change no token and no log-probability, whether they are right, wrong or mixed."""

import dataclasses

import jax
import numpy as np
import pytest
from support.checkpoints import SMALL_CONFIGS
from support.histories import WIDE

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.bench.planted import PlantedDrafter
from jax_moe_offload.bench.weights import random_checkpoint
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.loading.setup import Setup

PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3}


def answers(driver, requests, drafter=None):
    with driver.start(requests, in_step=False, drafter=drafter) as run:
        run.finish()
    return [[token.logprobs for token in tokens] for tokens in run.tokens], run.sequences


def assert_drafts_change_nothing(driver, seed, lengths, tokens):
    """Each prompt ends shortly before a page, a ring's turn or a table's end, which a step must then cross."""
    rng, vocabulary = np.random.default_rng(seed), driver.programs.decoder.vocabulary
    samplings = Sampling(1.0, seed=seed, logprobs=2, **PENALTIES), Sampling(0.7, top_k=20, seed=1, logprobs=0)
    prompts = (rng.integers(vocabulary, size=length, dtype=np.int32) for length in lengths)
    requests = [Request(prompt, tokens, own, reuse=False) for prompt, own in zip(prompts, samplings, strict=True)]
    whole = [answers(driver, [request])[0][0] for request in requests]
    ids = [[own.token_id for own in answer] for answer in whole]
    stop = max(ids[1].index(token) for token in ids[1][: tokens - 5])
    requests[1] = dataclasses.replace(requests[1], stop_ids=frozenset({ids[1][stop]}))
    for acceptance in (1, 0, 0.7):
        drafter = PlantedDrafter(driver.programs, acceptance, weighs=False)
        drafter.expect(dict(zip(requests, ids, strict=True)))
        found, sequences = answers(driver, requests, drafter)
        assert found == [whole[0], whole[1][: stop + 1]]
        drafted, accepted = (
            sum(getattr(own, f"{name}_tokens") for own in sequences) for name in ("drafted", "accepted")
        )
        assert drafted > tokens // 2 and (accepted > tokens // 2 if acceptance else accepted == 0)


@pytest.mark.batch_invariance
@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe_lite", "qwen4_exp", "nemotron_h"])
def test_on_the_cpu(family):
    """Windows; latents; the indexer, the delta net and n-grams; Mamba."""
    checkpoint = random_checkpoint({"model_type": family, **SMALL_CONFIGS[family]}, None)
    options = {"resident": 0.5, "device": jax.devices("cpu")[0]}
    setup = Setup.of(checkpoint, None, "float32", 320, None, 2, options)
    model = setup.load(lambda *_: None)
    with model.pool:
        driver = Driver(model, dataclasses.replace(setup.plan.layout, rows=2))
        assert_drafts_change_nothing(driver, len(family), (245, 50), 30)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", WIDE)
def test_on_a_gpu(family, packed):
    checkpoint = random_checkpoint({"model_type": family, "vocab_size": 8192, **WIDE[family]}, "int4")
    packings = {"quantize_dense": "int8", "kv_dtype": "int8"} if packed else {}
    setup = Setup.of(checkpoint, None, None, 4096, "int4", 2, {"resident": 0.5}, **packings)
    model = setup.load(lambda *_: None)
    with model.pool:
        assert_drafts_change_nothing(Driver(model, setup.plan.layout), len(family), (2530, 100), 100)
