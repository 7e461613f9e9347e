"""Granite 3.1 1B-A400M against transformers: the real weights, and random ones of the same shape for a GPU."""

import concurrent.futures
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import GRANITE, random_model, reference_logits, reference_tokens, relative_error
from support.drafting import side_by_side
from support.histories import assert_history_changes_nothing
from support.prefixes import settle, whole_pages

from jax_moe_offload.generation import load

TALE = (  # With the start of its answer, it fills a page.
    "Am Rand eines großen Waldes stand ein altes Schloss mit sieben Türmen, und im höchsten Turm brannte jede Nacht"
    " ein Licht. Es war einmal ein König, der"
)
PROMPTS = ("The capital of France is", "def fibonacci(n):\n", TALE)
FULL_SHAPE = dict(
    vocab_size=49155,
    hidden_size=1024,
    intermediate_size=512,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_local_experts=32,
    num_experts_per_tok=8,
    tie_word_embeddings=True,
    # The real multipliers would make random weights repeat the last token, whatever the layers computed.
    attention_multiplier=0.4,
    embedding_multiplier=1.5,
    residual_multiplier=0.22,
    logits_scaling=6.0,
)

# ru_maxrss would start from the peak of the parent, which has held the reference model.
MEASURE = """
import json, re, sys
from jax_moe_offload import load
with load(sys.argv[1], resident=0.25, host=sys.argv[2], max_context=64) as llm:
    tokens = llm.generate("The capital of France is", 16).token_ids
print(json.dumps([tokens, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return [reference_tokens(model, tokenizer.encode(prompt), 32) for prompt in PROMPTS]


@pytest.mark.checkpoint
class TestInFloat32:
    """These share one load, which is freed before the next test."""

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, expected):  # After the reference, which has freed its weights by then.
        with load(GRANITE, dtype="float32", resident=1, max_context=128, max_batch=8, threads=1) as llm:
            llm.stop_ids = frozenset()
            yield llm

    def test_greedy_tokens_equal_those_of_transformers_at_any_share(self, llm, expected):
        llm.reuse_prefixes = False
        for resident in (1, 0.5, 0):
            llm.pool.shrink(resident)
            before = llm.pool.stats()
            answers = [llm.generate(prompt, 32) for prompt in PROMPTS]
            stats = llm.pool.stats() - before
            assert [answer.token_ids for answer in answers] == expected, resident
            assert "Paris" in answers[0].text
            assert (stats.hits > 0, stats.misses > 0, stats.swaps > 0) == (resident > 0, resident < 1, resident == 0.5)

    def test_eight_threads_get_the_tokens_of_transformers_with_and_without_a_prefix(self, llm, expected):
        # Each goes on from some way into a known answer.
        cases = [(index % 3, 12 + index) for index in range(8)]
        prompts = [llm.tokenizer.encode(PROMPTS[which]) + expected[which][:given] for which, given in cases]
        for llm.reuse_prefixes in (False, True):
            with concurrent.futures.ThreadPoolExecutor(8) as threads:
                answers = list(threads.map(lambda prompt: llm.generate(prompt, 12), prompts))
            assert [answer.token_ids for answer in answers] == [expected[which][given:][:12] for which, given in cases]
            assert any(answer.cached_tokens for answer in answers) == llm.reuse_prefixes


@pytest.mark.checkpoint
def test_a_chat_at_int4_remembers_and_reads_each_page_once():
    system = "You answer questions about countries, their cities, their mountains and their rivers. " * 4
    question = {"role": "user", "content": "What is the capital of Japan? One sentence."}
    template = transformers.AutoTokenizer.from_pretrained(GRANITE).apply_chat_template
    with load(GRANITE, quantize="int4", max_context=256, threads=1) as llm:
        chat = llm.chat(system)
        first = chat.send(question["content"], 48)
        settle(llm)
        second = chat.send("Und welcher Berg ist dort der höchste? Ein Satz.", 48)
        del chat.messages[3:]
        again, other = chat.send("Und welcher Berg ist dort der höchste? Ein Satz.", 48), llm.chat(system).send("Hi", 1)
    assert first.prompt_tokens == len(template([chat.messages[0], question], add_generation_prompt=True)["input_ids"])
    assert ("Tokyo" in first.text, "Fuji" in second.text, first.finish_reason) == (True, True, "stop")
    assert second.cached_tokens == whole_pages(first.prompt_tokens + len(first.token_ids) - 1) > 0
    assert again.token_ids == second.token_ids and again.cached_tokens == whole_pages(second.prompt_tokens - 1)
    assert other.cached_tokens == 64


@pytest.mark.checkpoint
@pytest.mark.batch_invariance
def test_drafts_from_the_prompt_change_no_bit_of_a_copy():
    prompt = f"{TALE}\n\n{TALE[:40]}"
    with load(GRANITE, resident=1, max_context=128, max_batch=4, threads=1, drafts=3) as llm:
        drafted = llm.generate(prompt, 20, logprobs=2)
        (plain,) = side_by_side(llm, [dict(prompt=prompt, max_new_tokens=20, logprobs=2)])
    assert drafted.logprobs == plain.logprobs and drafted.accepted_tokens > 8 and not plain.drafted_tokens


@pytest.mark.checkpoint
@pytest.mark.batch_invariance
def test_no_history_changes_a_bit_of_an_answer():
    with load(GRANITE, resident=1, max_context=128, max_batch=4, threads=1) as llm:
        assert_history_changes_nothing(llm, seed=51, longest=72, count=4)  # The fork then shares a page.


@pytest.mark.checkpoint
def test_experts_on_disk_save_memory_and_change_no_token():
    def measure(host):
        command, environment = [sys.executable, "-c", MEASURE, GRANITE, host], os.environ | {"JAX_PLATFORMS": "cpu"}
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    (ram_tokens, ram_peak), (disk_tokens, disk_peak) = measure("all"), measure("disk")
    assert disk_tokens == ram_tokens
    assert ram_peak - disk_peak >= 1.2 * 2**30


@pytest.mark.gpu
def test_the_full_shape_matches_transformers_on_a_gpu(tmp_path):
    reference = random_model("granitemoe", FULL_SHAPE)
    reference.save_pretrained(tmp_path)
    prompt = np.random.default_rng(0).integers(FULL_SHAPE["vocab_size"], size=24)
    with load(tmp_path, resident=0.5, max_context=256) as llm:
        assert llm.pool.device.platform == "gpu"
        tokens = llm.generate(prompt, 32).token_ids
        logits = llm.logits([*prompt, *tokens])
        stats = llm.pool.stats()
    # One pass over our own tokens checks each greedy choice, and is far quicker than generating in torch.
    exact = reference_logits(reference, [*prompt, *tokens])
    assert relative_error(logits, exact) < 1e-4
    assert tokens == exact[len(prompt) - 1 : -1].argmax(axis=-1).tolist()
    assert len(set(tokens)) > 4, "a model that repeats itself would hide a broken cache"
    assert min(stats.hits, stats.misses, stats.swaps) > 0
