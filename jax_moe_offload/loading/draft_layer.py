"""Gives a model its draft layer, if its family and its files have one. If it is faulty, the model loads without it."""

import dataclasses
import warnings
from collections.abc import Callable

import jax

from jax_moe_offload.checkpoint import Checkpoint, Config, TensorSource
from jax_moe_offload.checkpoint.formats import PackedSource
from jax_moe_offload.checkpoint.gguf import GgufTensors
from jax_moe_offload.checkpoint.gguf.draft_file import has_draft_block, with_draft_file
from jax_moe_offload.checkpoint.tensors import Shards
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.loading.fitting import Fit, Planner
from jax_moe_offload.models import Decoder
from jax_moe_offload.models.families import build_draft_layer, family_name

_COUNTS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"


def find_draft_layer(decoder: Decoder, checkpoint: Checkpoint) -> tuple[Decoder, Checkpoint]:
    """Returns the decoder with any draft layer, and the checkpoint with the tensors of any `mtp-*.gguf` beside it.

    It reads only configs and headers.
    """
    config, tensors = checkpoint.config, checkpoint.tensors
    try:
        if (layer := build_draft_layer(config)) is None:
            return decoder, checkpoint
        if isinstance(tensors, GgufTensors):
            tensors = GgufTensors(with_draft_file(tensors.files), config)
            is_there = has_draft_block(tensors.files)
        # The layer may have been stripped, and Qwen3-Next's config never declares it.
        elif isinstance(tensors, Shards):
            may_be_there = _is_declared(config) or family_name(config) == "qwen3_next"
            is_there = may_be_there and tensors.may_have(layer.embedding_norm.weights().name)
        else:
            is_there = _is_declared(config)
        if not is_there:
            return decoder, checkpoint
        formats = tensors if isinstance(tensors, PackedSource) else None
        drafting = decoder.with_draft(layer, formats)
        # One packed layer changes the order of summation for the whole pool, and so would change the model's bits.
        if drafting.packing and not decoder.packing:
            raise CheckpointError(f"its experts are packed as {drafting.packing}, and the model's own are not")
        return drafting, dataclasses.replace(checkpoint, tensors=tensors)
    except CheckpointError as error:
        _warn(error)
        return decoder, checkpoint


def declared_draft_layer(decoder: Decoder, config: Config) -> Decoder:
    """Adds the draft layer that the config declares, for a model that has no files to look in."""
    layer = build_draft_layer(config) if _is_declared(config) else None
    return decoder if layer is None else decoder.with_draft(layer, decoder.dense_formats)


def fit_with_drafts(planner: Planner, fit_of: Callable[[Planner], Fit]) -> tuple[Planner, Fit]:
    """With "auto", the draft layer is only a speed-up, so it is kept only if the model gives up nothing for it.

    It must fit with the context and the `host` that the model gets without it, and with no further warning.
    """
    if planner.decoder.draft is None or planner.drafts != "auto":
        return planner, fit_of(planner)
    plain = dataclasses.replace(planner, decoder=planner.decoder.without_draft())
    without = fit_of(plain)
    try:
        fit = fit_of(dataclasses.replace(planner, max_context=without.plan.max_context))
    except ValueError:  # No room, or too little `expert_memory` for its experts, which may be larger than the others.
        return plain, without
    return (planner, fit) if fit.gives_up_as_much_as(without) else (plain, without)


def without_damaged_draft_layer(decoder: Decoder, source: TensorSource) -> Decoder:
    """Drops the draft layer, with a warning, if a tensor is missing or damaged. It fetches files, and reads no data."""
    if decoder.draft is None:
        return decoder
    try:
        for weight in jax.tree.leaves(decoder.draft_weights()):
            weight.check(source)
        decoder.draft.mlp.expert_tensors(source)
    except CheckpointError as error:
        _warn(error)
        return decoder.without_draft()
    return decoder


def _is_declared(config: Config) -> bool:
    return any(config.integer(key, 0, least=0) for key in _COUNTS)


def _warn(error: CheckpointError) -> None:
    message = f"the draft layer will not be used: {error}. With drafts=0 it is not looked for"
    warnings.warn(message, RuntimeWarning, stacklevel=5)
