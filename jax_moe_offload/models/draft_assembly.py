"""Builds the draft layers that several families have in common."""

from collections.abc import Callable

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.connections import PreNorm
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.draft_layer import DraftLayer
from jax_moe_offload.models.layer import Layer

QWEN_LAYER = "mtp.layers.0"


def qwen(config: Config, blocks: Callable[[str], assembly.Blocks]) -> DraftLayer:
    """`blocks` gets the prefix of the layer's tensors."""
    names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    return _pre_norm(config, QWEN_LAYER, blocks(QWEN_LAYER), *names, offset=1)


def deepseek(config: Config, blocks: Callable[[str], assembly.Blocks]) -> DraftLayer:
    """It is stored as one more of the model's layers."""
    layer = f"model.layers.{assembly.layer_count(config)}"
    names = (f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return _pre_norm(config, layer, blocks(layer), *names, offset=0)


def _pre_norm(config: Config, layer: str, blocks: assembly.Blocks, *names: str, offset: float) -> DraftLayer:
    hidden, (embedding_norm, hidden_norm, projection, last_norm) = config.integer("hidden_size"), names

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, hidden, config.number("rms_norm_eps"), offset)

    before_mixer, before_mlp = (PreNorm(norm(f"{layer}.{name}_layernorm")) for name in ("input", "post_attention"))
    own, inputs = Layer(before_mixer, blocks[0], before_mlp, blocks[1]), Projection(2 * hidden, {projection: hidden})
    return DraftLayer(norm(embedding_norm), norm(hidden_norm), (inputs,), own, norm(last_norm))
