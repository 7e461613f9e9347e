"""From a checkpoint and a budget to a model that is ready to generate."""

import dataclasses
import os
from typing import Any

import jax
from jax.typing import DTypeLike

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.conversation.template import check_conversation_files, read_template, with_template
from jax_moe_offload.engine.prefix_folder import PrefixFolder, private_folder
from jax_moe_offload.generation.llm import LLM
from jax_moe_offload.loading.identity import check_has_identity, identity
from jax_moe_offload.loading.setup import Setup, warn_past_training
from jax_moe_offload.models import Progress


def load(
    model: str | os.PathLike[str] | Checkpoint,
    gpu_memory: int | str | None = None,
    dtype: DTypeLike | None = None,
    max_context: int | str | None = None,
    quantize: str | None = None,
    *,
    quantize_dense: str | None = None,
    max_batch: int | None = None,
    kv_dtype: str | None = None,
    prefix_memory: int | str | None = None,
    prefix_folder: str | os.PathLike[str] | None = None,
    drafts: int | str = "auto",
    revision: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    vision: str | os.PathLike[str] = "auto",
    mesh: jax.sharding.Mesh | None = None,
    progress: Progress | None = None,
    **pool_options: Any,
) -> LLM:
    """Loads a model with its experts in a pool. What cannot fit is refused before any weight is fetched or read.

    Args:
        model: a Hugging Face id, a folder, a GGUF file, "org/repo:Q4_K_M", or a `Checkpoint`.
        gpu_memory: a bound on dense weights, cache, scratch and the pool together, such as "20GiB". By default, what
            is free on the card.
        dtype: "bfloat16", "float16" or "float32". By default, the checkpoint's.
        max_context: the most tokens that a prompt and its answer may have, such as 32768 or "32k". By default, the
            trained context, or the most that fits. Only the tokens that requests have now take memory.
        quantize: "int8" or "int4" packs the experts as they load.
        quantize_dense: "int8" packs the dense matrices too, but for the routers and those that are packed already.
        max_batch: how many sequences of `max_context` tokens the cache may hold, if the budget allows. All requests
            share it, and at least so many can run at once.
        kv_dtype: "int8" halves the KV cache, and rounds more. By default it has the model's dtype.
        prefix_memory: RAM for the pages of prefixes and of waiting requests that have left the device. By default,
            half of what is left, up to 8 GiB.
        prefix_folder: keeps prefixes in this folder too, for later processes.
        drafts: the most tokens that a step guesses ahead, from 0 to 7. "auto" takes as many as should pay, by the
            acceptance and the times that it measures. They change no token and no log-probability.
        revision: a branch, tag or commit of a model on the Hub.
        chat_template: a Jinja file to use in place of the checkpoint's template.
        adapter: a LoRA to apply: a PEFT folder, its Hub id, or a GGUF from llama.cpp's converter.
        vision: "auto" loads the image encoder, if the checkpoint has one or an mmproj lies beside its GGUF. It may
            also be "off", or the path of an mmproj.
        mesh: spreads the experts over these devices. Each holds the dense weights and the cache, and has the budget.
        progress: called with `(stage, done, total)` while loading, and later while compiling or reading a long prompt.
        **pool_options: the options of `ExpertPool`. The pool takes the rest of `gpu_memory`, unless `expert_memory`,
            `slots` or `resident` sizes it. Unless `host` is given, it is the fastest that fits the free RAM, and a
            warning names any but "all". Unless `activations` is given, it is "int8" for a GGUF or with
            `quantize_dense`, and it applies to the dense matrices as well.
    """
    folder = None if prefix_folder is None else private_folder(prefix_folder)
    template = None if chat_template is None else read_template(chat_template)
    options = pool_options | {"mesh": mesh}
    rest = revision, quantize_dense, adapter, kv_dtype, prefix_memory, drafts, vision
    setup = Setup.of(model, gpu_memory, dtype, max_context, quantize, max_batch, options, *rest)
    if folder is not None:
        check_has_identity(setup)
    checkpoint = setup.checkpoint
    if checkpoint.tokenizer is not None and template is not None:
        checkpoint = dataclasses.replace(checkpoint, tokenizer=with_template(checkpoint.tokenizer, template))
    if checkpoint.tokenizer is not None:
        check_conversation_files(checkpoint.tokenizer)
    warn_past_training(setup.decoder, setup.plan.max_context)
    progress = progress or (lambda stage, done, total: None)
    loaded = setup.load(progress)
    prefixes = None if folder is None else PrefixFolder(folder, identity(setup, loaded))
    return LLM(loaded, checkpoint, setup.plan, progress, prefixes, setup.blindness)
