"""Peers: transformers with every weight on the device, and with experts offloaded by accelerate."""

import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

from jax_moe_offload.bench.rows import Row
from jax_moe_offload.bench.settings import CPU_PROMPT, GPU_SHARES, SLOW_TOKENS, TIMED_PROMPTS, Settings
from jax_moe_offload.engine.sequence import Request
from jax_moe_offload.native.machine import default_threads
from jax_moe_offload.stand_ins import find_stand_in

_WARM_UP_PROMPT = 16


def time_transformers(settings: Settings, names: Sequence[str]) -> list[Row]:
    """Its routers choose for themselves. At one token, its speed does not depend on what they choose."""
    try:
        import torch
    except ImportError as error:
        raise ValueError("this peer needs torch; run: pip install torch transformers accelerate") from error

    gpu = torch.cuda.is_available() and os.environ.get("JAX_PLATFORMS") != "cpu"
    torch.set_num_threads(settings.pool_options.get("threads", default_threads(gpu)))
    model, work, rows = _load(settings, "cuda" if gpu else "cpu"), settings.workload(), []
    request = work.decode()[-1]
    with torch.no_grad():
        if "transformers" in names:
            rows.append({"peer": "transformers", "resident": float(gpu), **_time_decode(model, request)})
            if "prompt" in settings.parts and not gpu:
                prompts = work.prompts(settings.prompt_tokens or CPU_PROMPT, 1 + TIMED_PROMPTS)
                times = [_run(model, prompt.prompt, 0)[0][0] for prompt in prompts]
                rows[-1] |= {"prompt_tokens": len(prompts[0].prompt), "prompt_ms": 1e3 * statistics.median(times[1:])}
        if "accelerate" in names and gpu:
            resident = _offload(model, settings.resident or GPU_SHARES)
            rows.append({"peer": "transformers + accelerate", "resident": resident, **_time_decode(model, request)})
    if not rows:
        raise ValueError("accelerate offloads from a GPU, and torch finds none; use --peers=transformers")
    return rows


def _load(settings: Settings, device: str) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if (stand_in := find_stand_in(settings.model)) is None:
        source = os.path.expanduser(settings.model)
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=settings.dtype or "auto").to(device)
    values = stand_in.config
    text_only = f"{values['model_type']}_text"
    if text_only in transformers.CONFIG_MAPPING and "text_config" not in values:
        values = values | {"model_type": text_only}
    config = transformers.AutoConfig.for_model(**values).get_text_config()
    with torch.device(device):
        dtype = settings.dtype or config.dtype or "bfloat16"
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _offload(model: Any, shares: Sequence[float]) -> float:
    """Offloads whole layers' experts, for the highest share below 1 only: lower ones take seconds a token."""
    import accelerate

    blocks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    count = max(1, round((1 - max((share for share in shares if share < 1), default=1)) * len(blocks)))
    for block in blocks[-count:]:
        accelerate.cpu_offload(block, model.device)
    return 1 - count / len(blocks)


def _time_decode(model: Any, request: Request) -> Row:
    """The first step only warms up."""
    prompt = request.prompt[:_WARM_UP_PROMPT]
    times, token_ids = _run(model, prompt, 1 + min(request.max_new_tokens - 1, SLOW_TOKENS))
    speed = {"ms_per_token": 1e3 * statistics.mean(times[2:]), "tokens": len(times[2:])}
    return speed | {"prompt_ids": prompt.tolist(), "token_ids": token_ids}


def _run(model: Any, prompt: Any, steps: int) -> tuple[list[float], list[int]]:
    """The seconds of the prompt and of each decode step, and the token that each gave."""
    import torch

    tokens, cache, times, token_ids = torch.tensor([prompt.tolist()], device=model.device), None, [], []
    for _ in range(1 + steps):
        start = time.perf_counter()
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        token_ids.append(tokens.item())
        times.append(time.perf_counter() - start)
    return times, token_ids
