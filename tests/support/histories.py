"""Random histories of requests, in which no answer may depend on what was asked before it or beside it."""

import concurrent.futures

import numpy as np

VOCABULARY = 256  # No model has fewer.
# The published widths, which the GPU's kernels serve.
WIDE = {
    "qwen3_5_moe": {"num_hidden_layers": 4, "num_experts": 32},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 8},
    "glm4_moe_lite": {"num_hidden_layers": 2, "n_routed_experts": 16},
    "qwen4_exp": {"num_hidden_layers": 4, "num_experts": 32, "ple_layer_ids": [2], "eos_token_id": 0},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "n_routed_experts": 16},
    "glm5_next": {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "mlp_layer_types": ["dense", "sparse"],
        "index_kpool": 4,
        "num_experts": 16,
    },
    "deepseek_v4": {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1, "num_experts": 16},
    "mimo_v2_flash": {"num_hidden_layers": 2, "n_routed_experts": 16},
    "mistral4": {"num_hidden_layers": 2, "n_routed_experts": 16, "original_max_position_embeddings": 1000},
    "inkling2_loop": {
        "num_hidden_layers": 2,
        "num_experts": 16,
        "unpadded_vocab_size": 8000,
        "local_layer_ids": [0],
        "n_layers_per_attn_res_block": 1,
        "loop_config": {"core_start": 1, "core_end": 2, "num_passes": 2},
        "log_scaling_n_floor": 1000,
    },
}


def _answer(llm, prompt):
    found = llm.generate(prompt, 3, temperature=1.0, seed=len(prompt), logprobs=2)
    return found.logprobs, found.cached_tokens


def related_prompts(llm, rng, longest, count):
    """Each is new, forks from an earlier one, or goes on from one's answer. They share `llm`'s cache as they come."""

    def tokens(most):
        return rng.integers(VOCABULARY, size=rng.integers(1, most + 1)).tolist()

    prompts = [rng.integers(VOCABULARY, size=longest).tolist()]
    for kind in rng.permutation(count - 1) % 3:
        earlier = prompts[rng.integers(len(prompts))]
        fork = prompts[0][: rng.integers(longest // 2, longest)]
        prompts.append([[], fork, earlier + llm.generate(earlier, 8).token_ids][kind] + tokens(longest // 4))
    return prompts


def assert_history_changes_nothing(llm, seed, longest, count=7):
    """It leaves `llm` with few experts resident."""
    rng = np.random.default_rng(seed)
    llm.stop_ids = frozenset()
    prompts = [prompt[: llm.plan.max_context - 3] for prompt in related_prompts(llm, rng, longest, count)]
    cached = [_answer(llm, prompt) for prompt in prompts]
    scores = llm.score(prompts[:3]) + llm.score(prompts)
    assert sum(tokens > 0 for _, tokens in cached) > 1

    llm.reuse_prefixes = False
    fresh = [_answer(llm, prompt)[0] for prompt in prompts]
    assert [logprobs for logprobs, _ in cached] == fresh
    alone = [llm.score([prompt])[0] for prompt in prompts]
    for found, expected in zip(scores, alone[:3] + alone, strict=True):
        np.testing.assert_array_equal(found, expected)

    llm.pool.shrink(0.3)
    for llm.reuse_prefixes in (False, True):
        with concurrent.futures.ThreadPoolExecutor(count) as clients:
            assert list(clients.map(lambda prompt: _answer(llm, prompt)[0], prompts)) == fresh
    assert llm.pool.stats().misses
