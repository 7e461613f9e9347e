"""Whole bfloat16 models at the sizes that take every kernel, against transformers."""

import json
import os
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support.checkpoints import GRANITE, PLAIN, VOCABULARY, small_model

from jax_moe_offload.bench.driver import Driver
from jax_moe_offload.engine.programs import Key
from jax_moe_offload.engine.sampling import Sampling
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.generation import load
from jax_moe_offload.loading.setup import Setup

STEPS = 12
# With every expert chosen, rounding cannot flip a choice.
COMMON = dict(hidden_size=192, num_attention_heads=8, num_experts_per_tok=4, max_position_embeddings=16384)
QWEN = dict(num_experts=4, moe_intermediate_size=64)
DELTA = dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=128, linear_value_head_dim=128)
LATENT = dict(num_key_value_heads=8, q_lora_rank=64, kv_lora_rank=512, qk_rope_head_dim=64, v_head_dim=16)
MODELS = {
    "qwen3_5_moe": QWEN | DELTA | dict(head_dim=256, shared_expert_intermediate_size=64),
    "qwen3_moe": QWEN | dict(head_dim=128),
    "gpt_oss": dict(head_dim=64, num_local_experts=4, intermediate_size=64, sliding_window=128),
    "deepseek_v3": LATENT
    | dict(n_routed_experts=4, n_group=1, topk_group=1, intermediate_size=64, moe_intermediate_size=64),
    "gemma4": QWEN
    | dict(intermediate_size=128)
    | dict(head_dim=256, global_head_dim=512, num_key_value_heads=4, top_k_experts=4, sliding_window=128),
    "nemotron_h": dict(head_dim=128, mamba_head_dim=64, ssm_state_size=128)
    | dict(n_routed_experts=4, moe_intermediate_size=64, moe_shared_expert_intermediate_size=64),
    "qwen4_exp": QWEN
    | DELTA
    | dict(
        head_dim=256,
        indexer_head_dim=128,
        indexer_budget=256,
        hc_lowrank=64,
        ple_embed_dim=64,
        shared_expert_intermediate_size=64,
    ),
}


@torch.no_grad()
def teacher_forced(model, prompt, tokens):
    """The log-probabilities from which each new token is drawn."""
    ids = torch.tensor([[*prompt.tolist(), *tokens[:-1]]], device=model.device)
    return model(ids, logits_to_keep=len(tokens)).logits[0].float().log_softmax(-1).cpu().numpy()


@pytest.mark.batch_invariance
@pytest.mark.parametrize("family", MODELS)
def test_decode_steps_match_transformers_in_any_batch(family, device, tmp_path):
    gpu = device.platform == "gpu"
    narrow = small_model(family, **COMMON | MODELS[family]).to(torch.bfloat16)
    narrow.save_pretrained(tmp_path)
    place = "cuda" if gpu and torch.cuda.is_available() else "cpu"
    exact, narrow = (
        type(narrow).from_pretrained(tmp_path, dtype=d, **PLAIN).to(place) for d in ("float32", "bfloat16")
    )
    # Past an indexer's budget, rounding could flip its choice. And transformers' Mamba is slow on a long prompt.
    longest = (240, 200) if family in ("gemma4", "qwen4_exp", "nemotron_h") else (8300 if gpu else 600, 250)
    random, lengths = np.random.default_rng(0), [*longest, 1, *range(20, 124, 8)]
    prompts = [random.integers(VOCABULARY, size=length, dtype=np.int32) for length in lengths]
    requests = [Request(prompt, STEPS, Sampling(1.0, seed=0, logprobs=20), reuse=False) for prompt in prompts]

    setup = Setup.of(tmp_path, None, None, lengths[0] + STEPS, None, 16, {"resident": 0.5, "device": device})
    model, answers = setup.load(lambda *_: None), {}
    with model.pool:
        driver = Driver(model, setup.plan.layout)
        for rows in (1, 3, 16):
            with driver.start(requests[:rows]) as run:
                assert len(run.loop.scheduler.running) == rows
                run.finish()
            answers[rows] = [[token.logprobs for token in tokens] for tokens in run.tokens]
        program = driver.programs[Key("decode", 16)].compiled.as_text()

    assert answers[1] == answers[16][:1] and answers[3] == answers[16][:3]
    if gpu:
        assert program.count('custom_call_target="jmo_chain"') == 1 and " while(" not in program
    assert "callback" not in program
    ours, theirs = [], []
    for prompt, answer in zip(prompts, answers[16], strict=True):
        ids = np.array([list(step.top) for step in answer])
        true, rounded = (
            np.take_along_axis(teacher_forced(reference, prompt, [step.token_id for step in answer]), ids, axis=1)
            for reference in (exact, narrow)
        )
        ours.append(np.array([list(step.top.values()) for step in answer]) - true)
        theirs.append(rounded - true)
    assert np.std(ours) < 1.1 * np.std(theirs)
    assert np.std(ours[0]) < 1.5 * np.std(theirs[0])  # the long one, whose sample is small


def write_granite_slice(folder):
    """Granite's first layer, with 16 of its experts and 1,024 of its tokens: 56 MB."""
    source = Path(huggingface_hub.snapshot_download(GRANITE))
    config = json.loads((source / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "num_local_experts": 16, "vocab_size": 1024}
    tensors = {}
    for path in source.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for name in filter(re.compile(r"model\.(layers\.0\.|norm|embed)").match, file.keys()):
                tensors[name] = file.get_slice(name)[: 16 if "moe" in name else 1024].contiguous()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.checkpoint
def test_a_slice_of_real_granite_matches_transformers(device, tmp_path):
    """On a machine without a network, JMO_GRANITE_SLICE names a folder that `write_granite_slice` filled elsewhere."""
    folder = os.environ.get("JMO_GRANITE_SLICE") or write_granite_slice(tmp_path)
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **PLAIN)
    narrow = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", **PLAIN)
    prompt = np.random.default_rng(0).integers(1024, size=300)
    with load(folder, resident=0.5, max_context=512, device=device) as llm:
        llm.stop_ids = frozenset()
        answer = llm.generate(prompt, 64, 50.0, seed=0, logprobs=20)
        assert llm.plan.dtype == "bfloat16" and llm.pool.stats().misses
    ids = np.array([list(step.top) for step in answer.logprobs])
    true, rounded = (
        np.take_along_axis(teacher_forced(m, prompt, answer.token_ids), ids, axis=1) for m in (exact, narrow)
    )
    ours, theirs = (
        abs(found - true).mean() for found in ([list(step.top.values()) for step in answer.logprobs], rounded)
    )
    print(f"mean error of a log-probability: {ours:.4f}; of transformers in bfloat16: {theirs:.4f}")
    assert ours < 1.1 * theirs
    assert len(set(answer.token_ids)) > 16
