"""From a checkpoint and a budget to a model that is ready to generate."""

import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.generation.limits import device_limit
from jax_moe_offload.generation.llm import LLM
from jax_moe_offload.generation.plan import make_plan
from jax_moe_offload.models import Decoder, Model, Progress, build_decoder
from jax_moe_offload.native import is_gpu
from jax_moe_offload.placement.options import check_count
from jax_moe_offload.pool import ExpertPool

_DTYPES = ("bfloat16", "float16", "float32")


def load(
    model: str | os.PathLike[str] | Checkpoint,
    gpu_memory: int | str | None = None,
    dtype: DTypeLike | None = None,
    max_context: int = 4096,
    *,
    progress: Progress | None = None,
    **pool_options: Any,
) -> LLM:
    """Loads a model with its experts in a pool. What cannot fit is refused before any weight is fetched or read.

    Args:
        model: a Hugging Face id, a folder, or a `Checkpoint`.
        gpu_memory: a bound on dense weights, cache, scratch and the pool together, such as "20GiB". By default, what
            the card has.
        dtype: "bfloat16", "float16" or "float32". By default, the checkpoint's.
        max_context: the most tokens that a prompt and its answer may have.
        progress: called with `(stage, done, total)` while loading, and later while compiling.
        **pool_options: the options of `ExpertPool`. The pool takes the rest of `gpu_memory`, unless `expert_memory`,
            `slots` or `resident` sizes it.
    """
    max_context = check_count("max_context", max_context, 1, 2**24)
    options = {name: value for name, value in pool_options.items() if value is not None}
    device = ExpertPool(**options).device  # An empty pool costs nothing, and refuses bad options before a download.
    limit = device_limit(device, gpu_memory)
    progress = progress or (lambda stage, done, total: None)

    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
    decoder = build_decoder(checkpoint.config)
    resolved = _checkpoint_dtype(checkpoint, decoder) if dtype is None else _parse_dtype(dtype)
    plan, budget = make_plan(decoder, resolved, max_context, gpu=is_gpu(device), limit=limit, pool_options=options)

    pool = ExpertPool(**options | budget, layers=len(decoder.sparse_mlps))
    try:
        return LLM(Model.load(decoder, checkpoint.tensors, resolved, pool, progress), checkpoint, plan, progress)
    except BaseException:
        pool.close()
        raise


def _parse_dtype(dtype: DTypeLike) -> np.dtype:
    for name in _DTYPES:
        if jnp.dtype(name) == dtype:
            return jnp.dtype(name)
    raise ValueError(f"dtype={dtype!r} is not supported; choose from {', '.join(_DTYPES)}")


def _checkpoint_dtype(checkpoint: Checkpoint, decoder: Decoder) -> np.dtype:
    if "dtype" in checkpoint.config:
        return jnp.dtype(checkpoint.config.choice("dtype", _DTYPES))
    return decoder.weights()["embedding"].check(checkpoint.tensors)
