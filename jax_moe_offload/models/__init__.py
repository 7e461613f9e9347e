"""Language models as pure functions of their weights.

A family (`families/`) turns a config into a `Decoder`, which is made of shared blocks (`blocks/`) and holds no arrays.
`Model` is a decoder with its weights loaded.
"""

from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.families import build_decoder, checkpoint_decoder
from jax_moe_offload.models.model import Model, Progress

__all__ = ["Decoder", "Model", "Progress", "build_decoder", "checkpoint_decoder"]
