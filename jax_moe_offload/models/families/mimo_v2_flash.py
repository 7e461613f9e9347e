"""MiMo-V2-Flash: values that are narrower than keys. Five layers in six have a short window and sinks."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly
from jax_moe_offload.models.blocks.attention import Attention
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.weights import Weight

DEFAULTS = {
    "vocab_size": 152576,
    "hidden_size": 4096,
    "num_hidden_layers": 48,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 129,
    "intermediate_size": 16384,
    "moe_intermediate_size": 2048,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 131072,
}
_FIXED = {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False, "n_shared_experts": None}


def build(config: Config) -> Decoder:
    """The published config has older keys, such as `hybrid_layer_pattern`. They count where the newer are absent."""
    for key, value in _FIXED.items():
        config.require(key, value)
    for key in ("num_attention_heads", "head_dim", "v_head_dim"):
        config.require(f"swa_{key}", config.integer(key))
    thetas = {
        "full_attention": config.number("rope_theta", 5e6),
        "sliding_attention": config.number("swa_rope_theta", 1e4),
    }
    rope = {kind: {"rope_theta": theta} for kind, theta in thetas.items()}
    config = config.with_defaults({"rope_parameters": rope, "rms_norm_eps": config.number("layernorm_epsilon", 1e-5)})
    count = assembly.layer_count(config)
    sliding = _flags(config, "hybrid_layer_pattern", [index > 0 and index % 6 < 5 for index in range(count)])
    sparse = _flags(config, "moe_layer_freq", [index > 0 for index in range(count)])
    # The older key counts the tokens before a query.
    window = config.integer("sliding_window_size") + 1 if "sliding_window_size" in config else None
    windows = assembly.windows(config, window or config.optional_integer("sliding_window"), sliding.__getitem__)
    dense = assembly.dense_layers(config, lambda index: not sparse[index])

    def blocks(index: int, layer: str) -> assembly.Blocks:
        attention = _attention(config, layer, windows[index])
        if dense[index]:
            return attention, assembly.dense_mlp(config, f"{layer}.mlp", config.integer("intermediate_size"))
        return attention, assembly.sigmoid_mlp(config.with_values({"moe_layer_freq": 1}), layer)

    return assembly.decoder(config, blocks)


def _flags(config: Config, key: str, usual: list[bool]) -> list[bool]:
    flags = config.integers(key)
    if flags and len(flags) != len(usual):
        raise config.error(key, f"a list of {len(usual)} ones and zeros")
    return list(map(bool, flags)) or usual


def _attention(config: Config, layer: str, window: int | None) -> Attention:
    own, sinks = assembly.with_own_rope(config, window, config.number("partial_rotary_factor", 0.334, most=1)), None
    if window:
        kv_heads = config.integer("swa_num_key_value_heads", 2 * config.integer("num_key_value_heads"))
        own = own.with_values({"num_key_value_heads": kv_heads})
        sinks = Weight.named(f"{layer}.self_attn.sinks", config.integer("num_attention_heads"), float32=True)
    return assembly.attention(
        own,
        layer,
        qkv_bias=config.flag("attention_bias"),
        partial_rope=True,
        window=window,
        sinks=sinks,
        narrow_values=config.integer("v_head_dim", most=config.integer("head_dim")),
        value_scale=config.number("attention_value_scale", 1 if "attention_value_scale" in config.names() else 0.707),
    )
