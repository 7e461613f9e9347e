"""The generation loop, on a small random checkpoint."""

import re
import shutil
import types

import jax
import numpy as np
import pytest
import torch
from support.checkpoints import (
    VOCABULARY,
    reference_logits,
    reference_tokens,
    relative_error,
    small_model,
    update_json,
    write_byte_tokenizer,
)

from jax_moe_offload.bench.compiling import compilations
from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.errors import PoolError
from jax_moe_offload.generation import load
from jax_moe_offload.loading.limits import Limit, device_limit
from jax_moe_offload.loading.plan import make_plan
from jax_moe_offload.models import build_decoder
from jax_moe_offload.placement import TraceRecorder

LAYERS, EXPERTS, TOP_K = 3, 7, 3
MAX_CONTEXT = 2100  # Several chunks, the last padded past the cache's end.


def prompt(length):
    return np.random.default_rng(length).integers(VOCABULARY, size=length)


@pytest.fixture(scope="module")
def reference():
    return small_model()


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    reference.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder, resident=0.5, max_context=MAX_CONTEXT) as llm:
        llm.reuse_prefixes = False
        yield llm


@pytest.mark.parametrize("length", [1, 16, 17, 250, 2070])
def test_padding_and_chunks_change_nothing(llm, reference, length):
    assert relative_error(llm.logits(prompt(length)), reference_logits(reference, prompt(length))) < 1e-4
    assert llm.generate(prompt(length), 12).token_ids == reference_tokens(reference, prompt(length), 12)


def test_a_batch_of_unequal_prompts_equals_each_alone(llm):
    prompts = [prompt(5), prompt(2070).tolist(), "Some text"]
    together, alone = llm.generate(prompts, 8), [llm.generate(one, 8) for one in prompts]
    assert [(a.token_ids, a.text, a.prompt_tokens) for a in together] == [
        (a.token_ids, a.text, a.prompt_tokens) for a in alone
    ]


def test_a_stopped_sequence_of_a_batch_reaches_no_expert_and_the_others_go_on(llm, monkeypatch):
    prompts = [prompt(9), prompt(5)]
    first, second = (llm.generate(one, 12).token_ids for one in prompts)
    last = next(i for i in range(1, 8) if first[i] not in first[:i] + second)
    monkeypatch.setattr(llm, "stop_ids", frozenset([first[last]]))
    before = llm.pool.stats()
    stopped, running = llm.generate(prompts, 12)
    used = llm.pool.stats() - before
    assert (stopped.token_ids, stopped.finish_reason) == (first[: last + 1], "stop")
    assert (running.token_ids, running.finish_reason) == (second, "max_new_tokens")
    assert used.hits + used.misses == (9 + last + 5 + 11) * LAYERS * TOP_K


def test_a_sequence_draws_afresh_after_a_longer_one_has_stopped(llm, monkeypatch):
    prompts = [prompt(30), prompt(5)]
    monkeypatch.setattr(llm, "stop_ids", frozenset(llm.generate(prompts, 1, 1e6, seed=1)[0].token_ids))
    stopped, running = llm.generate(prompts, 20, 1e6, seed=1)
    assert len(stopped.token_ids) == 1
    assert len(set(running.token_ids)) > 10


def test_prompts_that_do_not_fit_the_cache_together_wait_their_turn(folder, reference):
    with load(folder, resident=1, max_context=128) as llm:
        answers = llm.generate([prompt(70)] * 130, 2)
    assert {tuple(answer.token_ids) for answer in answers} == {tuple(reference_tokens(reference, prompt(70), 2))}
    assert [answer.cached_tokens for answer in answers] == [0] + [64] * 129


@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.05), ("int4", 0.5)])
def test_quantize_packs_the_experts_as_planned(folder, llm, quantize, tolerance):
    with load(folder, quantize=quantize, resident=0.5, max_context=16) as packed:
        assert packed.pool.shape.packing == packed.plan.expert_format == quantize
        assert packed.plan.pool == packed.pool.plan
        assert 0 < relative_error(packed.logits(prompt(1)), llm.logits(prompt(1))) < tolerance


def test_only_real_tokens_reach_the_pool(llm):
    before = llm.pool.stats()
    llm.generate(prompt(17), 5)
    used = llm.pool.stats() - before
    assert used.hits + used.misses == (17 + 4) * LAYERS * TOP_K


def test_nothing_compiles_while_decoding_or_for_a_new_length(folder):
    with load(folder, resident=0.5, max_context=512) as llm:
        with compilations() as seen:
            stream = llm.stream(prompt(240), 40)
        assert seen
        next(stream)
        with compilations() as seen:
            stream.result()
        assert not seen
        llm.generate(prompt(3), 2)
        with compilations() as seen:
            llm.generate(prompt(200), 90)
        assert not seen
        assert llm.pool.stats().swaps > 0


