"""Drafts that are right, wrong and mixed, none of which may change a token or a log-probability."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_offload.bench.planted import PlantedDrafter
from jax_moe_offload.engine.drafter import Drafter
from jax_moe_offload.layers.experts import apply_experts
from jax_moe_offload.models.blocks.interface import LayerCache, Pass
from jax_moe_offload.native.runtime import Runtime
from jax_moe_offload.ops.route import OWN_CHOICE

PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3}


def draft_layer_outputs(setup, ids, hidden):
    """Its logits and hidden states over a whole sequence, from those before each token. Also returns the model."""
    model = setup.load(lambda *_: None)
    decoder, layer, runtime = model.decoder, model.decoder.draft, Runtime.differentiable()

    @jax.jit
    def outputs(weights, own, ids, hidden):
        where = jnp.arange(ids.size)[None], jnp.ones(ids.shape, bool), None, None
        choices = jnp.full((*ids.shape, model.pool.layers, 1), OWN_CHOICE)
        current = Pass(runtime, functools.partial(apply_experts, model.pool), False, *where, choices)
        x = layer.stream(own, decoder.embed(weights, ids, runtime), hidden, runtime)
        x, _ = layer.layer.attend(own["layer"], x, LayerCache(), current)
        x = layer.layer.feed_forward(own["layer"], x, current)
        normed = layer.norm(own["norm"], x, runtime)
        return decoder.head(weights, normed, runtime)[0], layer.hidden_state(x, normed)[0]

    with model.pool:
        return jax.device_get(outputs(model.weights, model.draft_weights, ids[None], hidden[None])), model


@contextlib.contextmanager
def drafting_by(llm, drafter):
    """`llm` must be idle."""
    llm.generate([0], 1)  # The first request makes the loop.
    loop = llm._engine._worker.loop
    before, loop._drafter = loop._drafter, drafter
    try:
        yield
    finally:
        loop._drafter = before


def side_by_side(llm, requests, answers=None, acceptance=None, most=3):
    """Without drafts, or with those that are planted from these answers."""
    streams, programs = [llm.stream(**request) for request in requests], llm._engine._programs()
    drafter = Drafter(programs, most=0)
    if answers is not None:
        drafter = PlantedDrafter(programs, acceptance, most, weighs=False)
        drafter.expect({own._sequence.request: answer.token_ids for own, answer in zip(streams, answers, strict=True)})
    with drafting_by(llm, drafter):
        for stream in streams:
            stream.start()
        return [stream.result() for stream in streams]


def assert_drafts_change_nothing(llm, seed, lengths, tokens, most=3):
    """Give prompts that end shortly before a page and a table do. One of the two answers ends at a stop id."""
    rng, llm.stop_ids = np.random.default_rng(seed), frozenset()
    requests = [
        dict(prompt=rng.integers(256, size=length), max_new_tokens=tokens, seed=seed, logprobs=2, **settings)
        for length, settings in zip(lengths, (dict(temperature=0.3, **PENALTIES), dict(temperature=2.0)), strict=True)
    ]
    whole, other = answers = side_by_side(llm, requests)
    stop = max(other.token_ids.index(token) for token in set(other.token_ids[:-5]) - set(whole.token_ids))
    llm.stop_ids = frozenset({other.token_ids[stop]})
    for acceptance in (1, 0, 0.7):
        found = side_by_side(llm, requests, answers, acceptance, most)
        assert [answer.logprobs for answer in found] == [whole.logprobs, other.logprobs[: stop + 1]]
        drafted, accepted = sum(own.drafted_tokens for own in found), sum(own.accepted_tokens for own in found)
        assert drafted > tokens // 2 and (accepted > tokens // 2 if acceptance else accepted == 0)
