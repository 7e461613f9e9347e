"""gpt-oss: sinks in attention, a short window on every other layer, and biased experts with a clamped activation."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.weights import Weight
from jax_moe_offload.pool import Activation

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "intermediate_size": 2880,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150_000,
}
_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def build(config: Config) -> Decoder:
    if "rope_parameters" not in config and not config.section("rope_scaling"):
        config = config.with_defaults(_USUAL_ROPE)
    windows = assembly.windows(config, config.optional_integer("sliding_window"), lambda index: index % 2 == 0)
    bias, width = config.flag("attention_bias", True), config.integer("intermediate_size")
    activation = Activation(slope=config.number("swiglu_alpha"), offset=1.0, limit=config.number("swiglu_limit"))
    routing = assembly.routing(config)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        sinks = Weight.named(f"{layer}.self_attn.sinks", config.integer("num_attention_heads"), float32=True)
        attention = assembly.attention(config, layer, qkv_bias=bias, out_bias=bias, window=windows[index], sinks=sinks)
        return attention, assembly.sparse_mlp(
            config, f"{layer}.mlp", width, routing, router_name="router", activation=activation, biases=True
        )

    return assembly.decoder(config, blocks)