def test_an_answer_ends_at_a_stop_and_shows_nothing_after(llm, folder, tmp_path):
    whole = llm.generate("Hello", 12).token_ids
    last = next(i for i in range(3, 9) if whole[i] not in whole[:i])
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    update_json(tmp_path / "generation_config.json", eos_token_id=[whole[last]])
    with load(tmp_path, resident=0.5) as stopping:
        for _ in range(2):  # The steps dispatched past the stop must not reach the next answer.
            answer = stopping.generate("Hello", 12)
            assert (answer.token_ids, answer.finish_reason) == (whole[: last + 1], "stop")
            assert answer.text == llm.tokenizer.decode(whole[:last])


def test_an_answer_ends_when_the_context_is_full(folder, reference):
    with load(folder, resident=0.5, max_context=20) as llm:
        answer = llm.generate(prompt(17), 64)
    assert (answer.token_ids, answer.finish_reason) == (reference_tokens(reference, prompt(17), 4), "max_context")


def test_a_stream_is_the_answer_in_pieces(llm):
    answer = llm.generate("Hello", 40)
    assert "".join(llm.stream("Hello", 40)) == answer.text == llm.tokenizer.decode(answer.token_ids)
    assert answer.finish_reason == "max_new_tokens"
    assert answer.tokens_per_second == 39 / answer.decode_seconds


def test_a_recorded_trace_has_whole_prompts(folder):
    recorder = TraceRecorder(LAYERS, EXPERTS)
    with load(folder, max_context=128) as llm:
        llm.pool.observers.append(recorder)
        for _ in range(2):
            recorder.begin_request(70)
            llm.generate(prompt(70), 3)
    assert recorder.trace().decode.tolist() == ([False] * 70 + [True] * 2) * 2


def test_choices_replace_the_routing(folder):
    choices = np.random.default_rng(0).random((12, LAYERS, EXPERTS)).argsort()[..., :TOP_K]
    recorder = TraceRecorder(LAYERS, EXPERTS)
    recorder.begin_request(5)
    with load(folder, resident=0.5) as llm:
        llm.pool.observers.append(recorder)
        llm.generate(prompt(5), 8, choices=choices)
    np.testing.assert_array_equal(recorder.trace().experts, choices)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_an_overflow_raises_instead_of_giving_a_token(tmp_path, temperature):
    model = small_model()
    model.model.norm.weight.data.fill_(60_000)
    model.to(torch.float16).save_pretrained(tmp_path)
    with load(tmp_path, resident=0.5) as llm, pytest.raises(FloatingPointError, match="dtype='bfloat16'"):
        llm.generate([1, 2], 4, temperature)


def test_a_pool_that_fails_mid_answer_raises(folder):
    with load(folder, resident=0.5) as llm:
        stream = llm.stream("Hello", 40)
        next(stream)
        llm.pool.close()
        with pytest.raises(PoolError):
            stream.result()
    with pytest.raises(PoolError, match="closed"):
        llm.generate("Hello")


def test_a_failed_pool_does_not_hide_the_exception_that_leaves_the_block(folder):
    with pytest.raises(KeyError, match="the caller's"), load(folder) as llm:
        llm.pool.binding().owner.pool.fail("a fault")
        raise KeyError("the caller's")


def test_without_a_tokenizer_only_ids_are_taken(reference, tmp_path):
    reference.save_pretrained(tmp_path)
    with load(tmp_path, resident=0.5) as llm:
        assert llm.generate([1], 1).text == ""
        with pytest.raises(ValueError, match="give token ids"):
            llm.generate("Hello")
        with pytest.raises(ValueError, match="leave stop out"):
            llm.generate([1], stop="a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(prompt=""), "empty"),
        (dict(prompt="\udcff"), "valid UTF-8"),
        (dict(prompt=[1, VOCABULARY]), "token id 256 .* 0 to 255"),
        (dict(prompt=[-1]), "token id -1"),
        (dict(prompt=[[1, 2]]), r"shape \[1, 2\]"),
        (dict(prompt=[1.5]), "float64"),
        (dict(prompt=[1] * 2101, max_new_tokens=9), "2101 tokens.*max_context=2110"),
        (dict(max_new_tokens=0), "max_new_tokens=0"),
        (dict(temperature=-1), "temperature=-1"),
        (dict(top_k=-2), "top_k=-2"),
        (dict(top_p=1.5), "top_p=1.5"),
        (dict(seed=-1), "seed=-1"),
        (dict(min_p=2), "min_p=2"),
        (dict(logprobs=21), "logprobs=21.*0 to 20"),
        (dict(presence_penalty=float("nan")), "presence_penalty=nan"),
        (dict(repetition_penalty=0), "repetition_penalty=0"),
        (dict(logit_bias={VOCABULARY: 1}), "token id=256.*0 to 255"),
        (dict(logit_bias={1: "high"}), r"logit_bias\[1\]='high'"),
        (dict(logit_bias=dict.fromkeys(range(VOCABULARY), -np.inf)), "forbids every token"),
        (dict(logit_bias=[1]), "give a dict"),
        (dict(stop=["", "a"]), "none of them empty"),
        (dict(stop=["a"] * 65), "up to 64 texts"),
        (dict(max_new_tokens=4, choices=np.zeros((3, LAYERS, TOP_K), int)), r"\[3, 3, 3\].*\[4, 3, 3\]"),
    ],
)
def test_a_bad_request_is_refused_at_once(llm, arguments, message):
    with pytest.raises(ValueError, match=message):
        llm.stream(**{"prompt": [1], **arguments})


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int8"},
        {"dtype": "bf17"},
        {"max_context": 0},
        {"max_batch": 0},
        {"max_context": "32kb"},
        {"kv_dtype": "fp8"},
        {"prefix_memory": "lots"},
        {"quantize": "int3"},
        {"gpu_memory": "lots"},
    ],
)
def test_a_bad_option_is_named(folder, option):
    with pytest.raises(ValueError, match="".join(f"{name}={value!r}" for name, value in option.items())):
        load(folder, **option)


