"""From a checkpoint and a budget to a model that is ready to generate."""

import dataclasses
import os
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.engine.compiler import use_disk_cache
from jax_moe_offload.generation.limits import device_limit
from jax_moe_offload.generation.llm import LLM
from jax_moe_offload.generation.plan import Plan, fit_ram, make_plan
from jax_moe_offload.models import Decoder, Model, Progress, build_decoder
from jax_moe_offload.native import is_gpu
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.store.packed import check_quantize

MAX_CONTEXT = 4096
_DTYPES = ("bfloat16", "float16", "float32")


def load(
    model: str | os.PathLike[str] | Checkpoint,
    gpu_memory: int | str | None = None,
    dtype: DTypeLike | None = None,
    max_context: int = MAX_CONTEXT,
    quantize: str | None = None,
    *,
    max_batch: int = 1,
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
        quantize: "int8" or "int4" packs the experts as they load.
        max_batch: how many sequences of `max_context` tokens the cache has room for. All requests share it.
        progress: called with `(stage, done, total)` while loading, and later while compiling or reading a long prompt.
        **pool_options: the options of `ExpertPool`. The pool takes the rest of `gpu_memory`, unless `expert_memory`,
            `slots` or `resident` sizes it.
    """
    setup = Setup.of(model, gpu_memory, dtype, max_context, quantize, max_batch, pool_options)
    progress = progress or (lambda stage, done, total: None)
    return LLM(setup.load(progress), setup.checkpoint, setup.plan, progress)


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that is settled before a weight is read."""

    checkpoint: Checkpoint
    decoder: Decoder
    quantize: str | None
    plan: Plan
    pool_options: dict[str, Any]

    @classmethod
    def of(
        cls,
        model: str | os.PathLike[str] | Checkpoint,
        gpu_memory: int | str | None,
        dtype: DTypeLike | None,
        max_context: int,
        quantize: str | None,
        max_batch: int,
        pool_options: dict[str, Any],
    ) -> Self:
        """Takes the arguments of `load`."""
        check_quantize(quantize)
        options = {name: value for name, value in pool_options.items() if value is not None}
        device = ExpertPool(**options).device  # An empty pool costs nothing, and refuses bad options before a download.
        limit = device_limit(device, gpu_memory)

        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
        decoder = build_decoder(checkpoint.config)
        resolved = config_dtype(checkpoint.config) if dtype is None else parse_dtype(dtype)
        if resolved is None:
            resolved = decoder.weights()["embedding"].check(checkpoint.tensors)
        plan, budget = make_plan(
            decoder,
            resolved,
            max_context,
            max_batch=max_batch,
            quantize=quantize,
            gpu=is_gpu(device),
            limit=limit,
            pool_options=options,
        )
        return cls(checkpoint, decoder, quantize, fit_ram(plan), options | budget)

    def load(self, progress: Progress) -> Model:
        use_disk_cache()
        pool = ExpertPool(**self.pool_options, layers=len(self.decoder.sparse_mlps))
        try:
            return Model.load(self.decoder, self.checkpoint.tensors, self.plan.dtype, pool, progress, self.quantize)
        except BaseException:
            pool.close()
            raise


def parse_dtype(dtype: DTypeLike) -> np.dtype:
    for name in _DTYPES:
        if jnp.dtype(name) == dtype:
            return jnp.dtype(name)
    raise ValueError(f"dtype={dtype!r} is not supported; choose from {', '.join(_DTYPES)}")


def config_dtype(config: Config) -> np.dtype | None:
    return jnp.dtype(config.choice("dtype", _DTYPES)) if "dtype" in config else None
