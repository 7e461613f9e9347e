"""Qwen3-Next: the blocks of Qwen3.5. `checkpoint/interleaved.py` takes its delta net's projections apart."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.families import qwen3_5_moe

DEFAULTS = qwen3_5_moe.DEFAULTS | {
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "intermediate_size": 5632,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}

draft_layer = qwen3_5_moe.draft_layer


def build(config: Config) -> Decoder:
    linear = assembly.linear_layers(config)
    routing = assembly.routing(config, renormalize=config.flag("norm_topk_prob", True))

    def blocks(index: int, layer: str) -> assembly.Blocks:
        mixer = assembly.delta_net(config, layer) if linear[index] else assembly.gated_attention(config, layer)
        return mixer, assembly.qwen_dense_mlp(config, index, layer) or assembly.gated_shared_mlp(config, layer, routing)

    return assembly.decoder(config, blocks, norm_offset=1)