def test_a_refused_budget_names_one_that_works(folder):
    with pytest.raises(ValueError, match=r"gpu_memory=1KiB is too little") as refusal:
        load(folder, gpu_memory="1KiB", max_context=16, resident=1)
    with load(
        folder, gpu_memory=re.findall(r"raise gpu_memory to (\S+)", str(refusal.value))[0], max_context=16
    ) as llm:
        assert llm.pool.plan.resident == 1


def test_the_pool_gets_what_the_budget_leaves(folder):
    with load(folder, resident=0, max_context=16) as llm:
        least, piece, uploads = llm.plan.least_device_bytes, llm.plan.pool.arena.piece_bytes, llm.plan.pool.upload_bytes
    with load(folder, gpu_memory=least + 4 * piece + 1, max_context=16) as llm:
        assert llm.plan.pool == llm.pool.plan and llm.plan.pool.slots
        assert least + 3 * piece < sum(llm.memory()) <= least + 4 * piece
        least -= uploads - llm.plan.pool.upload_bytes  # A small budget has fewer buffers for uploads.
    with load(folder, gpu_memory=least, max_context=16) as llm:
        plan = llm.generate([1], 2).plan
        assert plan.pool.slots and not any(own.slots for own in plan.pool.arena.fewest)


def test_a_model_larger_than_ram_is_refused_from_its_config():
    config = Config({"model_type": "granitemoe", "num_local_experts": 4096, "dtype": "bfloat16"})
    with pytest.raises(ValueError, match=r'needs [\d.]+TiB of RAM.*host="disk"'):
        load(Checkpoint(config, tensors=None), device=jax.devices("cpu")[0])


def test_snapshots_are_given_up_before_a_model_is_refused(tmp_path, monkeypatch):
    small_model("qwen3_5_moe").save_pretrained(tmp_path)
    with load(tmp_path, max_context=80) as llm:
        ram = Limit(llm.plan.with_prefix_memory(0).ram_bytes - 1, "too little is free", "free some")
        monkeypatch.setattr("jax_moe_offload.loading.setup.ram_limit", lambda wanted: ram)
    with pytest.warns(RuntimeWarning, match="no prefix will be reused"):
        tight = load(tmp_path, max_context=80, host="all")
    with tight:
        first, second = tight.generate([prompt(70)] * 2, 2)
    assert (second.token_ids, second.cached_tokens, tight.plan.snapshot_bytes) == (first.token_ids, 0, 0)


def test_a_short_allocator_names_the_variable(folder):
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 2**21, "bytes_in_use": 2**20})
    with pytest.raises(ValueError, match=r"gpu_memory=2GiB is more than the 1MiB.*XLA_PYTHON_CLIENT_MEM_FRACTION"):
        device_limit(card, "2GiB")
    decoder = build_decoder(Checkpoint.open(folder).config)
    with pytest.raises(ValueError, match=r"the 1MiB that JAX has free.*XLA_PYTHON_CLIENT_MEM_FRACTION"):
        make_plan(decoder, np.dtype(np.float32), 16, gpu=True, limit=device_limit(card, None), pool_options={})


@pytest.mark.parametrize("host", ["all", "disk"])
def test_without_a_gpu_no_slots_duplicate_the_ram(folder, host):
    with load(folder, host=host, device=jax.devices("cpu")[0]) as llm:
        assert llm.pool.plan.resident == 0 and llm.pool.cached().all()
