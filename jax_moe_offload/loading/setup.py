"""Settles a checkpoint's architecture, dtype and memory plan, and then loads its weights."""

import contextlib
import dataclasses
import os
import warnings
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe_offload.checkpoint import Checkpoint, Config
from jax_moe_offload.checkpoint.gguf import GgufTensors
from jax_moe_offload.checkpoint.tensors import Shards
from jax_moe_offload.engine.disk_cache import use_disk_cache
from jax_moe_offload.engine.layout import parse_drafts
from jax_moe_offload.loading.draft_layer import find_draft_layer, fit_with_drafts, without_damaged_draft_layer
from jax_moe_offload.loading.fitting import Planner
from jax_moe_offload.loading.limits import device_limit, ram_limit
from jax_moe_offload.loading.plan import Plan, Spread
from jax_moe_offload.loading.vision import NO_ROOM, Vision, fit_with_vision, with_vision
from jax_moe_offload.models import Decoder, Model, Progress, checkpoint_decoder
from jax_moe_offload.models.adapters import Adapters, AdapterSize, read_adapters, with_adapters
from jax_moe_offload.native import is_gpu
from jax_moe_offload.ops.pages import check_kv_dtype
from jax_moe_offload.pool import ExpertPool
from jax_moe_offload.pool.device_memory import reserving
from jax_moe_offload.sizes import parse_size, parse_tokens
from jax_moe_offload.store.quantize import QUANTIZE_DENSE, check_quantize

_DTYPES = ("bfloat16", "float16", "float32")


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that is settled before a weight is read."""

    checkpoint: Checkpoint
    decoder: Decoder
    quantize: str | None
    plan: Plan
    pool_options: dict[str, Any]
    adapters: Adapters = dataclasses.field(default_factory=dict)
    vision: Vision | None = None
    blindness: str | None = None  # why images are refused, if the encoder did not fit

    @classmethod
    def of(
        cls,
        model: str | os.PathLike[str] | Checkpoint,
        gpu_memory: int | str | None,
        dtype: DTypeLike | None,
        max_context: int | str | None,
        quantize: str | None,
        max_batch: int | None,
        pool_options: dict[str, Any],
        revision: str | None = None,
        quantize_dense: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        kv_dtype: str | None = None,
        prefix_memory: int | str | None = None,
        drafts: int | str = "auto",
        vision: str | os.PathLike[str] = "auto",
    ) -> Self:
        """Takes the arguments of `load`."""
        check_quantize(quantize)
        check_quantize(quantize_dense, "quantize_dense", QUANTIZE_DENSE)
        check_kv_dtype(kv_dtype)
        drafts = parse_drafts(drafts)
        max_context = None if max_context is None else parse_tokens("max_context", max_context)
        prefix_memory = None if prefix_memory is None else parse_size("prefix_memory", prefix_memory)
        if revision is not None and isinstance(model, Checkpoint):
            raise ValueError(f"revision={revision!r} cannot apply to an open Checkpoint; give it to Checkpoint.open")
        options = {name: value for name, value in pool_options.items() if value is not None}
        pool = ExpertPool(**options)  # An empty pool costs nothing, and refuses bad options before a download.
        limits = (device_limit(device, gpu_memory) for device in pool.devices)
        limit = min(limits, key=lambda limit: limit.size if limit else 0)

        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model, revision)
        decoder, resolved = architecture(checkpoint, dtype)
        decoder, encoder = with_vision(dataclasses.replace(decoder, quantize_dense=quantize_dense), checkpoint, vision)
        if drafts:
            decoder, checkpoint = find_draft_layer(decoder, checkpoint)
        options.setdefault("activations", default_activations(checkpoint, quantize_dense))
        arguments = decoder, resolved, max_context, max_batch, quantize, options
        in_files = isinstance(checkpoint.tensors, Shards | GgufTensors)
        adapters = {} if adapter is None else read_adapters(adapter, decoder, checkpoint.config)
        gpu = is_gpu(pool.device)
        sizes = AdapterSize.of(decoder, adapters, gpu)
        cache: dict[str, Any] = {"kv_dtype": kv_dtype, "prefix_memory": prefix_memory, "drafts": drafts}
        planner = Planner(*arguments, gpu, limit, ram_limit, in_files, spread=Spread.of(pool), adapters=sizes, **cache)
        was_named = encoder is not None and encoder.was_named
        planner, fit = fit_with_vision(planner, was_named, lambda own: fit_with_drafts(own, Planner.fit))
        blindness = None
        if encoder is not None and planner.decoder.vision is None:
            encoder, blindness = None, NO_ROOM
        fit.warn(stacklevel=3)
        return cls(checkpoint, planner.decoder, quantize, fit.plan, fit.pool_options, adapters, encoder, blindness)

    def load(self, progress: Progress) -> Model:
        use_disk_cache()
        plan, arena = self.plan, self.plan.pool.arena
        vision_weights = self.vision and self.vision.read(plan.dtype, progress)
        decoder = without_damaged_draft_layer(self.decoder, self.checkpoint.tensors)
        pool = ExpertPool(**self.pool_options, layers=len(decoder.pooled_mlps))
        pool.tenant = arena.tenant
        if decoder.draft is not None:
            pool.expect_draft_layer()
        try:
            with contextlib.ExitStack() as stack:
                for device in pool.devices:
                    stack.enter_context(reserving(device, plan.state_bytes, plan.device_bytes, arena.piece_bytes))
                model = Model.load(decoder, self.checkpoint.tensors, plan.dtype, pool, progress, self.quantize)
                model = dataclasses.replace(model, vision_weights=vision_weights)
                return with_adapters(model, self.adapters) if self.adapters else model
        except BaseException:
            pool.close()
            raise


def default_activations(checkpoint: Checkpoint, quantize_dense: str | None) -> str:
    return "int8" if quantize_dense else checkpoint.activations or "float"


def warn_past_training(decoder: Decoder, max_context: int) -> None:
    if decoder.trained_context is not None and max_context > decoder.trained_context:
        warnings.warn(
            f"max_context={max_context} is past the {decoder.trained_context} tokens that this model was trained for,"
            " so its answers may fall apart beyond that length; lower it",
            RuntimeWarning,
            stacklevel=3,
        )


def architecture(checkpoint: Checkpoint, dtype: DTypeLike | None) -> tuple[Decoder, np.dtype]:
    """The decoder and its dtype, from the config and the tensors' headers."""
    decoder = checkpoint_decoder(checkpoint)
    named = config_dtype(checkpoint.config) if dtype is None else parse_dtype(dtype)
    return decoder, checkpoint.stored_dtype((decoder.vocabulary, decoder.hidden)) if named is None else named


def parse_dtype(dtype: DTypeLike) -> np.dtype:
    for name in _DTYPES:
        if jnp.dtype(name) == dtype:
            return jnp.dtype(name)
    raise ValueError(f"dtype={dtype!r} is not supported; choose from {', '.join(_DTYPES)}")


def config_dtype(config: Config) -> np.dtype | None:
    return jnp.dtype(config.choice("dtype", _DTYPES)) if "dtype" in config else None
