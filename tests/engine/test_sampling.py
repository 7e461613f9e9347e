"""How tokens are chosen, and where an answer's text ends."""

import itertools
import math

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import VOCABULARY, reference_logits, small_model, write_byte_tokenizer

from jax_moe_offload import load
from jax_moe_offload.checkpoint import Tokenizer
from jax_moe_offload.engine import sampler
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.engine.text import AnswerText, Detokenizer

PROMPT = [5, 17, 200, 31]
by_search, by_shortlist = jax.jit(jax.vmap(sampler.sample)), jax.jit(sampler.sample_rows)


@jax.jit
def draw(logits, own, counts, positions):
    """As the engine does, with the same row at each position."""
    rows = jax.tree.map(
        lambda array: jax.numpy.broadcast_to(array, (len(positions), *array.shape)), (logits, own, counts)
    )
    return sampler.sample_rows(*rows, positions)


@pytest.fixture(scope="module")
def reference():
    return small_model()


@pytest.fixture(scope="module")
def llm(reference, tmp_path_factory):
    reference.save_pretrained(folder := tmp_path_factory.mktemp("checkpoint"))
    write_byte_tokenizer(folder)
    with load(folder, resident=0.5, max_context=64) as llm:
        yield llm


def draws(logits, count, **options):
    own = sampler.RowSampling.of(Request(np.zeros(1, np.int32), 1, Sampling(**options, seed=0)), len(logits))
    return np.asarray(draw(np.float32(logits), own, np.zeros(len(logits), np.int32), np.arange(count)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(temperature=1.0), [0.1, 0.4, 0.2, 0.3]),
        (dict(temperature=0.5), [1, 16, 4, 9]),
        (dict(temperature=1e-50), [0, 1, 0, 0]),
        (dict(temperature=1.0, top_k=2), [0, 4, 0, 3]),
        (dict(temperature=1.0, top_k=0), [1, 4, 2, 3]),
        (dict(temperature=1.0, top_k=-1), [1, 4, 2, 3]),
        (dict(temperature=1.0, top_k=9, top_p=0.75), [0, 4, 2, 3]),
        (dict(temperature=1.0, top_k=2, top_p=0.55), [0, 1, 0, 0]),
        (dict(temperature=1.0, top_p=0.0), [0, 1, 0, 0]),
        (dict(temperature=1.0, min_p=0.45), [0, 4, 2, 3]),
        (dict(temperature=1.0, min_p=1.0), [0, 1, 0, 0]),
        (dict(temperature=1.0, logit_bias={0: math.log(5), 1: -math.inf}), [5, 0, 2, 3]),
        (dict(temperature=1e30, logit_bias={1: -math.inf}), [1, 0, 1, 1]),
    ],
)
def test_sampling_follows_the_distribution(options, expected, device):
    shares = np.bincount(draws(np.log([0.1, 0.4, 0.2, 0.3]), 20_000, **options), minlength=4) / 20_000
    np.testing.assert_allclose(shares, np.divide(expected, sum(expected)), rtol=0.1)


def test_the_cut_offs_keep_the_tokens_that_transformers_keeps(device):
    logits = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    warpers = (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(60),
        transformers.TopPLogitsWarper(0.7),
    )
    kept = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits[None]))[0].isfinite().numpy()
    assert set(draws(logits, 2000, temperature=0.8, top_k=60, top_p=0.7)) == set(np.flatnonzero(kept))


SHAPES_OF_LOGITS = {
    "flat": lambda noise: noise,
    "peaked": lambda noise: np.exp(noise),
    "steep": lambda noise: 30 * noise,
    "tied": np.round,
    "all tied": np.zeros_like,
    "masked": lambda noise: np.where(noise > 2.5, noise, np.finfo(np.float32).min),
    "not finite": lambda noise: np.where(noise > 3, np.nan, noise),
}


@pytest.mark.batch_invariance
@pytest.mark.parametrize("shape", SHAPES_OF_LOGITS)
def test_the_shortlist_gives_the_tokens_of_the_whole_vocabulary_in_any_batch(shape):
    rng, vocabulary = np.random.default_rng(0), 3001
    options = {
        "temperature": (0.0, 0.8, 1e30),
        "top_k": (None, 1, 40, 255, 256, 257, 1000),
        "top_p": (None, 0.3, 0.99),
        "min_p": (None, 0.05),
        "repetition_penalty": (1.0, 1.3),
    }
    samplings = [
        Sampling(**dict(zip(options, row, strict=True)), seed=1) for row in itertools.product(*options.values())
    ]
    own = [sampler.RowSampling.of(Request(np.arange(99), 1, sampling), vocabulary) for sampling in samplings]
    logits = np.float32(SHAPES_OF_LOGITS[shape](rng.normal(size=(len(own), vocabulary))))
    counts = np.int32(rng.random(logits.shape) < 0.05)
    rows = logits, jax.tree.map(lambda *values: np.stack(values), *own), counts, np.arange(len(own))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(by_search(*rows))
        np.testing.assert_array_equal(by_shortlist(*rows), expected)
        for row in range(0, len(own), 17):
            assert by_shortlist(*jax.tree.map(lambda array, row=row: array[row : row + 1], rows)) == expected[row]


