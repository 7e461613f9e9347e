"""Gives a model its image encoder, if its family and its files have one."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_moe_offload.checkpoint import Checkpoint
from jax_moe_offload.checkpoint.vision import EncoderTensors, VisionFiles, find_vision
from jax_moe_offload.errors import CheckpointError
from jax_moe_offload.loading.fitting import Fit, Planner
from jax_moe_offload.loading.plan import NoRoomError
from jax_moe_offload.models import Decoder, Progress
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.blocks.indexed_attention import IndexedAttention
from jax_moe_offload.models.families import family_name
from jax_moe_offload.models.vision.gemma import GemmaTower
from jax_moe_offload.models.vision.qwen import QwenTower
from jax_moe_offload.models.vision.tower import Tower
from jax_moe_offload.models.weights import Tree
from jax_moe_offload.ops.pages import PAGE_TOKENS

_TOWERS: dict[str, type[Tower]] = {"gemma4": GemmaTower, "qwen3_5_moe": QwenTower, "qwen4_exp": QwenTower}
NO_ROOM = (
    "this model cannot see, since its image encoder did not fit in memory; give only text, or load it with more"
    " gpu_memory, more free RAM or a shorter max_context"
)


class Vision(NamedTuple):
    tower: Tower
    tensors: EncoderTensors
    was_named: bool  # by the user, so a fault in it is an error

    def read(self, dtype: np.dtype, progress: Progress) -> Tree | None:
        """Reads the weights into RAM. If they are damaged and were not named, it warns and returns None."""
        source: Any = self.tensors
        weights, structure = jax.tree.flatten(self.tower.weights())
        arrays = []
        try:
            for weight in weights:
                arrays.append(weight.read(source, dtype))
                progress("Loading the image encoder", len(arrays), len(weights))
        except CheckpointError as error:
            _do_without(error, self.was_named)
            return None
        return jax.tree.unflatten(structure, arrays)


def with_vision(
    decoder: Decoder, checkpoint: Checkpoint, choice: str | os.PathLike[str]
) -> tuple[Decoder, Vision | None]:
    """Returns the decoder with any encoder that `choice`, the `vision` of `load`, finds. It reads no weights."""
    if not isinstance(choice, str | os.PathLike):
        raise ValueError(f"vision={choice!r:.80} is not valid; give 'auto', 'off' or the path of an mmproj GGUF")
    path, family = None if choice in ("auto", "off") else choice, family_name(checkpoint.config)
    tokenizer, kind = checkpoint.tokenizer, _TOWERS.get(family)
    if kind is None or tokenizer is None or None in map(tokenizer.token_id, kind.spellings):
        if path is not None:
            raise ValueError(
                f"vision={str(path)!r:.200} needs a model of {', '.join(_TOWERS)} whose tokenizer has tokens for"
                " images; leave it out"
            )
        return decoder, None
    try:
        if choice == "off" or (files := find_vision(checkpoint, family, path)) is None:
            return decoder, None
        tower = GemmaTower.of(files, decoder.hidden) if kind is GemmaTower else _qwen_tower(files, decoder)
    except CheckpointError as error:
        _do_without(error, path is not None)
        return decoder, None
    return dataclasses.replace(decoder, vision=tower), Vision(tower, files.tensors, path is not None)


def fit_with_vision(
    planner: Planner, was_named: bool, fit_of: Callable[[Planner], tuple[Planner, Fit]]
) -> tuple[Planner, Fit]:
    """An encoder that the user did not name is left out, with a warning, if the model fits only without it."""
    try:
        return fit_of(planner)
    except NoRoomError as error:
        if planner.decoder.vision is None or was_named:
            raise
        note = f"the model will not see images, since it fits only without its encoder. With that, {error}"
    planner, fit = fit_of(dataclasses.replace(planner, decoder=dataclasses.replace(planner.decoder, vision=None)))
    return planner, fit._replace(notes=[*fit.notes, note])


def _qwen_tower(files: VisionFiles, decoder: Decoder) -> Tower:
    pairs = 0
    for mixer in (layer.mixer for layer in decoder.layers):
        if isinstance(mixer, IndexedAttention):
            if PAGE_TOKENS % mixer.indexer.group:  # A segment does not know the RoPE positions of the one before it.
                raise CheckpointError(f"images need an indexer_compress_ratio that divides {PAGE_TOKENS}")
            mixer = mixer.attention
        if isinstance(mixer, Attention):
            pairs = len(mixer.heads.rope.frequencies)
    return QwenTower.of(files, decoder.hidden, pairs)


def _do_without(error: CheckpointError, was_named: bool) -> None:
    """Only warns unless the user named the encoder, since a checkpoint that was stripped of it must still load."""
    if was_named:
        raise error
    message = f"the model will not see images: {error}. With vision='off' its encoder is not looked for"
    warnings.warn(message, RuntimeWarning, stacklevel=5)
