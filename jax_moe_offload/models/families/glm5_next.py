"""GLM-5.3-Flash: Kimi delta attention, latent attention with an indexer and no RoPE, and DeepSeek-V4's streams."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly, draft_assembly, mixed_streams
from jax_moe_offload.models.blocks.indexed_latent_attention import IndexedLatentAttention
from jax_moe_offload.models.blocks.kimi_delta import KimiDelta
from jax_moe_offload.models.blocks.sparse_mlp import SparseMlp
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_layer import DraftLayer
from jax_moe_offload.ops.best_groups import Choice
from jax_moe_offload.ops.delta_heads import DeltaHeads
from jax_moe_offload.ops.key_lists import Groups
from jax_moe_offload.ops.latent import LatentHeads
from jax_moe_offload.ops.rope import Rope

DEFAULTS = mixed_streams.DEFAULTS | {
    "vocab_size": 154880,
    "num_hidden_layers": 45,
    "full_attention_interval": 4,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_topk": 2048,
    "index_kpool": 16,
    "intermediate_size": 12288,
    "num_experts": 288,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-5,
}
_FIXED = {"qk_rope_head_dim": 0, "index_kpool_always_select_tail": True}
_DENSE_LAYERS, _LOWER_BOUND = 3, -5.0


def build(config: Config) -> Decoder:
    for key, value in _FIXED.items():
        config.require(key, value)
    if "indexer_types" not in config:  # Layers may not share an indexer's choice.
        config.require("index_topk_freq", 1)
        config.require("index_topk_pattern", None)
    config.choices("indexer_types", ("full",), ["full"] * assembly.layer_count(config))
    linear = assembly.linear_layers(config, "indexed_attention", "deepseek_sparse_attention")
    dense = assembly.dense_layers(config, lambda index: index < _DENSE_LAYERS)

    def blocks(index: int, layer: str) -> assembly.Blocks:
        mixer = (_kimi_delta if linear[index] else _attention)(config, f"{layer}.self_attn")
        if dense[index]:
            mlp = assembly.dense_mlp(config, f"{layer}.mlp", config.integer("intermediate_size"))
            return mixer, mixed_streams.clamped(config, mlp)
        return mixer, _experts(config, layer)

    return mixed_streams.decoder(config, blocks)


def draft_layer(config: Config) -> DraftLayer:
    """Unlike the model's layers, it has a single residual stream."""
    return draft_assembly.deepseek(
        config, lambda layer: (_attention(config, f"{layer}.self_attn"), _experts(config, layer))
    )


def _experts(config: Config, layer: str) -> SparseMlp:
    choice_bias = assembly.choice_bias(config, f"{layer}.mlp.gate")
    return mixed_streams.clamped_experts(config, layer, assembly.sigmoid_routing(config), choice_bias=choice_bias)


def _kimi_delta(config: Config, name: str) -> KimiDelta:
    """The published config has its sizes in a section, which comes before transformers' own keys."""
    own = config.part("linear_attn_config")
    count = own.integer("num_heads", config.integer("linear_num_heads"))
    size = own.integer("head_dim", config.integer("linear_head_dim"))
    taps = own.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim"))
    sizes = count, count, size, size, taps, config.number("rms_norm_eps")
    heads = DeltaHeads(*sizes, gate="sigmoid", by_column=True, lower_bound=_lower_bound(config, own))
    return KimiDelta(name, config.integer("hidden_size"), heads)


def _lower_bound(config: Config, section: Config) -> float:
    """Of the log of the decay, or 0 for none. An explicit null means none, unless the section has `safe_gate` on."""
    holder, key = (
        (section, "gate_lower_bound") if "gate_lower_bound" in section.names() else (config, "linear_lower_bound")
    )
    if (bound := holder.value(key)) is None:
        is_safe = key not in holder.names() or ("linear_attn_config" in config and section.flag("safe_gate", True))
        return _LOWER_BOUND if is_safe else 0.0
    if not isinstance(bound, int | float) or not -1e6 < bound < 0:
        raise holder.error(key, "a negative number, or null")
    return float(bound)


def _attention(config: Config, name: str) -> IndexedLatentAttention:
    count, size, group = (config.integer(key) for key in ("num_attention_heads", "qk_nope_head_dim", "index_kpool"))
    if (budget := config.integer("index_topk")) % group:
        raise config.error("index_topk", f"a multiple of index_kpool, which is {group}")
    config.require("num_key_value_heads", count)
    index = config.integer("index_n_heads"), config.integer("index_head_dim", most=assembly.MAX_HEAD_SIZE)
    return IndexedLatentAttention(
        name,
        hidden=config.integer("hidden_size"),
        heads=LatentHeads(
            count, config.integer("kv_lora_rank"), size, 0, config.integer("v_head_dim"), Rope(()), False
        ),
        query_rank=config.integer("q_lora_rank"),
        scale=size**-0.5,
        bias=config.flag("attention_bias"),
        epsilon=config.number("rms_norm_eps"),
        choice=Choice(*index, Groups(group), budget // group, of_tokens=True),
    )