def test_a_cpu_does_not_sort_the_vocabulary():
    """That would take longer than a small model's step, and a slice in the wrong place makes XLA do it."""
    own = sampler.RowSampling.of(Request(np.arange(9), 1, Sampling()), 5000)
    rows = jax.tree.map(lambda array: array[None], (own.bias, own, np.zeros(5000, np.int32), np.int32(0)))
    with jax.default_device(jax.devices("cpu")[0]):
        assert " sort(" not in by_shortlist.lower(*rows).compile().as_text()


def test_a_mesh_of_cpus_draws_the_same_tokens():
    own = sampler.RowSampling.of(Request(np.arange(9), 1, Sampling(0.8, 40, 0.9, seed=0)), 600)
    arguments = np.float32(np.random.default_rng(0).normal(size=600)), own, np.zeros(600, np.int32), np.arange(4)
    mesh = jax.make_mesh((2,), ("expert",), devices=jax.devices("cpu")[:2])
    on_each = jax.shard_map(draw, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    found = jax.jit(on_each)(*jax.device_put(arguments, jax.NamedSharding(mesh, jax.P())))
    np.testing.assert_array_equal(found, draw(*arguments))


@pytest.mark.parametrize("vocabulary", [7, 5000])
def test_a_report_has_the_likeliest_tokens(vocabulary, device):
    logits = 3 * np.random.default_rng(0).normal(size=vocabulary).astype(np.float32)
    exact = torch.tensor(logits).double().log_softmax(0).numpy()
    found = sampler.read_report(np.asarray(jax.jit(sampler.report)(logits, np.int32(4))), 20)
    assert (found.token_id, list(found.top)) == (4, np.argsort(-logits)[:20].tolist())
    np.testing.assert_allclose([found.logprob, *found.top.values()], exact[[4, *found.top]], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [dict(presence_penalty=0.7), dict(frequency_penalty=-0.4), dict(repetition_penalty=1.6), dict(logit_bias={9: 2.5})],
)
def test_penalties_and_bias_follow_their_formulas(llm, reference, options):
    answer, own = llm.generate(PROMPT, 40, logprobs=2, **options), Sampling(**options)
    assert answer.token_ids != llm.generate(PROMPT, 40).token_ids
    for step, logits in enumerate(reference_logits(reference, PROMPT + answer.token_ids)[len(PROMPT) - 1 : -1]):
        exact, found = torch.tensor(logits).log_softmax(0), answer.logprobs[step]
        assert (found.token_id, list(found.top)) == (answer.token_ids[step], exact.topk(2).indices.tolist())
        assert found.logprob == pytest.approx(exact[found.token_id].item(), abs=1e-3)
        seen, counts = PROMPT + answer.token_ids[:step], np.bincount(answer.token_ids[:step], minlength=VOCABULARY)
        logits[9] += (own.logit_bias or {9: 0})[9]
        penalize = transformers.RepetitionPenaltyLogitsProcessor(own.repetition_penalty)
        logits = penalize(torch.tensor([seen]), torch.tensor(logits[None]))[0].numpy()
        assert found.token_id == np.argmax(
            logits - own.frequency_penalty * counts - own.presence_penalty * (counts > 0)
        )


def test_a_seed_repeats_and_each_step_and_each_place_in_a_list_draws_afresh(llm):
    first, again, other, *unseeded = (llm.generate("a", 20, 1e6, seed=seed).token_ids for seed in (1, 1, 2, None, None))
    assert first == again != other
    assert unseeded[0] != unseeded[1]
    assert len(set(first)) > 10
    one, two = llm.generate(["a", "a"], 20, 1e6, seed=1)
    assert first == one.token_ids != two.token_ids


def test_a_stop_string_ends_the_answer_and_is_never_shown(llm):
    letters = dict(temperature=1.0, seed=0, logit_bias=dict.fromkeys(llm.tokenizer.encode("abcdefgh"), 50))
    whole = llm.generate("a", 40, **letters).text
    stream = llm.stream("a", 40, stop=["no such text", stop := whole[12:15]], **letters)
    assert "".join(stream) == whole[: whole.index(stop)] == stream.result().text
    assert (stream.result().finish_reason, stream.result().stop_string) == ("stop", stop)
    assert len(stream.result().token_ids) == whole.index(stop) + 3
    assert llm.generate("a", 40, stop=whole[-2:] + "!", **letters).text == whole


class Pieces:
    """A detokenizer whose tokens are their own text."""

    def add(self, token):
        return token

    def held_text(self):
        return ""


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_where_a_text_stops_does_not_depend_on_its_pieces(pieces, stops):
    text, whole, shown = AnswerText(Pieces(), stops), "".join(pieces), ""
    for piece in pieces:
        shown += "" if text.stop_string else text.add(piece)
    ends = [(end, end - len(stop)) for stop in stops for end in range(len(whole) + 1) if whole[:end].endswith(stop)]
    assert shown + text.finish() == (whole[: min(ends)[1]] if ends else whole)


def test_no_character_is_split(llm):
    text = "né 世界 🌍!"
    detokenizer = Detokenizer(llm.tokenizer, llm.tokenizer.encode("前面"))
    assert [piece for piece in map(detokenizer.add, llm.tokenizer.encode(text)) if piece] == list(text)


def test_the_space_after_the_prompt_is_kept(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    assert list(map(Detokenizer(Tokenizer(tmp_path / "tokenizer.json"), [0]).add, [1, 0])) == [" two", " one"]
