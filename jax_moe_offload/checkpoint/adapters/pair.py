"""One linear layer's LoRA, whichever format it came in."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_moe_offload.errors import CheckpointError

# `[out, in]` of each matrix that can have an adapter, by the model's name for it.
Shapes = Mapping[str, tuple[int, ...]]

_REASONS = {
    (".experts.", "_exps.", ".input_linear", ".output_linear"): "routed experts are frozen in their pool",
    ("kv_b_proj", "attn_k_b", "attn_v_b", "attn_kv_b"): "latent attention folds this matrix into its queries",
    ("embed_tokens", "embeddings", "lm_head", "token_embd"): "the embedding and the head take no adapter",
}


class Pair(NamedTuple):
    """It adds `scale * b @ a` to a matrix."""

    a: np.ndarray  # [rank, in]
    b: np.ndarray  # [out, rank]
    scale: float


def check_pair(origin: str, name: str, a: np.ndarray, b: np.ndarray, shape: tuple[int, ...]) -> None:
    if a.ndim != 2 or not len(a) or (a.shape[1], b.shape) != (shape[1], (shape[0], len(a))):
        raise CheckpointError(
            f"{origin} has the factors {list(b.shape)} and {list(a.shape)} for {name}, which is {list(shape)} in this"
            " model; load the model that the adapter was trained on"
        )
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise CheckpointError(f"{origin} has NaN or infinity for {name}; use an adapter from an earlier step")


def cannot_apply(origin: str, name: str) -> CheckpointError:
    known = (reason for parts, reason in _REASONS.items() if any(part in name for part in parts))
    reason = next(known, "it is not a LoRA factor of one of this model's projections")
    return CheckpointError(
        f"{origin} has {name:.200}, which cannot be applied: {reason}; if the adapter is for this model, merge it in"
        " with PEFT's merge_and_unload"
    )
