"""DeepSeek-V4: attention to a window and to pooled entries, streams that mix, and some experts chosen by token id."""

from jax_moe_offload.checkpoint import Config
from jax_moe_offload.models import assembly, mixed_streams
from jax_moe_offload.models.blocks.compressed_attention import CompressedAttention
from jax_moe_offload.models.blocks.norm import RmsNorm
from jax_moe_offload.models.blocks.projection import Projection
from jax_moe_offload.models.blocks.rope import rope_from_config
from jax_moe_offload.models.decoder import Decoder
from jax_moe_offload.models.draft_layer import DraftLayer
from jax_moe_offload.models.weights import ExpertTable
from jax_moe_offload.ops.best_groups import Choice
from jax_moe_offload.ops.compress import Pool
from jax_moe_offload.ops.key_lists import Groups
from jax_moe_offload.ops.rope import Rope
from jax_moe_offload.ops.router import SCORINGS, Routing

# DeepSeek-V4-Flash
DEFAULTS = mixed_streams.DEFAULTS | {
    "vocab_size": 129280,
    "num_hidden_layers": 43,
    "head_dim": 512,
    "partial_rotary_factor": 0.125,
    "q_lora_rank": 1024,
    "sliding_window": 128,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_topk": 512,
    "compress_rope_theta": 160_000,
    "num_hash_layers": 3,
    "num_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-6,
}
_FIXED = {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True, "mlp_bias": False}
_WINDOW, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}  # by the published ratios
_DRAFT = "mtp.0"


def build(config: Config) -> Decoder:
    for key, value in _FIXED.items():
        config.require(key, value)
    kinds, hashed = _attention_kinds(config), config.integer("num_hash_layers", least=0)
    usual = ["hash_moe" if index < hashed else "moe" for index in range(len(kinds))]
    routers = config.choices("mlp_layer_types", ("hash_moe", "moe"), usual)
    routing, experts = _routing(config), config.integer("num_experts")

    def blocks(index: int, layer: str) -> assembly.Blocks:
        table = (f"{layer}.mlp.gate.tid2eid", (config.integer("vocab_size"), routing.top_k))
        choosing = (
            {"table": ExpertTable((table,), frozen=True, experts=experts)}
            if routers[index] == "hash_moe"
            else {"choice_bias": assembly.choice_bias(config, f"{layer}.mlp.gate")}
        )
        mlp = mixed_streams.clamped_experts(config, layer, routing, **choosing)
        return _attention(config, layer, kinds[index]), mlp

    return mixed_streams.decoder(config, blocks, head="model.hc_head.hc_")


def draft_layer(config: Config) -> DraftLayer:
    """It attends to a window alone."""
    hidden, bias = config.integer("hidden_size"), assembly.choice_bias(config, f"{_DRAFT}.mlp.gate")
    mlp = mixed_streams.clamped_experts(config, _DRAFT, _routing(config), choice_bias=bias)
    embedding_norm, hidden_norm = (RmsNorm(f"{_DRAFT}.{x}norm", hidden, config.number("rms_norm_eps")) for x in "eh")
    return DraftLayer(
        embedding_norm,
        hidden_norm,
        tuple(Projection(hidden, {f"{_DRAFT}.{x}_proj": hidden}) for x in "eh"),
        mixed_streams.layer(config, _DRAFT, (_attention(config, _DRAFT, _WINDOW), mlp)),
        mixed_streams.connection(config, f"{_DRAFT}.hc_head_", f"{_DRAFT}.norm"),
        config.integer("hc_mult"),
    )


def _routing(config: Config) -> Routing:
    scoring = config.choice("scoring_func", tuple(SCORINGS), "sqrtsoftplus")
    return assembly.routing(config, scoring=scoring, scale=config.number("routed_scaling_factor"))


def _attention_kinds(config: Config) -> list[str]:
    count = assembly.layer_count(config)
    usual = [_SPARSE if index > 1 and index % 2 else _HEAVY for index in range(count)]
    if "compress_ratios" in config and "layer_types" not in config:
        ratios = config.integers("compress_ratios")[:count]  # The block for multi-token prediction has one too.
        if len(ratios) < count or not set(ratios) <= set(_KINDS):
            raise config.error("compress_ratios", f"a list with 0, 4 or 128 for each of the {count} layers")
        usual = [_KINDS[ratio] for ratio in ratios]
    return config.choices("layer_types", tuple(_KINDS.values()), usual)


def _attention(config: Config, layer: str, kind: str) -> CompressedAttention:
    heads, size = config.integer("num_attention_heads"), config.integer("head_dim", most=assembly.MAX_HEAD_SIZE)
    rope, epsilon, groups = _rope(config, size, kind), config.number("rms_norm_eps"), config.integer("o_groups")
    if heads * size % groups:
        raise config.error("o_groups", f"a divisor of the heads' {heads * size} columns")
    pool = choice = None
    if kind != _WINDOW:
        older = config.integer(*(("compress_rate_csa", 4) if kind == _SPARSE else ("compress_rate_hca", 128)))
        rate = config.part("compress_rates").integer(kind, older, most=4096)
        pool = Pool(Groups(rate), size, rope, epsilon, overlaps=kind == _SPARSE)
    if pool and kind == _SPARSE:
        index_size = config.integer("index_head_dim", least=2 * len(rope.frequencies), most=assembly.MAX_HEAD_SIZE)
        choice = Choice(config.integer("index_n_heads"), index_size, pool.groups, config.integer("index_topk"))
    ranks = config.integer("q_lora_rank"), groups, config.integer("o_lora_rank")
    sizes = config.integer("hidden_size"), heads, size, rope, epsilon, config.integer("sliding_window"), *ranks
    return CompressedAttention(f"{layer}.self_attn", *sizes, pool, choice)


def _rope(config: Config, size: int, kind: str) -> Rope:
    """Compressed layers have their own theta. Only they use YaRN, and without its attention factor."""
    share, label = config.number("partial_rotary_factor", most=1), "main" if kind == _WINDOW else "compress"
    rotated = config.integer("qk_rope_head_dim", int(size * share), most=size)
    if rotated % 2:
        raise config.error("qk_rope_head_dim", "even")
    if label in config:
        own = config.part(label)
    elif kind == _WINDOW:
        own = config.with_values({"rope_type": "default"})
    else:
        own = config.with_values({"rope_theta": config.number("compress_rope_theta")}).with_defaults(
            {"attention_factor": 1}
        )
    return rope_from_config(
        own.with_defaults({"max_position_embeddings": config.value("max_position_embeddings")}), rotated
    )
